"""Runs launches on a GPU, through csrc/cuda/launcher.cpp."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastdw.backends.cuda import compiler, structs
from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.runtime import Runner
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.plan import addresses
from fastdw.errors import BackendMissingError


class Driver:
    def __init__(
        self,
        index: int,
        device: Device,
        current_stream: Callable[[int], int],
        library: str = "libcuda.so.1",
    ) -> None:
        compiler.require_support(device.arch)
        try:
            from fastdw import _C

            self._context = _C.CudaContext(library, index)
        except (ImportError, RuntimeError) as error:
            raise BackendMissingError(f"the launcher cannot be loaded ({error})") from error
        self.device = device
        self._native, self._index, self._current_stream = _C, index, current_stream
        self._functions: dict[Kernel, tuple[Any, bool]] = {}

    def spills(self, kernel: Kernel) -> bool:
        return self._function(kernel)[1]

    def _function(self, kernel: Kernel) -> tuple[Any, bool]:
        if kernel not in self._functions:
            cubin, spills = compiler.build(kernel, self.device.arch)
            limit = self.device.block_shared_bytes
            function = self._native.CudaFunction(self._context, cubin, kernel.symbol, limit)
            self._functions[kernel] = function, spills
        return self._functions[kernel]

    def load(self, launch: Launch) -> Runner:
        start = self._native.CudaLaunch(
            self._function(launch.kernel)[0],
            launch.blocks,
            launch.threads,
            launch.shared_bytes,
            structs.pack(launch.params),
            self.device.arch >= 90,
        )
        current_stream, index = self._current_stream, self._index

        def run(reads: tuple[Tensor | None, ...], writes: tuple[Tensor | None, ...]) -> None:
            start(current_stream(index), *addresses(*reads, *writes))

        return run
