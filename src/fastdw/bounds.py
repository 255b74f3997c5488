"""Float64 values with a bound on a kernel's error, carried through each step of a fused call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdw import activations
from fastdw.backends import reference
from fastdw.backends.composer import TorchComposer
from fastdw.backends.plan import Plan
from fastdw.composition import Composition
from fastdw.problem import Problem

# Errors of fp32 sums grow like a random walk; this many steps' worth covers the tails.
SUM_SLACK = 4
TF32_ROUNDING = 2.0**-11
_EPSILON = torch.finfo(torch.float32).eps
_SMOOTH_ERROR = 8 * _EPSILON  # Of an activation's slope, and of its value over its input.
_STEEPEST = 1.5  # Hardswish, just below 3.


def summation(terms: int) -> float:
    """The error of an fp32 sum, over the sum of its terms' absolute values."""
    return SUM_SLACK * _EPSILON * math.sqrt(terms)


class Bounded(NamedTuple):
    value: Tensor
    error: Tensor

    @staticmethod
    def exactly(value: Tensor) -> "Bounded":
        return Bounded(value, torch.zeros_like(value))

    @property
    def most(self) -> Tensor:
        return self.value.abs() + self.error

    def off_by(self, relative: float) -> "Bounded":
        return Bounded(self.value, self.error + relative * self.most)

    def rounded(self, dtype: torch.dtype) -> "Bounded":
        info = torch.finfo(dtype)
        return Bounded(self.value, self.error + info.eps / 2 * (self.most + 2 * info.tiny))


def fused(
    problem: Problem,
    grad_output: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    tf32: bool,
) -> list[Bounded]:
    """The output and every gradient, if each step were to round its result to the dtype."""
    options, dtype, plain = problem.options, problem.dtype, problem.plain
    given = dict(zip(problem.weight_names, map(Bounded.exactly, weights), strict=True))
    filters = Bounded.exactly(weights[0])
    if options.D is not None:
        composition = ComposeStep(problem.composition, filters, given["D"])
        filters = composition.forward()
    last_bias = None if bias is None else Bounded.exactly(bias)
    image = _activate(options.input_activation, Bounded.exactly(input), dtype)
    depthwise = _Step(reference.plan(plain.depthwise), image, filters, problem.taps, 0)
    if problem.pointwise:
        middle = depthwise.forward(given.get("depthwise_bias"))
        pointwise = _Step(
            reference.pointwise(plain),
            _activate(options.depthwise_activation, middle, dtype),
            given["pointwise_weight"],
            problem.depthwise_channels,
            TF32_ROUNDING * tf32,
        )
    before = (pointwise if problem.pointwise else depthwise).forward(last_bias)
    if options.residual:
        before = Bounded(before.value + given["residual"].value, before.error).rounded(dtype)

    grad = _pass_back(options.activation, before, Bounded.exactly(grad_output), dtype)
    grads = {"residual": grad}
    if problem.pointwise:
        grad, grads["pointwise_weight"], grads["bias"] = pointwise.backward(grad)
        grad = _pass_back(options.depthwise_activation, middle, grad, dtype)
    grad, grad_filters, grad_bias = depthwise.backward(grad)
    if options.D is not None:
        grad_filters, grads["D"] = composition.backward(grad_filters)
    grads["depthwise_bias" if problem.pointwise else "bias"] = grad_bias
    return [
        _activate(options.activation, before, dtype),
        _pass_back(options.input_activation, Bounded.exactly(input), grad, dtype),
        grad_filters,
        *(grads[name] for name in (*problem.weight_names[1:], "bias")),
    ]


class _Step(NamedTuple):
    """One convolution, which may round its operands by `rounding`."""

    plan: Plan
    input: Bounded
    weight: Bounded
    terms: int
    rounding: float

    def forward(self, bias: Bounded | None) -> Bounded:
        def convolve(pick: Callable[[Bounded], Tensor]) -> list[Tensor]:
            given = None if bias is None else pick(bias)
            return [self.plan.forward(pick(self.input), [pick(self.weight)], given)]

        return _bound(convolve, [self.terms], self.plan.problem.dtype, self.rounding)[0]

    def backward(self, grad: Bounded) -> list[Bounded]:
        def convolve(pick: Callable[[Bounded], Tensor]) -> list[Tensor]:
            grads = self.plan.backward(
                pick(grad), pick(self.input), [pick(self.weight)], [True] * 3
            )
            return [each for each in grads if each is not None]

        pixels = grad.value[:, 0].numel()
        fan_out = self.weight.value.numel() // self.input.value.shape[1]
        return _bound(convolve, [fan_out, pixels, pixels], self.plan.problem.dtype, self.rounding)


class ComposeStep:
    """DO-Conv's composition."""

    def __init__(self, composition: Composition, W: Bounded, D: Bounded) -> None:
        self._composition, self._factors = composition, (W, D)
        wide = composition._replace(dtype=torch.float64, parameter_dtype=torch.float64)
        self._composer = TorchComposer(wide)

    def forward(self) -> Bounded:
        c, (W, D) = self._composition, self._factors
        return _bound(lambda pick: [self._composer.forward(pick(W), pick(D))], [c.depth], c.dtype)[
            0
        ]

    def backward(self, grad: Bounded) -> list[Bounded]:
        c, (W, D) = self._composition, self._factors
        return _bound(
            lambda pick: self._composer.backward(pick(grad), pick(W), pick(D), (True, True)),
            [c.taps, c.copies],
            c.parameter_dtype,
        )


def _bound(
    multiply: Callable[..., Sequence[Any]],
    terms: list[int],
    dtype: torch.dtype,
    rounding: float = 0,
) -> list[Bounded]:
    """Each result is a sum of products, so its error is largest where they all are."""
    values = multiply(lambda operand: operand.value)
    leasts = multiply(lambda operand: operand.value.abs())
    mosts = multiply(lambda operand: operand.off_by(rounding).most)
    return [
        Bounded(value, most * (1 + summation(count)) - least).rounded(dtype)
        for value, least, most, count in zip(values, leasts, mosts, terms, strict=True)
    ]


def _activate(name: str | None, at: Bounded, dtype: torch.dtype) -> Bounded:
    if name is None:
        return at
    function = activations.FUNCTIONS[name]
    value = function(at.value)
    if name in activations.CLAMPS:
        return Bounded(value, _change(function, at))
    return Bounded(value, _STEEPEST * at.error + _SMOOTH_ERROR * at.most).rounded(dtype)


def _pass_back(name: str | None, at: Bounded, grad: Bounded, dtype: torch.dtype) -> Bounded:
    """Where the error of `at` could take it across a kink, the slope on either side will do."""
    if name is None:
        return grad

    def slope(points: Tensor) -> Tensor:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            return torch.autograd.grad(activations.FUNCTIONS[name](points).sum(), points)[0]

    exact, doubt = slope(at.value), _change(slope, at)
    if name not in activations.CLAMPS:  # The slope may turn between the ends.
        doubt = doubt + at.error / 3 + _SMOOTH_ERROR * (1 + at.most / 4)
    return Bounded(exact * grad.value, exact.abs() * grad.error + doubt * grad.most).rounded(dtype)


def _change(function: Callable[[Tensor], Tensor], at: Bounded) -> Tensor:
    below, middle, above = (function(at.value + side * at.error) for side in (-1, 0, 1))
    return torch.maximum((below - middle).abs(), (above - middle).abs())
