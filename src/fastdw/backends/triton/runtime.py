"""Compiles launches and runs them, on a GPU or in Triton's interpreter."""

import importlib
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastdw.backends.triton.kernels.language import INTERPRETED
from fastdw.backends.triton.launch import Constants, Gpu, Launch, Usage
from fastdw.errors import BackendError, BackendMissingError

# Takes the kernel's tensors in order. None is a null pointer.
Runner = Callable[..., None]

_POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
_interpreter_lock = threading.Lock()  # It keeps the running program's number in a global.


@cache
def gpu(device: torch.device) -> Gpu:
    if isinstance(tl.sum, triton.JITFunction) == INTERPRETED:
        raise BackendError("TRITON_INTERPRET changed after Triton was imported")
    if INTERPRETED:
        return Gpu(processors=1, warp=128)  # It runs a whole tile in step.
    found = target(device)
    if found.backend == "cuda" and found.arch < 80:
        raise BackendError(
            f"it needs compute capability 8.0 or newer, and this GPU has {found.arch / 10}"
        )
    return described(found, torch.cuda.get_device_properties(device).multi_processor_count)


def described(target: GPUTarget, processors: int) -> Gpu:
    """On AMD, Triton would copy ahead into registers, which takes twice as many."""
    return Gpu(processors, target.warp_size, 3 if target.backend == "cuda" else 1)


@cache
def target(device: torch.device) -> GPUTarget:
    try:
        with torch.cuda.device(device):
            return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds a helper with the C compiler, and fails in many ways.
        raise BackendMissingError(f"Triton cannot start on {device}: {error}") from error


def load(launch: Launch, device: torch.device) -> Runner:
    """Compiles if it must. Safe on any thread."""
    if INTERPRETED:
        return _interpreted(launch)
    return _direct(launch, _loaded(launch.code, device), device.index)


def usage(launch: Launch, device: torch.device) -> Usage:
    if INTERPRETED:
        return Usage()
    binary = _loaded(launch.code, device)
    return Usage(binary.n_regs, binary.n_spills > 0)


def compiled(launch: Launch, target: GPUTarget) -> Any:
    """Needs no GPU. Every pointer is taken to be aligned, and no size is specialised."""
    kernel = _kernel(launch.kernel)
    sizes = ["i64" if launch.is_wide else "i32"] * len(launch.sizes)
    types = [*(_POINTERS[dtype] for dtype in launch.pointers), *sizes, "constexpr"]
    source = ASTSource(
        kernel,
        dict(zip(kernel.arg_names, types, strict=True)),
        {"K": _as_constexpr(launch.constants).value},
        {(i,): [["tt.divisibility", 16]] for i in range(len(launch.pointers))},
    )
    options = {"num_warps": launch.warps, "num_stages": launch.stages}
    if launch.registers and target.backend == "cuda":
        options["maxnreg"] = launch.registers
    return triton.compile(source, target, options)


@cache
def _loaded(launch: Launch, device: torch.device) -> Any:
    with torch.cuda.device(device):
        binary = compiled(launch, target(device))
        _ = binary.run  # Loads it on the current device.
    if binary.n_spills and launch != launch.relaxed:
        return _loaded(launch.relaxed, device)
    return binary


def _direct(launch: Launch, binary: Any, index: int) -> Runner:
    """Calls the binary's launcher. Triton's own call would work out the signature every time."""
    start, programs = binary.run, launch.programs
    fixed = (binary.function, binary.packed_metadata, None, None, None)
    trailing = (*launch.sizes, None)
    current_device, stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def run(*tensors: Tensor | None) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return run(*tensors)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for pointer in pointers:
            if pointer % 16:  # Only a view, and so never a tensor that the kernel writes.
                pairs = zip(tensors, pointers, strict=True)
                return run(*(t.clone() if t is not None and p % 16 else t for t, p in pairs))
        start(programs, 1, 1, stream(index), *fixed, *pointers, *trailing)

    return run


def _interpreted(launch: Launch) -> Runner:
    import numpy  # Only the interpreter needs it.

    kernel = _kernel(launch.kernel)[(launch.programs,)]

    def run(*tensors: Tensor | None) -> None:
        given = [
            torch.empty(0, dtype=dtype) if tensor is None else tensor.detach()
            for tensor, dtype in zip(tensors, launch.pointers, strict=True)
        ]
        with _interpreter_lock, numpy.errstate(all="ignore"):
            kernel(*given, *launch.sizes, launch.constants)

    return run


def _kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.kernels.{module}"), function)


def _as_constexpr(value: Any) -> Any:
    if isinstance(value, Constants):
        value = Constants(**{name: _as_constexpr(field) for name, field in vars(value).items()})
    elif isinstance(value, tuple):
        return tl.tuple([_as_constexpr(item) for item in value])
    return tl.constexpr(value)
