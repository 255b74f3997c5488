"""Compiles kernels with NVRTC, which needs neither a GPU nor a CUDA toolkit."""

import os
import re
import threading
from functools import cache
from typing import Any, NamedTuple

from fastdw.backends.cuda.cache import cached
from fastdw.backends.cuda.source import CSRC, Kernel, fingerprint
from fastdw.errors import BackendError, BackendMissingError

_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")


_building: dict[str, threading.Lock] = {}  # Threads that want one kernel compile it once.


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendMissingError(
            f"NVRTC cannot be loaded ({error}); a CUDA build of torch brings it"
        ) from error
    return nvrtc


def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def require_support(arch: int) -> None:
    if arch < 80:
        raise BackendError(
            f"it needs compute capability 8.0 or newer, and this GPU has {arch / 10}"
        )
    if arch not in _call("nvrtcGetSupportedArchs")[0]:
        raise BackendMissingError(f"NVRTC {version()} cannot compile for this GPU's sm_{arch}")


class Compiled(NamedTuple):
    cubin: bytes
    spills: bool  # Whether it keeps anything in local memory.


def build(kernel: Kernel, arch: int) -> Compiled:
    target = "90a" if arch == 90 else arch  # With Hopper's own instructions.
    options = [f"--gpu-architecture=sm_{target}", *_OPTIONS]
    if _call("nvrtcVersion") >= [12, 9]:
        options.append("--no-cache")  # A hit in NVRTC's own cache comes without the log.
    source = kernel.source()
    key = repr((version(), options, fingerprint("cuda"), source))
    with _building.setdefault(key, threading.Lock()):
        entry = cached(key, lambda: _compile(kernel.symbol, source, options))
    _building.pop(key, None)
    log, _, cubin = entry.partition(b"\0")
    return Compiled(cubin, re.search(rb"\b[1-9]\d* bytes stack frame", log) is not None)


def _compile(name: str, source: str, options: list[str]) -> bytes:
    """The log, a zero byte, and the cubin."""
    flags = [os.fsencode(option) for option in (*options, f"--include-path={CSRC / 'cuda'}")]
    (program,) = _call("nvrtcCreateProgram", source.encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(flags), flags)
        log = _read(program, "ProgramLog").rstrip(b"\0")
        if status:
            raise BackendError(f"NVRTC could not compile {name}:\n{os.fsdecode(log)}\n{source}")
        return log + b"\0" + _read(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise BackendError(f"{name} failed: {status.name}")
    return results
