"""The `cpu` backend: the C++ kernels of csrc/cpu, on torch's threads."""

import ctypes
import importlib
import os
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from fastdw.backends.composed import composed
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Gradients, Plan, addresses, require_kernel_support
from fastdw.backends.unfused import Unfused
from fastdw.errors import BackendError, BackendMissingError
from fastdw.problem import Problem

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of csrc/geometry.h.
_THREAD_POOL = ("torch_parallel_for", "torch_get_num_threads")


class Native(Plan):
    """Each pass is one native call on the addresses of its tensors."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        native = _native()
        geometry = native.Geometry(
            _DTYPES.index(problem.dtype),
            problem.channels_last,
            problem.batch,
            problem.channels,
            problem.multiplier,
            problem.pointwise,
            *[
                (axis.size, axis.out, axis.taps, axis.stride, axis.dilation, axis.padding)
                for axis in (problem.height, problem.width)
            ],
        )
        isa = instruction_set()
        if problem.pointwise:
            self.name, operator = "cpu:separable", native.CpuSeparable(isa, geometry)
        elif native.cpu_planar_suits(isa, geometry):
            self.name, operator = "cpu:planar", native.CpuPlanar(isa, geometry)
        else:
            self.name, operator = "cpu:blocked", native.CpuDepthwise(isa, geometry)
        self._forward, self._backward = operator.forward, operator.backward

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        output = self.new_output(input)
        self._forward(*addresses(input, *weights, bias, output))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        gradients = self.new_gradients(weights, needs)
        self._backward(*addresses(grad_output, input, *weights, *gradients))
        return gradients


def plan(problem: Problem, forced: bool) -> Plan:
    require_kernel_support(problem, "cpu")
    _native()
    if not forced and (reason := _why_torch_wins(problem)):
        raise BackendError(f"torch is faster {reason}")
    if problem.options.depthwise_bias or problem.options.depthwise_activation:
        return Unfused(problem, composed(problem.depthwise, Native), Matmul(problem))
    return composed(problem, Native)


def status() -> str:
    threads = torch.get_num_threads()
    return f"{instruction_set()}, {threads} thread{'s' * (threads != 1)}"


def multiply_add_peak() -> float:
    """Measures fp32 multiply-adds per second, over torch's threads."""
    return _native().cpu_multiply_add_peak(instruction_set())


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, fastest first."""
    return _native().cpu_instruction_sets()


def instruction_set() -> str:
    """The build that new plans use."""
    usable = instruction_sets()
    name = os.environ.get("FASTDW_CPU_ISA") or usable[0]
    if name not in usable:
        raise ValueError(
            f"FASTDW_CPU_ISA is {name!r}, but on this processor must be one of {', '.join(usable)}"
        )
    return name


def _why_torch_wins(problem: Problem) -> str | None:
    """Measured against oneDNN on AVX2, where torch's 16-bit types never win."""
    if problem.dtype != torch.float32:
        return None
    # Our lanes run along input channels; oneDNN's then run along the copies, 1.1 to 4x faster.
    scattered = problem.channels_last and not problem.pointwise
    if problem.multiplier >= 8 and (problem.channels <= 4 or scattered):
        return "with a multiplier of 8 or more on few or channels_last channels"
    # Our matrix products take one sample at a time, and trained at 0.8x on single pixels.
    if problem.pointwise and problem.batch > 1 and problem.height.out * problem.width.out < 4:
        return "on a separable convolution with fewer than 4 output pixels"
    return None


@cache
def _native() -> ModuleType:
    try:
        native = importlib.import_module("fastdw._C")
    except ImportError as error:
        raise BackendMissingError(f"fastdw._C cannot be imported: {error}") from error
    try:
        library = ctypes.CDLL(torch._C.__file__)  # A lookup also searches the libraries it links.
        functions = [ctypes.cast(getattr(library, f), ctypes.c_void_p).value for f in _THREAD_POOL]
    except (AttributeError, OSError) as error:
        raise BackendMissingError(f"torch's thread pool cannot be reached: {error}") from error
    native.cpu_use_thread_pool(*functions)
    return native
