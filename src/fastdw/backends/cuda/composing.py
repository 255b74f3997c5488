"""A forward whose kernel composes DO-Conv's filters in its prologue."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastdw.backends.cuda.depthwise import Depthwise
from fastdw.backends.cuda.runtime import Runtime
from fastdw.backends.cuda.separable import Separable
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Gradients, Plan
from fastdw.problem import Problem

MAX_PRODUCTS = 25 * 25  # Of one filter. Each block repeats them, so larger ones get a launch.


def plan(problem: Problem, runtime: Runtime, usual: Plan) -> Plan:
    """`usual` composes first. It runs whatever this does not."""
    D = problem.options.D
    if D is None or D.depth * problem.taps > MAX_PRODUCTS:
        return usual
    return Composing(problem, runtime, usual)


class Composing(Plan):
    allocates_output = False

    def __init__(self, problem: Problem, runtime: Runtime, usual: Plan) -> None:
        super().__init__(problem)
        self._usual = usual
        self._own = (
            Separable(problem, runtime, Matmul(problem))
            if problem.pointwise
            else Depthwise(problem, runtime)
        )
        self.name = self._own.name if self._own.name in ("cuda:tiled", "cuda:fused") else usual.name

    def prepare(self) -> None:
        self._own.has_forward()
        self._usual.prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return (self._own if self._own.has_forward() else self._usual).forward(input, weights, bias)

    def forward_keeping(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._usual.forward_keeping(*arguments)

    def backward(self, *arguments: Any) -> Gradients:
        return self._usual.backward(*arguments)
