"""The `cuda` backend: the kernels of csrc/cuda, specialised at first use."""

import os
from functools import lru_cache, partial

import torch

from fastdw.backends.composer import Composer, precomposed, require_composer_support
from fastdw.backends.cuda import compiler, composing, device, search
from fastdw.backends.cuda.candidates import candidates
from fastdw.backends.cuda.compose import CudaComposer
from fastdw.backends.cuda.driver import Driver
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.runtime import Runtime
from fastdw.backends.plan import Plan, require_kernel_support
from fastdw.composition import Composition
from fastdw.errors import BackendError
from fastdw.problem import Problem


def device_type() -> str:
    """The tensors that this backend takes."""
    return "cpu" if os.environ.get("FASTDW_CUDA_EMULATE") == "1" else "cuda"


def plan(problem: Problem, forced: bool) -> Plan:
    require_kernel_support(problem, device_type())
    usual = precomposed(problem, partial(_best, forced=forced), composer)
    return composing.plan(problem, runtime_for(problem.device), usual)


def composer(composition: Composition) -> Composer:
    require_composer_support(composition, device_type())
    return CudaComposer(composition, runtime_for(composition.device))


def _best(problem: Problem, forced: bool) -> Plan:
    return search.best(problem, candidates(problem, runtime_for(problem.device), forced))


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
