"""A separable convolution as two plans, one after the other."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from fastdw.backends.composed import composed
from fastdw.backends.measuring import unmeasured
from fastdw.backends.plan import Gradients, Plan, laid_out
from fastdw.problem import Axis, Options, Problem

Item = TypeVar("Item")


def pointwise_step(problem: Problem) -> Problem:
    """The shapes that the second step of a separable problem sees."""
    return problem._replace(
        channels=problem.depthwise_channels,
        multiplier=1,
        height=Axis(problem.height.out),
        width=Axis(problem.width.out),
        options=Options(residual=problem.options.residual, activation=problem.options.activation),
    )


class Unfused(Plan):
    """The backward computes the intermediate again, so that no pass has to keep it.

    `depthwise` is a plan for `problem.depthwise`, options included. `pointwise` is a bare product.
    """

    allocates_output = False

    def __init__(self, problem: Problem, depthwise: Plan, pointwise: Plan) -> None:
        super().__init__(problem)
        self.depthwise = depthwise
        self.pointwise = composed(pointwise_step(problem), lambda _: pointwise)
        self.name = f"{depthwise.name}+{self.pointwise.name}"
        self.differentiable = depthwise.differentiable and pointwise.differentiable
        self._middle_strides = problem.strides(problem.depthwise.output_shape)

    def prepare(self) -> None:
        self.depthwise.prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        first, middle_bias, second = self._steps(weights)
        middle = unmeasured(self.depthwise.forward, input, first, middle_bias)
        return self.pointwise.forward(middle, second, bias)

    def forward_keeping(
        self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        first, middle_bias, second = self._steps(weights)
        middle = unmeasured(self.depthwise.forward, input, first, middle_bias)
        return self.pointwise.forward_keeping(middle, second, bias)

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        options = self.depthwise.problem.options
        first, middle_bias, second = self._steps(weights)
        needs_first, needs_bias, (needs_second,) = self._steps(needs[1:-1])
        needs_depthwise = (needs[0], *needs_first, bool(needs_bias))
        passes = any(needs_depthwise)
        kept = None
        if passes and options.keeps_preactivation:
            middle, kept = self.depthwise.forward_keeping(input, first, middle_bias)
        elif passes and options.activation:
            middle = kept = self.depthwise.forward(input, first, middle_bias)
        elif needs_second:
            middle = self.depthwise.forward(input, first, middle_bias)
        else:  # Only its shape and layout are read.
            middle = input.new_empty_strided(
                self.depthwise.problem.output_shape, self._middle_strides
            )
        grad_middle, grad_second, grad_bias = self.pointwise.backward(
            grad_output, middle, second, (passes, needs_second, needs[-1])
        )
        del middle
        grads: Gradients = (None,) * len(needs_depthwise)
        if grad_middle is not None:
            grad_middle = laid_out(grad_middle, self._middle_strides)
            if kept is None:
                grads = self.depthwise.backward(grad_middle, input, first, needs_depthwise)
            else:
                grads = self.depthwise.backward_activated(
                    grad_middle, kept, input, first, needs_depthwise
                )
        grad_middle_bias = () if middle_bias is None else grads[-1:]
        return (*grads[:2], grad_second, *grad_middle_bias, *grads[2:-1], grad_bias)

    def normalising(self, activation: str | None) -> Plan | None:
        depthwise = self.depthwise.normalising(activation)
        return depthwise and _Normalising(self.problem, depthwise, self.pointwise)

    def _steps(self, items: Sequence[Item]) -> tuple[Sequence[Item], Item | None, Sequence[Item]]:
        """Sorts the weights into the first step's, its bias, and the second step's."""
        if len(items) == 2:
            return items[:1], None, items[1:]
        options = self.problem.options
        start = 2 + options.depthwise_bias
        end = start + (options.D is not None)
        bias = items[2] if options.depthwise_bias else None
        return (items[0], *items[start:end]), bias, (items[1], *items[end:])


class _Normalising(Unfused):
    def _steps(self, items: Sequence[Item]) -> tuple[Sequence[Item], None, Sequence[Item]]:
        """The table, which comes last, is the first step's."""
        return items[::2], None, items[1:2]
