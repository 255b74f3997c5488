"""The float64 oracle, and the error that a kernel is allowed against it."""

import math
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastdw import bounds
from fastdw.backends import reference
from fastdw.bounds import TF32_ROUNDING, Bounded
from fastdw.problem import PLAIN, Problem


def result_names(problem: Problem) -> tuple[str, ...]:
    return ("output", *(f"grad_{name}" for name in ("input", *problem.weight_names, "bias")))


def exact(
    problem: Problem,
    grad_output: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
) -> list[Tensor]:
    """The output and every gradient in float64, in the order of `result_names`."""
    if problem.options != PLAIN:
        return [each.value for each in _fused(problem, grad_output, input, weights, bias, False)]
    grad_output, input, *weights = (_wide(t) for t in (grad_output, input, *weights))
    plan = reference.plan(problem)
    with torch.autocast(input.device.type, enabled=False):
        output = plan.forward(input, weights, None if bias is None else _wide(bias))
        grads = plan.backward(grad_output, input, weights, [True] * (len(weights) + 2))
    return [output, *(grad for grad in grads if grad is not None)]


def error_ratios(
    problem: Problem,
    results: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    *,
    tf32: bool = False,
) -> dict[str, float]:
    """For each result that is not None, its worst error over the allowed one. Up to 1 passes.

    An element may be off by one rounding to its dtype, plus fp32 summation error in proportion to
    the same convolution of absolute values. A separable result may also be off by one rounding of
    the intermediate, or with `tf32` of both operands of the pointwise step. With options, each
    step may make those errors, and they are carried through the steps after it.
    """
    bound = _plain if problem.options == PLAIN else _fused
    allowed = bound(problem, grad_output, input, weights, bias, tf32)
    ratios = {}
    for name, result, (truth, error) in zip(result_names(problem), results, allowed, strict=True):
        if result is not None:
            ratio = (_wide(result) - truth).abs() / error.clamp(min=sys.float_info.min)
            ratios[name] = float(ratio.nan_to_num(nan=math.inf).max()) if ratio.numel() else 0.0
    return ratios


def _fused(
    problem: Problem,
    grad_output: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    tf32: bool,
) -> list[Bounded]:
    grad_output, input, *weights = (_wide(t) for t in (grad_output, input, *weights))
    with torch.autocast(input.device.type, enabled=False):
        wide_bias = None if bias is None else _wide(bias)
        return bounds.fused(problem, grad_output, input, weights, wide_bias, tf32)


def _plain(
    problem: Problem,
    grad_output: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    tf32: bool,
) -> Iterator[Bounded]:
    expected = exact(problem, grad_output, input, weights, bias)
    magnitudes = exact(
        problem,
        grad_output.abs(),
        input.abs(),
        [weight.abs() for weight in weights],
        None if bias is None else bias.abs(),
    )
    info = torch.finfo(problem.dtype)
    middle = (2 * TF32_ROUNDING if tf32 else info.eps / 2) if problem.pointwise else 0.0
    for truth, magnitude, terms in zip(expected, magnitudes, _terms(problem), strict=True):
        error = (bounds.summation(terms) + middle) * magnitude
        yield Bounded(truth, error).rounded(problem.dtype)


def _terms(problem: Problem) -> list[int]:
    """How many products each result sums."""
    pixels = problem.batch * problem.height.out * problem.width.out
    forward = problem.taps + (problem.depthwise_channels if problem.pointwise else 0)
    backward = problem.taps * problem.multiplier + problem.pointwise
    parameters = len(problem.parameter_shapes) + 1
    return [forward, backward, *[pixels + problem.pointwise + problem.taps] * parameters]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64, memory_format=torch.contiguous_format)
