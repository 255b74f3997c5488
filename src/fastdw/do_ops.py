"""Registers `torch.ops.fastdw.do_compose`, and routes eager calls past torch's dispatcher."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from fastdw import dispatch, ops, schema
from fastdw.autograd import is_plain
from fastdw.backends.composer import TorchComposer
from fastdw.backends.plan import Gradients, laid_out, unaliased
from fastdw.composition import Composition, describe_composition
from fastdw.errors import ArgumentError
from fastdw.memo import guard

_OPS: Any = torch.ops.fastdw
_calls: Any = dispatch.calls


class Form(NamedTuple):
    """The operator's arguments after W and D."""

    groups: int = 1
    kernel_size: Sequence[int] = ()
    dtype: torch.dtype | None = None
    channels_last: bool = False


def compose(W: Tensor, D: Tensor, form: Form) -> Tensor:
    """The operator's forward. `form` holds no list."""
    if call := eager_call(W, D, form):
        return call(W, D)
    if torch.onnx.is_in_onnx_export():
        return _through_torch(W, D, form)
    return _OPS.do_compose.default(W, D, *form)


def eager_call(W: Tensor, D: Tensor, form: Form) -> "Call | None":
    """None where a compiler, a tracer or a mode must see the operator."""
    if torch.compiler.is_compiling() or not ops.is_eager(W, (D,), None):
        return None
    return _call(W, D, form)


class Call:
    """A validated composition, for tensors like these and on the backend that is in force."""

    def __init__(self, W: Tensor, D: Tensor, form: Form) -> None:
        composition = describe_composition(W, D, *form)
        self.form, self.backend = form, dispatch.forced_backend()
        self.composer, self._strides = dispatch.composer(composition), composition.strides
        self._records = (W.requires_grad or D.requires_grad) and not self.composer.differentiable
        self._is_direct = (
            W.is_contiguous() and D.is_contiguous() and not self.composer.differentiable
        )
        # Whether a backward pass's tensors are like those of one that needed no copies.
        self.is_routine: Callable[..., bool] = lambda *_: False

    def __call__(self, W: Tensor, D: Tensor) -> Tensor:
        if self._records and torch.is_grad_enabled():
            return _apply(self, self.form, W, D)
        return self.forward(W, D)

    def forward(self, W: Tensor, D: Tensor) -> Tensor:
        if self._is_direct:
            return self.composer.forward(W, D)
        return laid_out(self.composer.forward(W.contiguous(), D.contiguous()), self._strides)

    def backward(self, grad: Tensor, W: Tensor, D: Tensor, needs: Sequence[bool]) -> Gradients:
        _check_gradient(grad, self.composer.composition)
        dense = laid_out(grad, self._strides)
        if self._is_direct and dense is grad and not self.is_routine(grad, W, D):
            self.is_routine = guard((grad, W, D))
        grads = self.composer.backward(dense, W.contiguous(), D.contiguous(), needs)
        return tuple(map(dispatch.like_parameter, grads, (W, D)))


def _call(W: Tensor, D: Tensor, form: Form) -> Call:
    key, tensors = (form, dispatch.forced_backend()), dispatch.signature(W, (D,), None)
    return _calls.get(key, tensors) or _calls.put(key, tensors, Call(W, D, form))


class FastdwCompose(Function):
    @staticmethod
    def forward(ctx: Any, call: Call | None, form: Form, W: Tensor, D: Tensor) -> Tensor:
        ctx.call, ctx.form = call, form
        ctx.save_for_backward(W, D)
        if call is not None:
            return call.forward(W, D)
        with torch._C._AutoDispatchBelowAutograd():
            return _OPS.do_compose.default(W, D, *form)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (W, D), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        call, records = ctx.call, torch.is_grad_enabled()
        if (
            call
            and not records
            and call.backend == dispatch.forced_backend()
            and call.is_routine(grad, W, D)
        ):
            return None, None, *call.composer.backward(grad, W, D, needs)
        if records or not all(map(is_plain, (grad, W, D))):
            return None, None, *_OPS.do_compose_backward.default(grad, needs, W, D, *ctx.form)
        # Looked up again, because saved tensors can change under autograd's feet.
        return None, None, *_call(W, D, ctx.form).backward(grad, W, D, needs)


_apply = ops.bare_apply(FastdwCompose)


def _check_gradient(grad: Tensor, c: Composition) -> None:
    if (tuple(grad.shape), grad.dtype, grad.device) != (c.shape, c.dtype, c.device):
        raise ArgumentError(
            f"grad_weight is {tuple(grad.shape)} of {grad.dtype} on {grad.device}, "
            f"but the weight is {c.shape} of {c.dtype} on {c.device}"
        )


def _forward(W: Tensor, D: Tensor, form: Form) -> Tensor:
    return unaliased(_call(W, D, form).forward(W, D))


def _forward_fake(W: Tensor, D: Tensor, form: Form) -> Tensor:
    c = describe_composition(W, D, *form)
    return W.new_empty_strided(c.shape, c.strides, dtype=c.dtype)


def _forward_autograd(W: Tensor, D: Tensor, form: Form) -> Tensor:
    if call := eager_call(W, D, form):
        return call(W, D)
    if torch.onnx.is_in_onnx_export() or ops.has_tangent(W, D):
        return _through_torch(W, D, form)
    if ops.records(W, D):
        return FastdwCompose.apply(None, form, W, D)
    with torch._C._AutoDispatchBelowAutograd():
        return _OPS.do_compose.default(W, D, *form)


def _forward_autocast(W: Tensor, D: Tensor, form: Form) -> Tensor:
    form = form._replace(dtype=form.dtype or ops.autocast_dtype(W))
    with torch._C._DisableAutocast():
        return _OPS.do_compose.default(W, D, *form)


def _through_torch(W: Tensor, D: Tensor, form: Form) -> Tensor:
    form = form._replace(dtype=form.dtype or ops.autocast_dtype(W))
    return TorchComposer(describe_composition(W, D, *form)).forward(W, D)


def _forward_flops(W: Any, D: Any, form: Form) -> int:
    return 2 * math.prod(W) * D[1]


def _backward(grad: Tensor, needs: Sequence[bool], W: Tensor, D: Tensor, form: Form) -> Gradients:
    grads = _call(W, D, form).backward(grad, W, D, needs)
    return tuple(None if each is None else unaliased(each) for each in grads)


def _backward_fake(
    grad: Tensor, needs: Sequence[bool], W: Tensor, D: Tensor, form: Form
) -> Gradients:
    _check_gradient(grad, describe_composition(W, D, *form))
    return torch.empty_like(W) if needs[0] else None, torch.empty_like(D) if needs[1] else None


def _backward_autograd(
    grad: Tensor, needs: Sequence[bool], W: Tensor, D: Tensor, form: Form
) -> Gradients:
    if ops.has_tangent(grad, W, D) or ops.records(grad, W, D):
        return _backward_through_torch(grad, needs, W, D, form)
    with torch._C._AutoDispatchBelowAutograd():
        return _OPS.do_compose_backward.default(grad, needs, W, D, *form)


def _backward_through_torch(
    grad: Tensor, needs: Sequence[bool], W: Tensor, D: Tensor, form: Form
) -> Gradients:
    composition = describe_composition(W, D, *form)
    _check_gradient(grad, composition)
    return TorchComposer(composition).backward(grad, W, D, needs)


def _backward_flops(grad: Any, needs: Sequence[bool], W: Any, D: Any, form: Form) -> int:
    return sum(needs) * _forward_flops(W, D, form)


def _define(name: str, leading: Sequence[str], returns: str, kernels: dict[str, Any]) -> None:
    count = len(leading) + 2

    def adapt(kernel: Callable[..., Any], *args: Any, **_: Any) -> Any:
        rest: Any = (tuple(each) if isinstance(each, list) else each for each in args[count:])
        return kernel(*args[:count], Form(*rest))

    form = "int groups=1, int[] kernel_size=[], ScalarType? dtype=None, bool channels_last=False"
    signature = f"({', '.join([*leading, 'Tensor W', 'Tensor D', form])}) -> {returns}"
    schema.define(name, signature, {key: partial(adapt, each) for key, each in kernels.items()})


_define(
    "do_compose",
    [],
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
_define(
    "do_compose_backward",
    ["Tensor grad_weight", "bool[2] output_mask"],
    "(Tensor, Tensor)",
    {
        "CompositeExplicitAutograd": _backward,
        "Autograd": _backward_autograd,
        "FuncTorchDynamicLayerFrontMode": _backward_through_torch,
        "Batched": _backward_through_torch,
        "fake": _backward_fake,
        "flops": _backward_flops,
    },
)
