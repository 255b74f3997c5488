"""The `cpu` backend: the C++ kernels of csrc/cpu, on torch's threads."""

import ctypes
import importlib
import os
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdw.activations import CODES
from fastdw.backends import reference
from fastdw.backends.composer import Composer, require_composer_support
from fastdw.backends.plan import Gradients, Plan, require_kernel_support
from fastdw.backends.unfused import Unfused
from fastdw.composition import Composition
from fastdw.errors import BackendError, BackendMissingError
from fastdw.problem import PLAIN, Axis, Problem

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of csrc/geometry.h.
_THREAD_POOL = ("torch_parallel_for", "torch_get_num_threads")


class Native(Plan):
    """Each pass is one native call on its tensors.

    A `bare` problem has a pointwise step alone, and no depthwise weight. `series` holds the
    arguments of `CpuFusion.in_series`, for a caller that uses `operator` itself.
    """

    def __init__(
        self, problem: Problem, series: tuple[bool, int] | None = None, bare: bool = False
    ) -> None:
        super().__init__(problem)
        native = native_module()
        geometry = native_geometry(_as_one_row(problem) if bare else problem)
        isa, options = _build_for(problem), problem.options
        if problem.pointwise:
            self.name, kind = "cpu:pointwise" if bare else "cpu:separable", native.CpuSeparable
        elif native.cpu_planar_suits(isa, geometry):
            self.name, kind = "cpu:planar", native.CpuPlanar
        else:
            self.name, kind = "cpu:blocked", native.CpuDepthwise
        fusion = native.CpuFusion(
            CODES[options.input_activation],
            CODES[options.depthwise_activation],
            CODES[options.activation],
            options.depthwise_bias,
            options.residual,
            bare,
        )
        if series:
            fusion = fusion.in_series(*series)
        composer = None
        if options.D is not None:
            composer = _native_composer(problem.composition._replace(dtype=torch.float32))
        self.operator = operator = kind(isa, geometry, fusion, composer)
        self._forward, self._backward = operator.forward, operator.backward

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        output = self.new_output()
        self._forward(input, *weights, bias, output)
        return output

    def forward_keeping(
        self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        results = self.new_output(), self.new_output()
        self._forward(input, *weights, bias, *results)
        return results

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        gradients = self.new_gradients(weights, needs)
        self._backward(grad_output, input, *weights, *gradients)
        return gradients

    def backward_activated(
        self,
        grad_output: Tensor,
        kept: Tensor,
        input: Tensor,
        weights: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        gradients = self.new_gradients(weights, needs)
        self._backward(grad_output, input, *weights, *gradients, kept)
        return gradients

    def backward_with_residual(
        self,
        grad_output: Tensor,
        kept: Tensor,
        input: Tensor,
        weights: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        gradients, last = self.new_gradients(weights, needs), self.new_output()
        self._backward(grad_output, input, *weights, *gradients, kept, last)
        return (*gradients, last)


class NativeComposer(Composer):
    name = "cpu:compose"

    def __init__(self, composition: Composition) -> None:
        super().__init__(composition)
        self._native = _native_composer(composition)

    def forward(self, W: Tensor, D: Tensor) -> Tensor:
        weight = self.new_weight()
        self._native.forward(W, D, weight)
        return weight

    def backward(self, grad: Tensor, W: Tensor, D: Tensor, needs: Sequence[bool]) -> Gradients:
        gradients = self.new_gradients(W, D, needs)
        self._native.backward(grad, W, D, *gradients)
        return gradients


def plan(problem: Problem, forced: bool) -> Plan:
    require_kernel_support(problem, "cpu")
    native_module()
    if not forced and (reason := _why_torch_wins(problem)):
        raise BackendError(f"torch is faster {reason}")
    if not forced and _torch_multiplies_faster(problem):
        return Unfused(problem, Native(problem.depthwise), reference.pointwise(problem))
    return Native(problem)


def composer(composition: Composition) -> Composer:
    require_composer_support(composition, "cpu")
    return NativeComposer(composition)


def multiplies_bf16() -> bool:
    """Whether our bf16 product has the processor's best instructions. It has none for AMX."""
    try:
        return _runs_bf16() and not torch.cpu._is_amx_tile_supported()
    except BackendMissingError:
        return False


def status() -> str:
    threads = torch.get_num_threads()
    return f"{instruction_set()}, {threads} thread{'s' * (threads != 1)}"


def multiply_add_peak(dtype: torch.dtype = torch.float32) -> float:
    """Measures our matrix product's multiply-adds per second, over torch's threads."""
    return native_module().cpu_multiply_add_peak(instruction_set(), dtype == torch.bfloat16)


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, fastest first."""
    return native_module().cpu_instruction_sets()


def instruction_set() -> str:
    """The build that new plans use."""
    usable = instruction_sets()
    name = os.environ.get("FASTDW_CPU_ISA") or usable[0]
    if name not in usable:
        raise ValueError(
            f"FASTDW_CPU_ISA is {name!r}, but on this processor must be one of {', '.join(usable)}"
        )
    return name


def native_geometry(problem: Problem) -> Any:
    return native_module().Geometry(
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


def _build_for(problem: Problem) -> str:
    """Fewer channels than lanes go through a copy, which shorter vectors may spare."""
    isa = instruction_set()
    in_place = problem.dtype == torch.float32 and problem.channels_last and problem.multiplier == 1
    fits = in_place and 8 <= problem.channels < 16 and problem.taps <= 9 and not problem.pointwise
    return "avx2" if fits and "512" in isa and not os.environ.get("FASTDW_CPU_ISA") else isa


def _as_one_row(problem: Problem) -> Problem:
    """To a 1x1 convolution, pixels are only a run. In channels_last it goes through the batch."""
    joined = problem.batch if problem.channels_last else 1
    pixels = joined * problem.height.size * problem.width.size
    return problem._replace(batch=problem.batch // joined, height=Axis(1), width=Axis(pixels))


def _native_composer(c: Composition) -> Any:
    dtypes = map(_DTYPES.index, (c.dtype, c.parameter_dtype))
    sizes = c.groups, c.copies, c.channels, c.taps, c.depth
    return native_module().CpuComposer(instruction_set(), *dtypes, c.channels_last, *sizes)


def _why_torch_wins(problem: Problem) -> str | None:
    """Measured against oneDNN, whose 16-bit types win only where it has instructions for them."""
    is_native_bf16 = problem.dtype == torch.bfloat16 and _runs_bf16()
    if problem.dtype != torch.float32 and not is_native_bf16:
        return None
    # Our lanes run along input channels; oneDNN's then run along the copies, 1.1 to 4x faster.
    if is_native_bf16:
        most = 4 if problem.channels_last and problem.height.dilation == 1 else 1
    else:
        most = problem.channels if problem.channels_last and not problem.pointwise else 4
    if problem.multiplier >= 8 and problem.channels <= most:
        return "with a multiplier of 8 or more on few or channels_last channels"
    # We convert these through a copy, which one short filter does not pay for.
    is_3x3 = all((a.taps, a.stride, a.dilation) == (3, 1, 1) for a in problem.axes)
    is_alone = problem.options == PLAIN and not problem.pointwise and problem.multiplier == 1
    is_copied = (
        problem.channels_last
        and problem.channels > 1
        and (problem.channels % 2 or problem.channels < 16)
    )
    if is_native_bf16 and problem.dims == 2 and is_3x3 and is_alone and is_copied:
        return "at 3x3 in bf16 on an odd or small number of channels_last channels"
    return None


def _torch_multiplies_faster(problem: Problem) -> bool:
    """Whether a long pointwise step has instructions in torch that it lacks in our kernels."""
    if problem.dtype != torch.bfloat16 or min(problem.depthwise_channels, problem.pointwise) < 48:
        return False
    return _runs_bf16() and not (
        multiplies_bf16()
        and native_module().cpu_separable_pairs(instruction_set(), native_geometry(problem))
    )


def _runs_bf16() -> bool:
    return instruction_set() == "avx512_bf16"


@cache
def native_module() -> ModuleType:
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
