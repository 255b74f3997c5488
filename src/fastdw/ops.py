"""Registers `torch.ops.fastdw.*`, and routes each call past torch's dispatcher where it may."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdw import dispatch, schema
from fastdw.autograd import (
    FastdwConvolution,
    FastdwFusedConvolution,
    Operators,
    differentiable_plan,
    is_plain,
)
from fastdw.backends import reference
from fastdw.backends.plan import Gradients, Plan, unaliased
from fastdw.errors import ArgumentError
from fastdw.problem import PLAIN, Options, Problem, Window, check_tensor, describe, weight_names


def bare_apply(function: type) -> Callable[..., Any]:
    """Skips what some versions of `Function.apply` do first for `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


_apply, _apply_fused = bare_apply(FastdwConvolution), bare_apply(FastdwFusedConvolution)
_autocasting = torch._C._is_any_autocast_enabled
_under_dynamo = torch.compiler.is_dynamo_compiling

Weights = Sequence[Tensor]


def convolve(
    input: Tensor,
    weights: Weights,
    bias: Tensor | None,
    window: Window,
    key: Hashable = None,
    options: Options = PLAIN,
) -> Tensor:
    """The operators' forward. An ordinary eager call skips the dispatcher, which costs more
    than many layers take on a GPU, and is remembered under `key` for `repeat`.
    """
    if torch.compiler.is_compiling() or not is_eager(input, weights, bias):
        if torch.onnx.is_in_onnx_export():
            return _through_torch(input, weights, bias, window, options)
        return Operators(window, options).forward(input, weights, bias)
    if _autocasting():
        input, weights, bias = autocast(input, weights, bias, options)
    call = dispatch.call(input, weights, bias, window, options)
    if key is not None:
        with suppress(TypeError):  # A list among the arguments.
            dispatch.calls.put(key, dispatch.signature(input, weights, bias), call)
    return _run(call, input, weights, bias)


def may_repeat(input: Any) -> bool:
    """Whether tensor guards see everything that could make this call differ from an earlier one."""
    return not _under_dynamo() and type(input) is Tensor and forward_ad._current_level < 0


def repeat(
    input: Any, weights: Sequence[Any], bias: Any, key: Hashable, options: Options = PLAIN
) -> Tensor | None:
    """Runs a call that is like one that `convolve` has run, without checking it all again."""
    if not may_repeat(input):
        return None
    try:
        tensors = dispatch.signature(input, weights, bias)
        if _autocasting():
            if not dispatch.calls.may_hold(key, tensors):
                return None  # The casts would be made again.
            input, weights, bias = autocast(input, weights, bias, options)
            tensors = dispatch.signature(input, weights, bias)
        call = dispatch.calls.get(key, tensors)
    except (AttributeError, TypeError, RuntimeError):  # Left for the checks to explain.
        return None
    return None if call is None else _run(call, input, weights, bias)


def _run(call: dispatch.Call, input: Tensor, weights: Weights, bias: Tensor | None) -> Tensor:
    if call.requires_grad and torch.is_grad_enabled() and not call.plan().differentiable:
        if call.has_epilogue:
            return _apply_fused(call, input, bias, *weights)[0]
        return _apply(call, input, bias, *weights)
    return call.forward(input, weights, bias)


def is_eager(input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> bool:
    return (
        is_plain(input)
        and all(map(is_plain, weights))
        and (bias is None or is_plain(bias))
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def has_tangent(*tensors: Tensor | None) -> bool:
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would cast a convolution's argument to, if anything."""
    kind = tensor.device.type
    if (
        tensor.is_floating_point()
        and tensor.dtype != torch.float64
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    ):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(
    input: Tensor, weights: Weights, bias: Tensor | None, options: Options
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    def cast(tensor: Tensor) -> Tensor:
        dtype = autocast_dtype(tensor)
        return tensor if dtype is None else tensor.to(dtype)

    # W and D stay in fp32: in bf16, the identity would swallow a small D.
    wide = options.D is not None and weights[0].dtype == torch.float32
    spared = (0, len(weights) - 1 - options.residual) if wide else ()
    narrow = [weight if i in spared else cast(weight) for i, weight in enumerate(weights)]
    return cast(input), narrow, None if bias is None else cast(bias)


# The forward operators' kernels.


def _forward(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> Tensor:
    call = dispatch.call(input, weights, bias, window, options)
    return unaliased(call.forward(input, weights, bias))


def _forward_fake(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> Tensor:
    problem = describe(input, weights, bias, window, options)
    return input.new_empty_strided(problem.output_shape, problem.strides(problem.output_shape))


def _forward_autograd(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> Tensor:
    key = "operator", window, len(weights), options
    if (output := repeat(input, weights, bias, key, options)) is not None:
        return output
    if is_eager(input, weights, bias) and not torch.compiler.is_compiling():
        return convolve(input, weights, bias, window, key, options)
    if torch.onnx.is_in_onnx_export() or input.is_complex() or has_tangent(input, bias, *weights):
        return _through_torch(input, weights, bias, window, options)
    operators = Operators(window, options)
    if not records(input, bias, *weights):
        with torch._C._AutoDispatchBelowAutograd():
            return operators.forward(input, weights, bias)
    if options.has_epilogue:
        return FastdwFusedConvolution.apply(operators, input, bias, *weights)[0]
    return FastdwConvolution.apply(operators, input, bias, *weights)


def _forward_autocast(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> Tensor:
    arguments = autocast(input, weights, bias, options)
    with torch._C._DisableAutocast():
        return Operators(window, options).forward(*arguments)


def _through_torch(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> Tensor:
    """Torch's convolution, for `torch.func`, forward-mode AD, complex numbers and ONNX."""
    input, weights, bias = autocast(input, weights, bias, options)
    problem = describe(input, weights, bias, window, options)
    return reference.plan(problem).forward(input, weights, bias)


def _forward_flops(
    input: Any, weights: Sequence[Any], bias: Any, window: Window, options: Options, out: Any
) -> int:
    """As in torch, only convolutions and matrix products count."""
    return sum(_step_flops(weights, options, out if isinstance(out, torch.Size) else out[0]))


def _step_flops(weights: Sequence[Any], options: Options, out: Any) -> tuple[int, int, int]:
    """Of the composition, the depthwise step and the pointwise step, from the weights' shapes."""
    named = dict(zip(weight_names(len(weights), options), weights, strict=True))
    pixels, filters = out[0] * math.prod(out[2:]), weights[0]
    taps = named["D"][1] if "D" in named else math.prod(filters[2:])
    return (
        2 * taps * math.prod(filters) if "D" in named else 0,
        2 * pixels * filters[0] * taps,
        2 * pixels * math.prod(named.get("pointwise_weight", [0])),
    )


# The kernels of the operators that also return the final activation's input.


def _keeping(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> tuple[Tensor, Tensor]:
    call = dispatch.call(input, weights, bias, window, _must_keep(options))
    return call.forward_keeping(input, weights, bias)


def _keeping_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    _must_keep(arguments[-1])
    return _forward_fake(*arguments), _forward_fake(*arguments)


def _keeping_autograd(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> tuple[Tensor, Tensor]:
    if has_tangent(input, bias, *weights):
        return _keeping_through_torch(input, weights, bias, window, options)
    operators = Operators(window, _must_keep(options))
    if records(input, bias, *weights):
        return FastdwFusedConvolution.apply(operators, input, bias, *weights)
    with torch._C._AutoDispatchBelowAutograd():
        return operators.forward_keeping(input, weights, bias)


def _keeping_through_torch(
    input: Tensor, weights: Weights, bias: Tensor | None, window: Window, options: Options
) -> tuple[Tensor, Tensor]:
    problem = describe(input, weights, bias, window, _must_keep(options))
    return reference.plan(problem).forward_keeping(input, weights, bias)


def _must_keep(options: Options) -> Options:
    if not options.keeps_preactivation:
        raise ArgumentError(f"activation is {options.activation!r}, which needs no input kept")
    return options


# The backward operators' kernels.


class _Backward(NamedTuple):
    grad: Tensor
    kept: Tensor | None
    input: Tensor
    weights: Weights
    needs: Sequence[bool]
    window: Window
    options: Options

    def run(self) -> Gradients:
        self._check_options()
        call = dispatch.call(self.input, self.weights, None, self.window, self.options)
        grads = call.backward(self.grad, self.input, self.weights, self.needs, self.kept)
        return tuple(None if tensor is None else unaliased(tensor) for tensor in grads)

    def fake(self) -> Gradients:
        problem, input = self._problem(), self.input
        grads = (
            input.new_empty_strided(input.shape, problem.strides(input.shape)),
            *map(torch.empty_like, self.weights),
            input.new_empty(problem.out_channels),
        )
        return tuple(grad if need else None for grad, need in zip(grads, self.needs, strict=True))

    def autograd(self) -> Gradients:
        tensors = (self.grad, self.kept, self.input, *self.weights)
        if has_tangent(*tensors):
            return self.through_torch()
        if records(*tensors):
            return self._on(differentiable_plan(self._problem()))
        self._check_options()
        with torch._C._AutoDispatchBelowAutograd():
            operators = Operators(self.window, self.options)
            return operators.backward(self.grad, self.input, self.weights, self.needs, self.kept)

    def through_torch(self) -> Gradients:
        return self._on(reference.plan(self._problem()))

    def flops(self) -> int:
        """Counts what torch's convolutions would, so the recomputed intermediate is left out."""
        compose, first, second = _step_flops(self.weights, self.options, self.grad)
        needs_input, needs_W, *needs_others, _ = self.needs
        needs_D = bool(compose) and needs_others[-1]
        total = (needs_W + needs_D) * compose + (needs_input + (needs_W or needs_D)) * first
        if second:
            total += (any([needs_input, needs_W, *needs_others[1:]]) + needs_others[0]) * second
        return total

    def _on(self, plan: Plan) -> Gradients:
        if self.kept is None:
            return plan.backward(self.grad, self.input, self.weights, self.needs)
        return plan.backward_activated(self.grad, self.kept, self.input, self.weights, self.needs)

    def _problem(self) -> Problem:
        self._check_options()
        problem = describe(self.input, self.weights, None, self.window, self.options)
        check_tensor("grad_output", self.grad, problem.output_shape, problem)
        if self.kept is not None:
            check_tensor("kept", self.kept, problem.output_shape, problem)
        return problem

    def _check_options(self) -> None:
        if self.options.residual or (self.kept is None) != (self.options.activation is None):
            raise ArgumentError("a backward pass takes no residual, and `kept` with an activation")
        if len(self.needs) != len(self.weights) + 2:
            raise ArgumentError(
                f"output_mask has {len(self.needs)} entries, but needs {len(self.weights) + 2}: "
                "for the input, each weight and the bias"
            )


def _plain_backward(method: Callable[[_Backward], Any], grad: Tensor, *rest: Any) -> Any:
    return method(_Backward(grad, None, *rest[:5]))


def _fused_backward(method: Callable[[_Backward], Any], *arguments: Any) -> Any:
    """The operator returns only the gradients that are needed."""
    backward = _Backward(*arguments[:7])
    result = method(backward)
    return result if method is _Backward.flops else [*compress(result, backward.needs)]


_BACKWARD_KERNELS: dict[str, Callable[[_Backward], Any]] = {
    "CompositeExplicitAutograd": _Backward.run,
    "Autograd": _Backward.autograd,
    "FuncTorchDynamicLayerFrontMode": _Backward.through_torch,
    "Batched": _Backward.through_torch,
    "fake": _Backward.fake,
    "flops": _Backward.flops,
}

for _name, _weights in schema.WEIGHTS.items():
    schema.define_convolution(
        _name,
        "",
        ["Tensor input"],
        "Tensor? bias=None",
        "Tensor",
        {
            "CompositeExplicitAutograd": _forward,
            "Autograd": _forward_autograd,
            "AutocastCPU": _forward_autocast,
            "AutocastCUDA": _forward_autocast,
            "FuncTorchDynamicLayerFrontMode": _through_torch,
            "fake": _forward_fake,
            "flops": _forward_flops,
        },
    )
    schema.define_convolution(
        _name,
        "_keeping",
        ["Tensor input"],
        "Tensor? bias=None",
        "(Tensor, Tensor)",
        {
            "CompositeExplicitAutograd": _keeping,
            "Autograd": _keeping_autograd,
            "FuncTorchDynamicLayerFrontMode": _keeping_through_torch,
            "fake": _keeping_fake,
            "flops": _forward_flops,
        },
    )
    schema.define_convolution(
        _name,
        "_backward",
        ["Tensor grad_output", "Tensor input"],
        f"bool[{len(_weights) + 2}] output_mask",
        f"({', '.join(['Tensor'] * (len(_weights) + 2))})",
        {key: partial(_plain_backward, method) for key, method in _BACKWARD_KERNELS.items()},
        has_options=False,
    )
    schema.define_convolution(
        _name,
        "_fused_backward",
        ["Tensor grad_output", "Tensor? kept", "Tensor input"],
        "bool[] output_mask",
        "Tensor[]",
        {key: partial(_fused_backward, method) for key, method in _BACKWARD_KERNELS.items()},
    )
