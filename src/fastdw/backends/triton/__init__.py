"""The `triton` backend: portable GPU kernels. Triton is imported when it is first asked for."""

import importlib
from types import ModuleType

import torch

from fastdw.backends.composer import Composer, require_composer_support
from fastdw.backends.plan import Plan, require_kernel_support
from fastdw.composition import Composition
from fastdw.errors import BackendError, BackendMissingError
from fastdw.problem import Problem

_OLDEST = (3, 6)


def device_type() -> str:
    """The tensors that this backend takes."""
    return "cpu" if _module("runtime").INTERPRETED else "cuda"


def plan(problem: Problem, forced: bool) -> Plan:
    require_kernel_support(problem, device_type())
    return _module("planner").plan(problem, forced)


def composer(composition: Composition) -> Composer:
    require_composer_support(composition, device_type())
    _module("runtime").gpu(composition.device)
    return _module("compose").TritonComposer(composition)


def status() -> str:
    version = f"Triton {_triton().__version__}"
    if device_type() == "cpu":
        return f"interpreting on the CPU, {version}"
    if not torch.cuda.is_available():
        raise BackendError("torch sees no GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    _module("runtime").gpu(device)
    return f"{torch.cuda.get_device_name(device)}, {version}"


def _triton() -> ModuleType:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise BackendMissingError(f"Triton cannot be imported: {error}") from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise BackendMissingError(f"it needs Triton {oldest}, and this is {triton.__version__}")
    return triton


def _module(name: str) -> ModuleType:
    _triton()
    return importlib.import_module(f"{__name__}.{name}")
