"""A validated series, and its derivative."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from fastdw import arguments, dispatch, ops
from fastdw.autograd import is_plain, recomputed_gradients
from fastdw.backends.plan import Gradients, laid_out
from fastdw.errors import ArgumentError
from fastdw.memo import guard
from fastdw.norm import ops as norm_ops
from fastdw.norm import problem as norm_problem
from fastdw.norm.call import Call
from fastdw.norm.problem import Norm, Operands, Settings
from fastdw.norm.series.links import Link, link
from fastdw.problem import Options, Problem, describe, describe_pointwise

Tensors = Sequence[Any]


class DeclinedError(Exception):
    """The steps may be valid, but must run one by one."""


class ConvolutionForm(NamedTuple):
    weights: int
    geometry: tuple[Any, ...]
    options: Options
    types: tuple[type, ...]


class NormForm(NamedTuple):
    momentum: float | None
    eps: float
    activation: str | None


class _Stage(NamedTuple):
    """A BatchNorm and the convolution before it, which only the first may lack."""

    norm: Call
    affine: slice  # Of the parameters.
    link: Link | None = None
    weights: slice = slice(0)  # The bias follows them.


class _Saved(NamedTuple):
    """Of one stage."""

    input: Tensor | None  # The convolution's, unless it normalises the last stage's `value`.
    value: Tensor  # The BatchNorm's input.
    table: Tensor


class Series:
    """Takes tensors like those that it was made for."""

    def __init__(
        self,
        forms: Sequence[Any],
        input: Tensor,
        residual: Tensor | None,
        parameters: Tensors,
        running: Tensors,
    ) -> None:
        leaves = [tensor for tensor in (input, residual, *parameters) if tensor is not None]
        self.requires_grad = any(tensor.requires_grad for tensor in leaves)
        self._casts = ops.autocast_dtype(input) is not None
        self._layout = norm_problem.layout_of(input)
        images = [input] if residual is None else [input, residual]
        _require(all(image.is_contiguous(memory_format=self._layout) for image in images))
        _require(all(t is None or t.is_contiguous() for t in (*parameters, *running)))
        _require(residual is None or residual.dtype == input.dtype)

        steps: list[tuple[Any, slice]] = []
        value, at, buffers = input, 0, iter(running)
        for form in forms:
            if isinstance(form, ConvolutionForm):
                own = slice(at, at + form.weights)
                problem = self._problem(form, value, parameters[own], parameters[own.stop])
                steps.append(((problem, not form.geometry), own))
                shape, at = problem.output_shape, own.stop + 1
                value = input.new_empty_strided(shape, problem.strides(shape))
            else:
                own, at = slice(at, at + 2), at + 2
                joined = residual if at == len(parameters) else None
                tracked = next(buffers), next(buffers), next(buffers)
                operands = Operands._make((value, joined, *parameters[own], *tracked, None))
                norm_problem.check(operands, settings := Settings(True, *form))
                _require(type(form.eps) is float and type(form.momentum) in (float, type(None)))
                call = Call(operands, settings)
                _require(call.has_kernels and call.norm.layout == self._layout)
                steps.append((call, own))
        self.stages = _linked(steps)
        self.gates_residual = self.stages[-1].norm.gates_residual
        self.described: list[Any] = []  # The output and what is saved, as the forward gives them.
        # Whether so many tensors of a backward pass are like those of one that needed no copies.
        self.guarded = 0
        self.is_routine: Callable[..., bool] = lambda *_: False

    def forward(
        self, input: Tensor, residual: Tensor | None, parameters: Tensors, running: Tensors
    ) -> tuple[Tensor, list[Any]]:
        """The output, and what the backward pass needs: each stage's `_Saved` and weights."""
        saved: list[Any] = []
        own: Tensor | None
        value, table, stages = input, None, self.stages
        for i, stage in enumerate(stages):
            read = moments = None
            weights: Tensors = ()
            if stage.link:
                weights, bias = parameters[stage.weights], parameters[stage.weights.stop]
                if self._casts:
                    options = stage.link.problem.options
                    _, weights, bias = ops.autocast(value, weights, bias, options)
                read = value if table is None else None
                value, moments = stage.link.forward(value, table, weights, bias)
            then: Any = stages[i + 1].link if i + 1 < len(stages) else None
            tracked = running[3 * i : 3 * i + 3]
            joined = None if then else residual
            operands = Operands._make((value, joined, *parameters[stage.affine], *tracked, moments))
            if then and then.normalises:
                table = own = stage.norm.plan.table(operands)
            else:
                table, (value, own) = None, stage.norm.plan.forward(operands, True)
            saved += (read, operands[0], own, *weights)
        return value, saved

    def backward(
        self, grad: Tensor, residual: Tensor | None, saved: Tensors, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """`needs` and the result are of the input, the residual and the parameters."""
        kept, weights, at = [], [], 0
        for stage in self.stages:
            end = at + 3 + stage.weights.stop - (stage.weights.start or 0)
            kept.append(_Saved(*saved[at : at + 3]))
            weights.append(saved[at + 3 : end])
            at = end
        wanted, grads = needs[2:], [None] * (len(needs) - 2)
        flowing: Any = grad
        grad_residual, sums = grad, None
        for i, stage in reversed([*enumerate(self.stages)]):
            goes_on = needs[0] or any(wanted[: stage.affine.start])
            own = (goes_on, False, *wanted[stage.affine])
            operands = flowing, kept[i].value, residual, kept[i].table, own
            plan: Any = stage.norm.plan
            pull: Tensors = ()
            if stage.link and stage.link.pulls:
                coefficients, gated, *grads[stage.affine] = plan.pull(*operands, sums)
                flowing, pull = flowing if gated is None else gated, (kept[i].value, coefficients)
            else:
                summed = () if sums is None else (sums,)
                flowing, gated, *grads[stage.affine] = plan.backward(*operands, *summed)
            grad_residual, residual = grad_residual if gated is None else gated, None
            if not (goes_on and stage.link):
                break
            mine = slice(stage.weights.start, stage.weights.stop + 1)
            goes_on = needs[0] or any(wanted[: mine.start])
            source = kept[i - 1][1:] if stage.link.normalises else (kept[i].input, None)
            (flowing, *grads[mine]), sums = stage.link.backward(
                flowing, pull, *source, weights[i], (goes_on, *wanted[mine])
            )
            if not goes_on:
                break
        return [flowing if needs[0] else None, grad_residual if needs[1] else None, *grads]

    def recomputed(self, input: Tensor, residual: Tensor | None, *parameters: Any) -> Tensor:
        """The output again, through differentiable steps that leave running statistics alone."""
        value = input
        for stage in self.stages:
            if stage.link:
                problem = stage.link.problem
                given, bias = parameters[stage.weights], parameters[stage.weights.stop]
                names = problem.weight_names[-len(given) :]
                weights = [t.to(problem.dtype_of(n)) for n, t in zip(names, given, strict=True)]
                bias = bias if bias is None else bias.to(problem.dtype)
                if problem.pointwise and len(weights) == 1:
                    convolve: Any = torch.conv1d if problem.dims == 1 else torch.conv2d
                    value = convolve(value, weights[0], bias)
                else:
                    value = ops.convolve(
                        value, weights, bias, problem.window, None, problem.options
                    )
            joined = residual if stage is self.stages[-1] else None
            operands = Operands(value, joined, *parameters[stage.affine])
            value = norm_ops.normalize(operands, stage.norm.norm.settings)
        return value

    def _problem(
        self, form: ConvolutionForm, input: Tensor, weights: Tensors, bias: Tensor | None
    ) -> Problem:
        if self._casts:
            _, weights, bias = ops.autocast(input, weights, bias, form.options)
        if form.geometry:
            stride, padding, dilation = form.geometry
            kernel_size = form.options.kernel_size
            window = arguments.window(weights[0], stride, padding, dilation, kernel_size)
            problem = describe(input, weights, bias, window, form.options)
        else:
            problem = describe_pointwise(input, weights, bias)
        _require(problem.channels_last == (self._layout == torch.channels_last))
        return problem


def _linked(steps: Sequence[tuple[Any, slice]]) -> list[_Stage]:
    """Pairs each BatchNorm with its link. The last is planned first: a link that follows a
    BatchNorm may take the gradient through its activation.
    """
    stages: list[_Stage] = []
    for i in range(len(steps) - 1, -1, -2):
        call, affine = steps[i]
        if i == 0:
            stages.append(_Stage(call, affine))
            break
        (problem, bare), weights = steps[i - 1]
        before: Norm | None = steps[i - 2][0].norm if i > 1 else None
        then = stages[-1].link if stages else None
        is_gated = call.gates_residual or (then is not None and then.pulls)
        pulled = None if is_gated else call.norm.settings.activation
        made = link(problem, bare, before, pulled)
        _require(made is not None)
        stages.append(_Stage(call, affine, made, weights))
    return stages[::-1]


def _require(condition: bool) -> None:
    if not condition:
        raise DeclinedError


class FastdwSeries(Function):
    """Saves the input and each convolution's output, and the residual if an activation follows."""

    @staticmethod
    def forward(ctx: Any, series: Series, running: Tensors, *leaves: Any) -> Tensor:
        input, residual, *parameters = leaves
        output, saved = series.forward(input, residual, parameters, running)
        ctx.series, ctx.leaves = series, len(leaves)
        saved = [input, residual if series.gates_residual else None, *parameters, *saved]
        if not series.described:
            series.described = [t if t is None else _description(t) for t in (output, *saved)]
        # Each tensor once, since a hook may copy whatever it is given.
        distinct = {id(tensor): tensor for tensor in saved}
        ctx.places = [*map([*distinct].index, map(id, saved))]
        ctx.save_for_backward(*distinct.values())
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return FastdwSeries.backward(ctx, grad)
        series, needs, count = ctx.series, ctx.needs_input_grad[2:], ctx.leaves
        distinct = ctx.saved_tensors
        saved = [distinct[place] for place in ctx.places]
        tensors = [grad, *[tensor for tensor in distinct if tensor is not None]]
        routine = len(tensors) == series.guarded and series.is_routine(*tensors)
        if torch.is_grad_enabled() or not (routine or all(map(is_plain, tensors))):
            through = (needs[0], needs[1] and series.gates_residual, *needs[2:])
            grads = recomputed_gradients(series.recomputed, saved[:count], [grad], through)
            if needs[1] and not through[1]:
                grads[1] = grad
            return None, None, *grads
        dense = saved
        if not routine:
            grad, *dense = map(_as_described, (grad, *saved), series.described)
            if grad is tensors[0] and all(map(operator.is_, dense, saved)):
                series.guarded, series.is_routine = len(tensors), guard(tensors)
        grads = series.backward(grad, dense[1], dense[count:], needs)
        return None, None, *grads[:2], *map(dispatch.like_parameter, grads[2:], saved[2:count])


def _description(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _as_described(tensor: Any, described: Any) -> Any:
    """Saved tensors can change under autograd's feet, through hooks or `tensor.data = ...`."""
    if tensor is None:
        return None
    found = _description(tensor)
    if found == described:
        return tensor
    if (found[0], *found[2:]) != (described[0], *described[2:]):
        raise ArgumentError(
            f"a tensor of the backward pass has shape, strides, dtype and device {found}, "
            f"but in the forward pass it had {described}"
        )
    return laid_out(tensor, described[1])
