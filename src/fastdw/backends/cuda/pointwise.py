"""The plans for the pointwise step of a separable problem that is not fused."""

from collections.abc import Sequence

from torch import Tensor

from fastdw.backends import reference
from fastdw.backends.cuda import transpose
from fastdw.backends.cuda.runtime import Runner, Runtime, aligned
from fastdw.backends.matmul import Matmul, gpu_pointwise
from fastdw.backends.plan import Gradients, Plan, laid_out
from fastdw.backends.unfused import pointwise_step
from fastdw.problem import Problem

# On an H100, cuDNN multiplied odd planes of 37 x 37 and up at about 100 TFLOP/s, and pixel rows at
# 400 to 600. Two transposes are quicker than the difference from about this many multiply-adds for
# each element that they move. Planes of 19 x 19 and under were not that slow.
LEAST_PRODUCTS, LEAST_PIXELS = 160, 1024


def plans(problem: Problem, runtime: Runtime, forced: bool) -> list[Plan]:
    """The planner's choice, and then its rivals in a timed search."""
    found = [gpu_pointwise(problem, forced), Matmul(problem)]
    found += [] if forced else [reference.pointwise(problem)]
    inputs, outputs = problem.depthwise_channels, problem.pointwise
    if not problem.channels_last and problem.dtype.itemsize == 2 and inputs % 8 == outputs % 8 == 0:
        pixels = problem.height.out * problem.width.out
        is_dense = inputs * outputs >= LEAST_PRODUCTS * (inputs + outputs)
        wins = pixels % 2 and pixels >= LEAST_PIXELS and is_dense
        found.insert(0 if wins else len(found), Transposed(problem, runtime, forced))
    return found


class Transposed(Plan):
    """An NCHW product as a channels-last one between transposes, so that its rows are aligned."""

    name = "transposed"

    def __init__(self, problem: Problem, runtime: Runtime, forced: bool) -> None:
        super().__init__(pointwise_step(problem))
        self._inner = gpu_pointwise(problem._replace(channels_last=True), forced)
        self._runtime = runtime
        self._runners: dict[tuple[int, int], Runner] = {}

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return self._planes(self._inner.forward(self._pixels(input), weights, bias))

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        grad_input, *grads = self._inner.backward(
            self._pixels(grad_output), self._pixels(input) if needs[1] else input, weights, needs
        )
        return None if grad_input is None else self._planes(grad_input), *grads

    def _pixels(self, image: Tensor) -> Tensor:
        return self._relaid(image, self.problem, self._inner.problem)

    def _planes(self, image: Tensor) -> Tensor:
        return self._relaid(image, self._inner.problem, self.problem)

    def _relaid(self, image: Tensor, source: Problem, target: Problem) -> Tensor:
        shape = tuple(image.shape)
        matrix = shape[1], source.height.out * source.width.out
        matrix = matrix[::-1] if source.channels_last else matrix
        if matrix not in self._runners:
            launch = transpose.launch(image.dtype, shape[0], *matrix)
            self._runners[matrix] = self._runtime.load(launch)
        result = image.new_empty_strided(shape, target.strides(shape))
        self._runners[matrix]((aligned(laid_out(image, source.strides(shape))),), (result,))
        return result
