"""Dense convolutions: on the CPU kernels where those are faster, and otherwise torch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastdw import dispatch, ops
from fastdw.autograd import is_plain
from fastdw.backends import cpu, cpu_dense, reference
from fastdw.backends.cpu_dense import DenseKernels
from fastdw.backends.plan import Gradients, as_channels_last
from fastdw.errors import BackendMissingError
from fastdw.problem import Axis, Problem, suggests_channels_last

_torch_backward: Any = torch.ops.aten.convolution_backward.default


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *geometry: Any,
    otherwise: Callable[..., Tensor] = torch.conv2d,
) -> Tensor:
    """`torch.conv2d`, whose stride, padding, dilation and groups are the geometry."""
    if window := _window(input, weight, bias, *geometry):
        kernels = _kernels(input, weight, *window)
        if kernels and ops.records(input, weight, bias):
            return _apply(kernels, window, input, weight, bias)
        if kernels and kernels.is_winograd:
            return _forward(kernels, window, input, weight, bias)
    if _must_leave_channels_last(input, weight, *geometry[2:]):
        images = map(reference.plainly_contiguous, (input, weight))
        return as_channels_last(otherwise(*images, bias, *geometry))
    return otherwise(input, weight, bias, *geometry)


def _must_leave_channels_last(input: Any, weight: Any, dilation: Any, groups: Any) -> bool:
    are_tensors = isinstance(input, Tensor) and isinstance(weight, Tensor)  # And not FX's proxies.
    if groups == 1 or torch.compiler.is_compiling() or not are_tensors:
        return False
    if not (input.dim() == weight.dim() == 4 and weight.shape[1] > 1 and ops.records(weight)):
        return False
    down = dilation[0] if dilation and isinstance(dilation, (tuple, list)) else dilation
    dtype = ops.autocast_dtype(input) or input.dtype
    return (
        isinstance(down, int)
        and reference.needs_contiguous(input.device, dtype, groups, down)
        and (suggests_channels_last(input) or suggests_channels_last(weight))
    )


def _window(
    input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> list[tuple[int, ...]] | None:
    """The stride, padding and dilation as pairs, if the kernels can take these arguments."""
    if not (
        ops.may_repeat(input)
        and input.is_cpu
        and groups == 1
        and ops.is_eager(input, (weight,), bias)
        and _is_fp32(input, 4)
        and _is_fp32(weight, 4)
        and input.shape[1] == weight.shape[1] > 1
        and (bias is None or (_is_fp32(bias, 1) and len(bias) == len(weight)))
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._is_torch_function_mode_enabled()
    ):
        return None
    steps = [_pair(stride, 1), _pair(dilation, 1)]
    if padding == "same" and steps == [(1, 1)] * 2 and all(n % 2 for n in weight.shape[2:]):
        padding = [taps // 2 for taps in weight.shape[2:]]
    window = [steps[0], _pair(0 if padding == "valid" else padding, 0), steps[1]]
    return window if all(window) else None


def _kernels(
    input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any
) -> DenseKernels | None:
    """The `cpu` backend, if forced, takes any size."""
    forced = dispatch.forced_backend()
    if forced != "cpu" and (forced or torch.get_num_threads() > cpu_dense.MOST_THREADS):
        return None
    batch, channels, *size = input.shape
    axes: Any = [*map(Axis, size, weight.shape[2:], stride, dilation, padding, padding)]
    if min(axis.out for axis in axes) < 1:
        return None
    is_last = suggests_channels_last(weight)
    layout = is_last or suggests_channels_last(input)
    sizes: Any = batch, channels, 1, *axes, len(weight)
    problem = Problem(input.device, input.dtype, layout, 2, *sizes)
    try:
        return cpu_dense.kernels_for(problem, is_last, cpu.instruction_set(), bool(forced))
    except BackendMissingError:
        return None


def _forward(
    kernels: DenseKernels, window: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if kernels.is_winograd and _is_finite(output := kernels.forward(input, weight, bias)):
        return output
    return torch.conv2d(input, weight, bias, *window)


def _is_finite(result: Tensor) -> bool:
    """Winograd's differences turn Inf into NaN, and spread both to more of a filter's taps.

    So torch repeats any pass that meets one.
    """
    return math.isfinite(result.sum())


class FastdwDenseConvolution(Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: DenseKernels, window: Any, input: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.kernels, ctx.window = kernels, window
        ctx.save_for_backward(input, weight)
        return _forward(kernels, window, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (input, weight), needs = ctx.saved_tensors, [*ctx.needs_input_grad[2:]]
        for i, (node, _) in enumerate(ctx.next_functions):
            needs[i] = needs[i] and _is_awaited(node)
        kernels, grads = ctx.kernels, {}
        if _may_run(kernels, input, weight, grad):
            if needs[0] and kernels.is_winograd:
                grads[0] = kernels.input_gradient(grad, weight)
            if needs[1]:
                grads[1] = dispatch.like_parameter(kernels.weight_gradient(grad, input), weight)
            if kernels.is_winograd:
                grads = {i: result for i, result in grads.items() if _is_finite(result)}
            if needs[2]:  # Asked for this, oneDNN computes the weight's gradient too.
                grads[2] = grad.sum((0, 2, 3))
        asked = [needed and i not in grads for i, needed in enumerate(needs)]
        if any(asked):
            rest = weight.shape[:1], *ctx.window, False, (0, 0), 1, asked
            found = _torch_backward(grad, input, weight, *rest)
            grads |= {i: found[i] for i in range(3) if asked[i]}
        return None, None, *map(grads.get, range(3))


def _is_awaited(node: Any) -> bool:
    """False in a pass that wants other gradients only, such as `autograd.grad(loss, input)`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Its answer for a leaf that `autograd.grad` is to return.
        return True


def _may_run(kernels: DenseKernels, *tensors: Tensor) -> bool:
    """False where the pass is recorded or watched, or a hook has changed a saved tensor."""
    return (
        not torch.is_grad_enabled()
        and not ops.has_tangent(*tensors)
        and all(is_plain(tensor) and _is_fp32(tensor, 4) for tensor in tensors)
        and tuple(tensor.shape for tensor in tensors) == kernels.shapes
    )


def _pair(sizes: Any, least: int) -> tuple[int, ...]:
    """Empty for anything that torch should explain."""
    sizes = sizes if isinstance(sizes, (tuple, list)) else [sizes]
    is_valid = len(sizes) <= 2 and all(type(n) is int and least <= n < 2**31 for n in sizes)
    return (*sizes, *sizes)[:2] if is_valid else ()


def _is_fp32(t: Tensor, dims: int) -> bool:
    is_dense = t.is_cpu and t.layout == torch.strided and not t.is_nested
    return is_dense and t.dtype == torch.float32 and t.dim() == dims and t.numel() > 0


_apply = ops.bare_apply(FastdwDenseConvolution)
