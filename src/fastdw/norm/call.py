"""A validated BatchNorm call, and its derivative."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastdw import dispatch
from fastdw.autograd import is_plain
from fastdw.backends.plan import Gradients
from fastdw.errors import ArgumentError
from fastdw.memo import guard
from fastdw.norm import reference
from fastdw.norm.cpu import CpuNorm
from fastdw.norm.cuda import CudaNorm
from fastdw.norm.plan import NormPlan, choose
from fastdw.norm.problem import MEAN, TABLE_ROWS, VARIANCE, Norm, Operands, Settings, describe

_PLANS: dict[str, Callable[[Norm], NormPlan]] = {"cuda": CudaNorm, "cpu": CpuNorm}


class Call:
    """Puts tensors into the form that plans expect."""

    def __init__(self, operands: Operands, settings: Settings) -> None:
        self.norm = norm = describe(operands, settings)
        self.requires_grad = any(t is not None and t.requires_grad for t in operands[:4])
        self.gates_residual = norm.gates_residual
        self.is_dense = all(map(operator.is_, self._dense(operands), operands))
        # Whether a backward pass's tensors are like those of one that needed no copies.
        self.is_routine: Callable[..., bool] = lambda *_: False
        planners = {name: partial(plan, norm) for name, plan in _PLANS.items()}
        chosen = choose(norm.device, planners) if norm.population * norm.channels else None
        self.has_kernels = chosen is not None
        self.plan = chosen or reference.Reference(norm)

    def forward(self, operands: Operands, keeps: bool) -> tuple[Tensor, Tensor | None]:
        """Takes tensors like those that this call was made for."""
        if self.is_dense:
            return self.plan.forward(operands, keeps)
        dense = self._dense(operands)
        results = self.plan.forward(dense, keeps)
        for buffer, updated in zip(operands[4:6], dense[4:6], strict=True):
            if buffer is not updated and self.norm.settings.training:
                assert buffer is not None and updated is not None
                buffer.copy_(updated)
        return results

    def backward(
        self, tensors: Sequence[Tensor], needs: Sequence[bool], routine: bool
    ) -> Gradients:
        """Takes the table, the output's gradient, the input and any residual that is gated."""
        table, grad_output, input, *rest = tensors if routine else self.for_backward(tensors)
        return self.plan.backward(grad_output, input, rest[0] if rest else None, table, needs)

    def _dense(self, operands: Operands) -> Operands:
        layouts = [self.norm.layout] * 2 + [torch.contiguous_format] * 6
        dense: list[Any] = [
            None if tensor is None else tensor.contiguous(memory_format=layout)
            for tensor, layout in zip(operands, layouts, strict=True)
        ]
        return Operands(*dense)

    def for_backward(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # Saved tensors can change under autograd's feet, through hooks or `tensor.data = ...`.
        norm = self.norm
        for name, tensor in zip(("table", "grad_output", "input", "residual"), tensors):  # noqa: B905
            found = tuple(tensor.shape), tensor.dtype, tensor.device
            wanted = norm.shape, norm.dtype, norm.device
            if name == "table":
                wanted = (TABLE_ROWS, norm.channels), torch.float32, norm.device
            if found != wanted:
                raise ArgumentError(f"{name} has shape, dtype and device {found}, not {wanted}")
        dense = [tensors[0].contiguous()]
        dense += [tensor.contiguous(memory_format=norm.layout) for tensor in tensors[1:]]
        if all(map(operator.is_, dense, tensors)):
            self.is_routine = guard(tensors)
        return dense


def lookup_key(operands: Sequence[Tensor | None], *options: Any) -> tuple[Any, list[Tensor]]:
    """Where `dispatch.calls` keeps what was worked out for these arguments."""
    key = (*options, dispatch.forced_backend(), *map(type, operands))
    given = [tensor for tensor in operands if tensor is not None]
    if operands[1] is operands[0] and operands[0] is not None:
        given[1] = given[0].detach()  # Guards refuse to see one object twice.
    return key, given


class FastdwBatchNorm(Function):
    """Saves the input, and the residual if an activation follows it. The output is not kept."""

    @staticmethod
    def forward(ctx: Any, call: Call, operands: Operands, *leading: Tensor | None) -> Tensor:
        output, table = call.forward(operands, True)
        input, residual, weight, bias = leading
        ctx.call = call
        ctx.save_for_backward(table, input, residual if call.gates_residual else None, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        call, needs = ctx.call, ctx.needs_input_grad[2:]
        table, input, residual, _, _ = saved = ctx.saved_tensors
        tensors = [table, grad_output, input]
        if residual is not None:
            tensors.append(residual)
        routine = call.is_routine(*tensors)
        if torch.is_grad_enabled() or not (routine or all(map(is_plain, tensors))):
            grads = differentiable_gradients(call.norm, grad_output, saved, needs)
        else:
            grads = call.backward(tensors, needs, routine)
        return None, None, *with_residual(grads, grad_output, needs)


def with_residual(grads: Gradients, grad_output: Tensor, needs: Sequence[bool]) -> Gradients:
    """A residual that no activation follows has the output's gradient."""
    to_residual = (grad_output if grads[1] is None else grads[1]) if needs[1] else None
    return grads[0], to_residual, grads[2], grads[3]


def differentiable_gradients(
    norm: Norm, grad_output: Tensor, saved: Sequence[Any], needs: Sequence[bool]
) -> Gradients:
    """The backward pass in torch's operators, from what `FastdwBatchNorm` saves."""
    table, input, residual, weight, bias = saved
    if norm.settings.training:
        table = reference.batch_table(input, weight, bias, norm.settings.eps)
    else:
        table = reference.make_table(table[MEAN], table[VARIANCE], weight, bias, norm.settings.eps)
    return reference.Reference(norm).backward(grad_output, input, residual, table, needs)
