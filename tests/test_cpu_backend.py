"""How the CPU backend picks a build and a kernel, and what it says when it cannot."""

import ctypes
import sys

import pytest
import torch
from support import assert_matches_oracle

import fastdw
from fastdw import dispatch, oracle
from fastdw.backends import cpu
from fastdw.bench.samples import forward_backward, make_problem, public_function, random_sample
from fastdw.errors import BackendError, BackendMissingError
from fastdw.problem import Factors, Options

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
    cpu.native_module.cache_clear()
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
        (make_problem((8, 64, 56, 56), 5, 2, 2), "cpu:blocked"),
        (make_problem((8, 64, 4, 4), 3, 2, 1), "cpu:blocked"),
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
    assert dispatch.plan(problem._replace(dtype=torch.float16)).name.startswith("cpu:")
    with fastdw.backend("cpu"):
        assert dispatch.plan(problem).name.startswith("cpu:")


BF16 = {"dtype": torch.bfloat16, "channels_last": True}
needs_bf16 = pytest.mark.skipif(
    cpu.instruction_sets()[0] != "avx512_bf16", reason="this processor has no avx512_bf16"
)


@needs_bf16
@pytest.mark.parametrize(
    ("channels", "outputs", "amx", "name"),
    [
        (64, 64, False, "cpu:separable"),
        (64, 65, False, "cpu:blocked+torch"),
        (64, 64, True, "cpu:blocked+torch"),
        (64, 16, True, "cpu:separable"),
        (64, 0, True, "cpu:blocked"),
        (63, 0, False, "torch"),
        (8, 0, False, "torch"),
    ],
)
def test_bf16_steps_go_to_the_better_instructions(channels, outputs, amx, name, monkeypatch):
    monkeypatch.delenv("FASTDW_CPU_ISA", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    problem = make_problem((2, channels, 9, 9), 3, 1, 1, pointwise=outputs, **BF16)
    assert dispatch.plan(problem).name == name
    with fastdw.backend("cpu"):
        assert dispatch.plan(problem).name in ("cpu:separable", "cpu:blocked")


@needs_bf16
def test_a_pointwise_step_on_torch_keeps_every_option(monkeypatch):
    monkeypatch.delenv("FASTDW_CPU_ISA", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    options = Options("relu", True, "silu", True, "gelu", Factors((3, 3), 9))
    problem = make_problem((2, 48, 9, 9), 3, 1, 1, pointwise=48, **BF16)._replace(options=options)
    assert dispatch.plan(problem).name.startswith("cpu:blocked+torch")
    assert_matches_oracle(problem)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("pointwise", [0, 6])
def test_dilated_bf16_weight_gradients_are_right_where_torch_runs_the_layer(backend, pointwise):
    problem = make_problem((2, 4, 24, 51), 3, 1, 2, 2, 8, pointwise, **BF16)
    sample = random_sample(problem)
    function = public_function(problem, sample)
    _, _, exact, *_ = oracle.exact(problem, *sample)
    with fastdw.backend(backend):
        output, _, found, *_ = forward_backward(function, sample)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert (found - exact).norm() < 0.02 * exact.norm()


def test_dilated_bf16_weight_gradients_are_right_under_transforms():
    problem = make_problem((2, 32, 24, 51), 3, 1, 2, 2, **BF16)
    grad, input, (weight,), _ = sample = random_sample(problem, bias=False)
    output, back = torch.func.vjp(lambda w: fastdw.depthwise_conv(input, w, None, 1, 2, 2), weight)
    exact = oracle.exact(problem, *sample)[2]
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert (back(grad)[0] - exact).norm() < 0.02 * exact.norm()


def test_few_channels_take_shorter_vectors_unless_a_build_is_forced(monkeypatch):
    problem = make_problem((2, 11, 20, 20), 3, 1, 1, channels_last=True)
    monkeypatch.delenv("FASTDW_CPU_ISA", raising=False)
    assert "512" not in cpu._build_for(problem)
    assert cpu._build_for(problem._replace(channels=16)) == cpu.instruction_sets()[0]
    assert_matches_oracle(problem)
    monkeypatch.setenv("FASTDW_CPU_ISA", cpu.instruction_sets()[0])
    assert cpu._build_for(problem) == cpu.instruction_sets()[0]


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
    cpu.native_module().cpu_use_thread_pool(*(ctypes.cast(f, pointer).value for f in pool))
    yield counts
    cpu.native_module.cache_clear()
    cpu.native_module()  # Puts torch's pool back.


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
