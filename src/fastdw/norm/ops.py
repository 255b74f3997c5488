"""Registers `torch.ops.fastdw.batch_norm_act` for compilers, and routes eager calls past it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdw import dispatch
from fastdw.autograd import is_plain
from fastdw.backends.plan import Gradients
from fastdw.errors import ArgumentError
from fastdw.norm import reference
from fastdw.norm.call import (
    Call,
    FastdwBatchNorm,
    differentiable_gradients,
    lookup_key,
    with_residual,
)
from fastdw.norm.problem import (
    MEAN,
    TABLE_ROWS,
    VARIANCE,
    Operands,
    Settings,
    check,
    check_tensors,
    describe,
    layout_of,
)
from fastdw.ops import bare_apply
from fastdw.problem import KERNEL_DTYPES

_OPS: Any = torch.ops.fastdw
_apply = bare_apply(FastdwBatchNorm)
_under_dynamo = torch.compiler.is_dynamo_compiling
_calls: Any = dispatch.calls
_library = torch.library.Library("fastdw", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def normalize(operands: Operands, options: tuple[Any, ...]) -> Tensor:
    """`options` are the fields of `Settings`. A call like an earlier one is not checked again."""
    call = None
    if not _under_dynamo() and type(operands[0]) is Tensor and forward_ad._current_level < 0:
        try:
            call = _calls.get(*lookup_key(operands, options))
        except TypeError:  # Left for the checks to explain.
            call = None
    if call is None:
        settings = Settings(*options)
        if _is_boxed(settings.momentum) or _is_boxed(settings.eps):
            return normalize(operands, tuple(o.item() if _is_boxed(o) else o for o in options))
        check(operands, settings)
        input, residual = operands[:2]
        if residual is not None and residual.dtype != input.dtype:  # The sum is promoted.
            value = normalize(Operands(input, None, *operands[2:]), (*options[:3], None))
            return reference.finished(value, residual, settings.activation)
        if torch.compiler.is_compiling() and suits_operator(operands):
            return _through_operator(operands, settings)
        if not is_eager(operands):
            return reference.composed(operands, settings)
        call = _calls.put(*lookup_key(operands, options), Call(operands, settings))
    if not call.has_kernels:
        return reference.composed(operands, call.norm.settings)
    if call.requires_grad and torch.is_grad_enabled():
        return _apply(call, operands, *operands[:4])
    return call.forward(operands, False)[0]


def _is_boxed(option: Any) -> bool:
    """Torch takes a NumPy scalar, or a tensor with no axes, as a number."""
    return not isinstance(option, (float, int, str, type(None))) and getattr(option, "ndim", 1) == 0


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    return (
        not torch.compiler.is_compiling()
        and all(tensor is None or is_plain(tensor) for tensor in tensors)
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def suits_operator(tensors: Sequence[Any]) -> bool:
    """Exported graphs, `torch.func` and tensor subclasses get torch's own operators."""
    return (
        _under_dynamo()
        and tensors[0].dtype in KERNEL_DTYPES
        and tensors[0].numel() > 0
        and all(t is None or type(t) in (Tensor, torch.nn.Parameter) for t in tensors)
        and not torch.compiler._is_exporting_flag  # To torch 2.11's Dynamo, all is exporting.
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _through_operator(operands: Operands, settings: Settings) -> Tensor:
    """The operator changes none of its arguments, so the compiler updates the statistics."""
    input, residual, weight, bias, mean, variance, batches, moments = operands
    training, momentum, eps, activation = settings
    frozen = (None, None) if training else (mean, variance)
    output, table = _OPS.batch_norm_act.default(
        input, residual, weight, bias, *frozen, moments, eps, activation
    )
    if training:
        count = input.numel() // input.shape[1]
        reference.track((mean, variance, batches), table[MEAN], table[VARIANCE], count, momentum)
    return output


def _check_operator(operands: Operands, settings: Settings) -> None:
    check(operands, settings)
    input, residual = operands[:2]
    if residual is not None and residual.dtype != input.dtype:
        raise ArgumentError(f"residual has dtype {residual.dtype}, but input has {input.dtype}")


def _arguments(*arguments: Any) -> tuple[Operands, Settings]:
    """Without a mean and a variance, the operator takes the batch's."""
    input, residual, weight, bias, mean, variance, moments, eps, activation = arguments
    operands = Operands(input, residual, weight, bias, mean, variance, None, moments)
    return operands, Settings(mean is None, 0.0, eps, activation)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    operands, settings = _arguments(*arguments)
    key, given = lookup_key(operands, "forward", settings)
    if (call := _calls.get(key, given)) is None:
        _check_operator(operands, settings)
        call = _calls.put(key, given, Call(operands, settings))
    return call.forward(operands, True)


def like_input(input: Tensor) -> Tensor:
    return torch.empty_like(input.contiguous(memory_format=layout_of(input)))


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    _check_operator(*_arguments(*arguments))
    input = arguments[0]
    dtype = torch.promote_types(input.dtype, torch.float32)
    return like_input(input), input.new_empty(TABLE_ROWS, input.shape[1], dtype=dtype)


def _backward(
    grad_output: Tensor,
    table: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    activation: str | None,
    needs: Sequence[bool],
) -> Gradients:
    operands = Operands(input, residual, weight, bias)
    settings = Settings(training, 0.0, eps, activation)
    key, given = lookup_key(operands, "backward", settings)
    if (call := _calls.get(key, given)) is None:
        check_tensors(operands)
        call = _calls.put(key, given, Call(operands, settings))
    tensors = [table, grad_output, *given[: 1 + call.gates_residual]]
    grads = call.backward(tensors, needs, call.is_routine(*tensors))
    if call.has_kernels:
        return grads
    return (*[g if g is None else like_input(input).copy_(g) for g in grads[:2]], *grads[2:])


def _backward_fake(*arguments: Any) -> Gradients:
    _, _, input, residual, weight, bias, _, _, activation, needs = arguments
    return (
        like_input(input) if needs[0] else None,
        None if residual is None or activation is None else like_input(input),
        weight.new_empty(weight.shape) if needs[2] else None,
        bias.new_empty(bias.shape) if needs[3] else None,
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (input, residual, weight, bias, *_), ctx.settings = _arguments(*inputs)
    gated = None if ctx.settings.activation is None else residual
    ctx.save_for_backward(output[1], input, gated, weight, bias)
    ctx.mark_non_differentiable(output[1])


def _derivative(ctx: Any, grad_output: Tensor, _: Tensor) -> Gradients:
    saved, settings, needs = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[:4]
    if torch.is_grad_enabled():
        norm = describe(Operands(*saved[1:]), settings)
        grads = differentiable_gradients(norm, grad_output, saved, needs)
    else:
        grads = _OPS.batch_norm_act_backward.default(
            grad_output, *saved, settings.training, settings.eps, settings.activation, needs
        )
    return *with_residual(grads, grad_output, needs), *[None] * 5


def define(name: str, schema: str, kernel: Any, fake: Any) -> None:
    _library.define(name + schema, tags=_TAGS)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdw::{name}", fake, lib=_library)


_OPERANDS = "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias"
define(
    "batch_norm_act",
    f"({_OPERANDS}, Tensor? mean, Tensor? variance, Tensor? moments, float eps, str? activation)"
    " -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
)
define(
    "batch_norm_act_backward",
    f"(Tensor grad_output, Tensor table, {_OPERANDS}, bool training, float eps, str? activation,"
    " bool[4] output_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
)
torch.library.register_autograd(
    "fastdw::batch_norm_act", _derivative, setup_context=_save, lib=_library
)
