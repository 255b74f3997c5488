"""The launcher's driver calls, against a stand-in for the driver."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import COMPILER, TESTS, needs_nvrtc

from fastdw.backends.cuda import general
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.driver import Driver
from fastdw.bench.samples import make_problem
from fastdw.errors import BackendError, BackendMissingError

pytestmark = needs_nvrtc
LAUNCH = general.finish(make_problem((1, 40, 9, 9), 3), parts=7)._replace(shared_bytes=100_000)
PARTIAL, GRAD = torch.empty(1), torch.empty(1)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    source = TESTS / "programs" / "driver.cpp"
    subprocess.run([*COMPILER, "-std=c++17", "-shared", "-fPIC", source, "-o", path], check=True)
    loaded = ctypes.CDLL(str(path))
    loaded.take_calls.restype = ctypes.c_char_p
    return loaded


@pytest.fixture
def calls(library):
    library.take_calls()
    return lambda: library.take_calls().decode().splitlines()


def second_gpu(library, streams):
    return Driver(1, H100, lambda index: streams[index], library._name)


def launch_line(stream):
    return f"early launch 4 256 100000 {stream} 0 40 128 {PARTIAL.data_ptr()} {GRAD.data_ptr()} 0"


def test_a_thread_without_a_context_gets_one_for_the_call(library, calls):
    streams = {1: 77}
    run = second_gpu(library, streams).load(LAUNCH)
    assert calls() == []  # Any thread may compile while another captures a graph.
    run((PARTIAL,), (GRAD, None))
    assert calls()[:3] == ["push 101", "load 2", "pop"]  # Loaded in relaxed capture mode.
    streams[1] = 78
    ThreadPoolExecutor(1).submit(run, (PARTIAL,), (GRAD, None)).result()
    assert calls() == ["push 101", launch_line(78), "pop"]


@pytest.mark.parametrize("current", [100, 101])
def test_only_another_devices_context_is_switched(library, calls, current):
    run = second_gpu(library, {1: 0}).load(LAUNCH)
    run((PARTIAL,), (GRAD, None))
    library.cuCtxPushCurrent_v2(ctypes.c_size_t(current))
    calls()
    run((PARTIAL,), (GRAD, None))
    switched = ["push 101", launch_line(0), "pop"]
    assert calls() == (switched if current == 100 else [launch_line(0)])
    left = ctypes.c_size_t()
    library.cuCtxPopCurrent_v2(ctypes.byref(left))
    assert left.value == current


def test_before_hopper_a_launch_waits_for_the_last(library, calls):
    Driver(1, H100._replace(arch=89), lambda _: 0, library._name).load(LAUNCH)(
        (PARTIAL,), (GRAD, None)
    )
    assert calls()[-2] == launch_line(0).removeprefix("early ")


def test_a_kernel_is_loaded_once(library, calls):
    driver = second_gpu(library, {1: 0})
    for blocks in (1, 2):
        driver.load(LAUNCH._replace(blocks=blocks))((PARTIAL,), (GRAD, None))
    assert calls().count("load 2") == 1


def test_a_failure_names_the_call_and_restores_the_context(library, calls):
    run = second_gpu(library, {1: 0}).load(LAUNCH._replace(shared_bytes=H100.shared_bytes))
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed: CUDA_ERROR_INVALID_VALUE"):
        run((PARTIAL,), (GRAD, None))
    assert calls()[-2:] == ["push 101", "pop"]


def test_a_missing_driver_and_an_old_gpu_are_refused(tmp_path):
    with pytest.raises(BackendMissingError, match="cannot open the CUDA driver"):
        Driver(0, H100, lambda _: 0, str(tmp_path / "absent.so"))
    with pytest.raises(BackendError, match=r"this GPU has 7\.5"):
        Driver(0, H100._replace(arch=75), lambda _: 0)
