"""A 1x1 layer with a residual and an activation, on the CPU kernels, for inference."""

from typing import Any

from torch import Tensor

from fastdw import dispatch, ops
from fastdw.backends import cpu
from fastdw.errors import ArgumentError
from fastdw.problem import Options, Problem, describe_pointwise

_calls: Any = dispatch.calls


class Pointwise:
    """Takes tensors like those that it was made for."""

    def __init__(self, problem: Problem) -> None:
        self.plan = cpu.Native(problem, bare=True)

    def forward(self, input: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
        return self.plan.forward(input, weights, bias)


def pointwise(
    input: Tensor, weights: list[Tensor], bias: Tensor | None, options: Options
) -> Tensor | None:
    """None where torch should run the layer. `weights` ends with any residual."""
    key, tensors = (
        (pointwise, options, dispatch.forced_backend()),
        dispatch.signature(input, weights, bias),
    )
    call = _calls.get(key, tensors)
    if call is None and ops.is_eager(input, weights, bias):
        call = _calls.put(key, tensors, _plan(input, weights, bias, options))
    return call.forward(input, weights, bias) if call else None


def _plan(input: Tensor, weights: list[Tensor], bias: Tensor | None, options: Options) -> Any:
    try:
        problem = describe_pointwise(input, weights, bias, options)
    except ArgumentError:  # Torch has its own error.
        return False
    images, parameters = [input, *weights[1:]], weights[:1] if bias is None else [weights[0], bias]
    return (
        isinstance(dispatch.plan(problem), cpu.Native)
        and all(image.stride() == problem.strides(image.shape) for image in images)
        and all(parameter.is_contiguous() for parameter in parameters)
        and Pointwise(problem)
    )
