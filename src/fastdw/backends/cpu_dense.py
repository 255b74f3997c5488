"""The CPU kernels for dense fp32 layers, and the layers on which they beat oneDNN."""

from functools import lru_cache

from torch import Tensor

from fastdw.backends import cpu
from fastdw.backends.allocation import Allocator
from fastdw.backends.plan import laid_out
from fastdw.composition import dense_strides
from fastdw.problem import Problem

LEAST_CHANNELS = 32
MOST_THREADS = 8  # Small images are not cut finely enough for more.


class DenseKernels:
    """Of the dense convolution that has a separable problem's sizes.

    Tensors may have any strides. Only `weight_gradient` takes every geometry; the other passes
    need `is_winograd`.
    """

    def __init__(self, problem: Problem, weight_channels_last: bool, build: str) -> None:
        self.is_winograd = _fits_winograd(problem)
        weight = problem.pointwise, problem.channels, problem.height.taps, problem.width.taps
        self.shapes = problem.input_shape, weight, problem.output_shape
        self._input, self._output = map(problem.strides, self.shapes[::2])
        self._weight = dense_strides(weight, weight_channels_last)
        blank = Allocator(problem.device).blank
        self._new_input = blank(problem.input_shape, problem.dtype, self._input)
        self._new_weight = blank(weight, problem.dtype, self._weight)
        self._new_output = blank(problem.output_shape, problem.dtype, self._output)
        self._native = cpu.native_module()
        self._layer = build, cpu.native_geometry(problem), weight_channels_last

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output, bias = self._new_output(), None if bias is None else bias.contiguous()
        factors = laid_out(input, self._input), laid_out(weight, self._weight)
        self._native.cpu_winograd_forward(*self._layer, *factors, bias, output)
        return output

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        result = self._new_input()
        factors = laid_out(grad, self._output), laid_out(weight, self._weight)
        self._native.cpu_winograd_input_gradient(*self._layer, *factors, result)
        return result

    def weight_gradient(self, grad: Tensor, input: Tensor) -> Tensor:
        result, native = self._new_weight(), self._native
        factors = laid_out(grad, self._output), laid_out(input, self._input)
        run = native.cpu_winograd_weight_gradient if self.is_winograd else native.cpu_dense_gradient
        run(*self._layer, *factors, result)
        return result


@lru_cache(1024)
def kernels_for(
    problem: Problem, weight_channels_last: bool, build: str, forced: bool
) -> DenseKernels | None:
    """None where torch is as fast."""
    if forced or _gains(problem, build):
        return DenseKernels(problem, weight_channels_last, build)
    return None


def _fits_winograd(problem: Problem) -> bool:
    steps = all(a.taps in (1, 3) and a.stride == a.dilation == 1 for a in problem.axes)
    return steps and problem.taps > 1


def _gains(problem: Problem, build: str) -> bool:
    """Measured on two cores. oneDNN has the processor's best instructions, so we must too."""
    if build == "baseline" or not cpu.instruction_sets()[0].startswith(build):
        return False
    if min(problem.channels, problem.pointwise) < LEAST_CHANNELS:
        return False
    pixels = problem.batch * problem.height.out * problem.width.out
    multiply_adds = pixels * problem.channels * problem.pointwise * problem.taps
    if _fits_winograd(problem):
        # A patch that hangs over the edge costs as much as a whole one.
        fills = all(axis.taps == 1 or axis.out >= 4 for axis in problem.axes)
        return fills and pixels >= 48 and multiply_adds >= 10**7
    # On AVX2, oneDNN's weight gradient runs at 25 to 75% of the peak.
    return build == "avx2" and pixels >= 192 and multiply_adds >= 10**8 and 1 < problem.taps <= 25
