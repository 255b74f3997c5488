"""How the CPU backend picks a build and a kernel, and what it says when it cannot."""

import ctypes
import sys

import pytest
import torch

import fastdw
from fastdw import dispatch
from fastdw.backends import cpu
from fastdw.bench.samples import make_problem, random_sample
from fastdw.errors import BackendError, BackendMissingError

pytestmark = pytest.mark.usefixtures("fresh_plans")

SMALL = make_problem((1, 8, 9, 9), 3)


def test_status_names_the_build_and_the_threads(monkeypatch):
    monkeypatch.delenv("FASTDW_CPU_ISA", raising=False)
    assert cpu.status().startswith(f"{cpu.instruction_sets()[0]}, {torch.get_num_threads()} thread")
    monkeypatch.setenv("FASTDW_CPU_ISA", "baseline")
    assert cpu.status().startswith("baseline, ")


def test_an_unknown_build_is_an_error_even_unforced(monkeypatch):
    monkeypatch.setenv("FASTDW_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"FASTDW_CPU_ISA is 'mmx'.* one of .*baseline"):
        dispatch.plan(SMALL)


def test_a_missing_module_gives_its_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastdw._C", None)
    cpu._native.cache_clear()
    for call in (lambda: cpu.plan(SMALL, forced=False), cpu.status, cpu.multiply_add_peak):
        with pytest.raises(BackendMissingError, match=r"fastdw\._C cannot be imported: .+"):
            call()


def test_the_peak_is_a_rate():
    assert 0 < cpu.multiply_add_peak() < float("inf")


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (make_problem((8, 64, 56, 56), 3, 1, 1), "cpu:planar"),
        (make_problem((8, 3, 224, 224), 11, 1, 5), "cpu:planar"),
        (make_problem((8, 1, 224, 224), 3, 1, 1, channels_last=True), "cpu:planar"),
        (make_problem((8, 64, 56, 56), 3, 1, 1, channels_last=True), "cpu:blocked"),
        (make_problem((8, 64, 56, 56), 3, 2, 1), "cpu:blocked"),
        (make_problem((8, 64, 14, 14), 27, 1, 13), "cpu:blocked"),
        (make_problem((8, 64, 56, 56), 3, 1, 1, pointwise=32), "cpu:separable"),
    ],
)
def test_the_choice_of_kernel(problem, name):
    assert dispatch.plan(problem).name == name


@pytest.mark.parametrize(
    "problem",
    [
        make_problem((2, 1, 50, 50), 3, multiplier=64),
        make_problem((2, 16, 50, 50), 3, multiplier=8, channels_last=True),
    ],
)
def test_torch_gets_what_it_wins_unless_we_are_forced(problem):
    with pytest.raises(BackendError, match="torch is faster"):
        cpu.plan(problem, forced=False)
    assert dispatch.plan(problem).name.startswith("torch")
    assert dispatch.plan(problem._replace(dtype=torch.bfloat16)).name.startswith("cpu:")
    with fastdw.backend("cpu"):
        assert dispatch.plan(problem).name.startswith("cpu:")


@pytest.fixture
def shares():
    """Into how many shares each loop is cut, on a pool that claims 64 threads and runs nothing."""
    counts, index, pointer = [], ctypes.c_int64, ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int32, index, index, index, pointer, pointer)
    def parallel_for(begin, end, grain, body, context):
        counts.append(-(-(end - begin) // grain))
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))
    def get_num_threads(threads):
        threads[0] = 64
        return 0

    pool = (parallel_for, get_num_threads)
    cpu._native().cpu_use_thread_pool(*(ctypes.cast(f, pointer).value for f in pool))
    yield counts
    cpu._native.cache_clear()
    cpu._native()  # Puts torch's pool back.


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "pointwise"),
    [
        ((1, 128, 147, 147), 3, 0),
        ((1, 728, 74, 37), 3, 0),
        ((1, 128, 56, 56), 31, 0),
        ((1, 1536, 2048), 4, 0),
        ((1, 128, 147, 147), 3, 128),
        ((1, 1536, 10, 10), 3, 2048),
    ],
)
def test_one_sample_is_cut_for_many_threads(shape, kernel, pointwise, channels_last, shares):
    problem = make_problem(shape, kernel, 1, "same", 1, 1, pointwise, channels_last=channels_last)
    plan, (grad, input, weights, _) = dispatch.plan(problem), random_sample(problem)
    plan.forward(input, weights, None)
    assert max(shares) >= 32
    shares.clear()
    plan.backward(grad, input, weights, [True] * (2 + len(weights)))
    assert max(shares) >= 24
