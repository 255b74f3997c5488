"""The `cuda` backend: the kernels of csrc/cuda, specialised at first use."""

import os
from functools import lru_cache, partial

import torch

from fastdw.backends import reference
from fastdw.backends.composed import composed
from fastdw.backends.cuda import compiler, device
from fastdw.backends.cuda.driver import Driver
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.plans import Depthwise, Separable
from fastdw.backends.cuda.runtime import Runtime
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Plan, require_kernel_support
from fastdw.backends.unfused import Unfused
from fastdw.errors import BackendError
from fastdw.problem import Problem


def device_type() -> str:
    """The tensors that this backend takes."""
    return "cpu" if os.environ.get("FASTDW_CUDA_EMULATE") == "1" else "cuda"


def plan(problem: Problem, forced: bool) -> Plan:
    require_kernel_support(problem, device_type())
    runtime = runtime_for(problem.device)
    depthwise = partial(Depthwise, runtime=runtime)
    if not problem.pointwise:
        return composed(problem, depthwise)
    # Only 16-bit pixel rows are a plain matrix product; cuDNN's 1x1 kernels cover the rest.
    plain = problem.channels_last and problem.dtype != torch.float32
    pointwise = Matmul(problem) if forced or plain else reference.pointwise(problem)
    if problem.options.depthwise_bias or problem.options.depthwise_activation:
        return Unfused(problem, composed(problem.depthwise, depthwise), pointwise)
    return composed(problem, partial(Separable, runtime=runtime, pointwise=pointwise))


def status() -> str:
    if device_type() == "cpu":
        return f"emulating sm_{runtime_for(torch.device('cpu')).device.arch} on the CPU"
    if not torch.cuda.is_available():
        raise BackendError("torch sees no GPU")
    index = torch.cuda.current_device()
    arch = runtime_for(torch.device("cuda", index)).device.arch
    return f"{torch.cuda.get_device_name(index)} (sm_{arch}), NVRTC {compiler.version()}"


@lru_cache(maxsize=None)  # noqa: UP033 - `cache` is a module of this package
def runtime_for(where: torch.device) -> Runtime:
    if where.type == "cpu":
        return Emulator()
    if torch.version.hip:
        raise BackendError("it needs an NVIDIA GPU")
    return Driver(where.index, device.properties(where.index), torch._C._cuda_getCurrentRawStream)
