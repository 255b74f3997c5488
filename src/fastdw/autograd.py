"""The derivatives, shared by eager calls and by the registered operators."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastdw import activations, dispatch, schema
from fastdw.backends import reference
from fastdw.backends.composed import composed
from fastdw.backends.composer import TorchComposer, precomposed
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Gradients, Plan
from fastdw.backends.unfused import Unfused
from fastdw.problem import PLAIN, Options, Problem, Window

_OPS: Any = torch.ops.fastdw
_subclass_like = torch._C._dispatch_isTensorSubclassLike
_EAGER = nullcontext()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_ONLY_INPUT, _ONLY_WEIGHT = (True, False, False), (False, True, False)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, with no mode or wrapper watching it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not _subclass_like(tensor)
        and not torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        and not torch._is_functional_tensor(tensor)
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
    )


class Operators:
    """Runs both passes through `torch.ops.fastdw`, where modes and tracers see them."""

    def __init__(self, window: Window, options: Options = PLAIN) -> None:
        self.window, self.options = window, options

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        name, main, tail = schema.arguments(weights, self.options)
        return getattr(_OPS, name).default(input, *main, bias, *self.window, **tail)

    def forward_keeping(
        self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        name, main, tail = schema.arguments(weights, self.options)
        return getattr(_OPS, f"{name}_keeping").default(input, *main, bias, *self.window, **tail)

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        weights: Sequence[Tensor],
        needs: Sequence[bool],
        kept: Tensor | None = None,
    ) -> Gradients:
        options = self.options.without("residual", *["activation"] * (kept is None))
        name, main, tail = schema.arguments(weights, options)
        arguments = (input, *main, needs, *self.window)
        if options == PLAIN:
            return getattr(_OPS, f"{name}_backward").default(grad_output, *arguments)
        needed = iter(
            getattr(_OPS, f"{name}_fused_backward").default(grad_output, kept, *arguments, **tail)
        )
        return tuple(next(needed) if need else None for need in needs)


class FastdwConvolution(Function):
    """Saves the input and the weights, and nothing else."""

    @staticmethod
    def forward(
        ctx: Any,
        runner: dispatch.Call | Operators,
        input: Tensor,
        bias: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        ctx.runner = runner
        ctx.save_for_backward(input, *weights)
        if isinstance(runner, dispatch.Call):
            return runner.forward(input, weights, bias)
        with torch._C._AutoDispatchBelowAutograd():
            return runner.forward(input, weights, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return FastdwConvolution.backward(ctx, grad_output)
        input, *weights = ctx.saved_tensors
        runner = _for_backward(ctx.runner, (grad_output, input, *weights))
        _, needs_input, needs_bias, *needs_weights = ctx.needs_input_grad
        grad_input, *grads, grad_bias = runner.backward(
            grad_output, input, weights, (needs_input, *needs_weights, needs_bias)
        )
        return (None, grad_input, grad_bias, *grads)


class FastdwFusedConvolution(Function):
    """Also saves what a final activation's gradient is taken at, but never the residual.

    Where that is the activation's input it is a second output, so that it has derivatives too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        runner: dispatch.Call | Operators,
        input: Tensor,
        bias: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.runner, options = runner, runner.options
        ctx.set_materialize_grads(False)
        with _EAGER if isinstance(runner, dispatch.Call) else torch._C._AutoDispatchBelowAutograd():
            if options.keeps_preactivation:
                results: tuple[Tensor, ...] = runner.forward_keeping(input, weights, bias)
            else:
                results = (runner.forward(input, weights, bias),)
        kept = results[-1] if options.activation else None
        ctx.save_for_backward(kept, input, *weights[: len(weights) - options.residual])
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_kept: Tensor | None = None) -> Gradients:
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return FastdwFusedConvolution.backward(ctx, grad, grad_kept)
        options = ctx.runner.options
        kept, input, *weights = ctx.saved_tensors
        _, needs_input, needs_bias, *needs_weights = ctx.needs_input_grad
        needs_residual = options.residual and needs_weights.pop()
        needs = (needs_input, *needs_weights, needs_bias)
        if grad is None:
            grad, grad_kept, kept = grad_kept, None, None
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        runner = _for_backward(ctx.runner, (grad, input, *weights))
        # The residual's gradient is that of the activation's input. An eager pass can return it.
        returns_it = isinstance(runner, dispatch.Call) and grad_kept is None and any(needs)
        if kept is not None and (grad_kept is not None or (needs_residual and not returns_it)):
            grad, kept = activations.gradient(options.activation, kept, grad), None
            grad = grad if grad_kept is None else grad + grad_kept
        grads: Sequence[Tensor | None] = (None,) * len(needs)
        if kept is not None and needs_residual:
            *grads, grad = ctx.runner.backward(grad, input, weights, needs, kept, residual=True)
        elif any(needs):
            grads = runner.backward(grad, input, weights, needs, kept)
        grad_residual = [grad if needs_residual else None] * options.residual
        return (None, grads[0], grads[-1], *grads[1:-1], *grad_residual)


def _for_backward(
    runner: dispatch.Call | Operators, tensors: Sequence[Tensor]
) -> dispatch.Call | Operators:
    """An eager call's backward pass goes through the operators if anything is watching it."""
    if isinstance(runner, dispatch.Call) and (
        torch.is_grad_enabled() or not (runner.is_routine(*tensors) or all(map(is_plain, tensors)))
    ):
        return Operators(runner.problem.window, runner.options)
    return runner


class FastdwDepthwiseGradients(Function):
    """The output, the input gradient and the weight gradient are each other's derivatives."""

    @staticmethod
    def forward(
        ctx: Any,
        operators: Operators,
        needs: Sequence[bool],
        grad_output: Tensor,
        input: Tensor,
        weight: Tensor,
    ) -> Gradients:
        ctx.operators = operators
        ctx.save_for_backward(grad_output, input, weight)
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return operators.backward(grad_output, input, [weight], needs)

    @staticmethod
    def backward(
        ctx: Any, of_input: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None
    ) -> Gradients:
        operators = ctx.operators
        grad_output, input, weight = ctx.saved_tensors
        needs_output, needs_input, needs_weight = ctx.needs_input_grad[2:]
        terms = []
        to_input = to_weight = None
        with torch._C._DisableAutocast():
            if needs_output and of_input is not None:
                terms.append(operators.forward(of_input, [weight], None))
            if needs_output and of_weight is not None:
                terms.append(operators.forward(input, [of_weight], None))
            if needs_output and of_bias is not None:
                terms.append(of_bias.reshape(-1, *[1] * (input.dim() - 2)).expand_as(grad_output))
            if needs_input and of_weight is not None:
                to_input = operators.backward(grad_output, input, [of_weight], _ONLY_INPUT)[0]
            if needs_weight and of_input is not None:
                to_weight = operators.backward(grad_output, of_input, [weight], _ONLY_WEIGHT)[1]
        return None, None, sum(terms[1:], terms[0]) if terms else None, to_input, to_weight


def recomputed_gradients(
    function: Callable[..., Any],
    tensors: Sequence[Any],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Runs a forward again under autograd, for a backward pass that is recorded or watched."""
    records = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views, so that only the paths from here to the results are followed.
        views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        wanted: Any = [*compress(views, needs)]
        found = iter(wanted and torch.autograd.grad(function(*views), wanted, grads, None, records))
    return [next(found) if needed else None for needed in needs]


def differentiable_plan(problem: Problem) -> Plan:
    """Its backward pass is recorded, so that it can itself be differentiated."""
    return precomposed(problem, _recorded, TorchComposer)


def _recorded(problem: Problem) -> Plan:
    depthwise = composed(problem.depthwise, _RecordedDepthwise)
    if not problem.pointwise:
        return depthwise
    pointwise = Matmul(problem) if dispatch.forced_backend() else reference.pointwise(problem)
    return Unfused(problem, depthwise, pointwise)


class _RecordedDepthwise(Plan):
    name = "operators"
    differentiable = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._operators = Operators(problem.window)

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return self._operators.forward(input, weights, bias)

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        return FastdwDepthwiseGradients.apply(self._operators, needs, grad_output, input, *weights)
