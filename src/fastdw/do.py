"""The over-parameterised convolution of DO-Conv."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from fastdw import arguments, do_ops, functional, ops
from fastdw.arguments import Padding, Size
from fastdw.composition import check_W
from fastdw.errors import ArgumentError
from fastdw.problem import Factors, Options, per_axis, suggests_channels_last

# Larger depthwise filters are composed once, and not again for the backward pass.
MOST_TAPS_ON_THE_FLY = 25
_ON_THE_FLY = Options(D=Factors())


def do_conv(
    input: Tensor,
    W: Tensor,
    D: Tensor | None,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """A dense, grouped or depthwise convolution whose weight is composed from W and D.

    Args:
        input: (N, I, L) or (N, I, H, W); the batch axis may be left out.
        W: (O, I / groups, D_mul), where D_mul is at least the number of taps.
        D: (I, taps, D_mul), the residual on an identity. With None, W is the weight itself.
        kernel_size: An int, or one for each axis.

    The other arguments are those of `depthwise_conv`, and `groups`.
    """
    rest = (kernel_size, stride, padding, dilation, groups)
    key = (do_conv, rest, *map(type, rest))
    if D is not None and (output := ops.repeat(input, (W, D), bias, key, _ON_THE_FLY)) is not None:
        return output
    tensors = {"input": input, "W": W, "D": D, "bias": bias}
    for name, value in tensors.items():
        if isinstance(value, Proxy):  # FX is tracing.
            given = (input, W, D, kernel_size, bias, *rest[1:])
            return handle_torch_function(do_conv, given, *given)
        if not (isinstance(value, Tensor) or (value is None and name in ("D", "bias"))):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a Tensor")
    groups = arguments.integer("groups", groups)
    check_W(W, groups)
    kernel = arguments.kernel(input, W, D, kernel_size, groups * W.shape[1])
    dims = len(kernel)
    if input.dim() - dims not in (1, 2) or input.shape[-dims - 1] != groups * W.shape[1]:
        raise ArgumentError(
            f"input has shape {tuple(input.shape)}, but must have {groups * W.shape[1]} channels "
            f"({groups} groups x the {W.shape[1]} of W) and then {dims} spatial axes"
        )
    if D is None:
        if W.shape[2] != math.prod(kernel):
            raise ArgumentError(f"W has {W.shape[2]} taps and no D, but kernel_size is {kernel}")
        weight = W.unflatten(2, kernel)
    elif W.shape[1] == 1 and math.prod(kernel) <= MOST_TAPS_ON_THE_FLY:
        options = Options(D=Factors(kernel))
        return functional.as_torch(
            key, dims, input, (W, D), bias, stride, padding, dilation, options
        )
    else:
        channels_last = input.dim() == 4 and suggests_channels_last(input)
        form = do_ops.Form(groups, kernel, ops.autocast_dtype(W), channels_last)
        weight = do_ops.compose(W, D, form)
    flat: Any = padding
    if not arguments.torch_takes(padding):
        window = arguments.window(weight, stride, padding, dilation)
        before = per_axis("padding", window.padding, dims, 0)
        after = per_axis("padding", window.padding_end, dims, 0)
        sides = [side for axis in range(dims)[::-1] for side in (before[axis], after[axis])]
        input, flat = torch.constant_pad_nd(input, sides), 0
    source: Any = functional if W.shape[1] == 1 else torch
    convolve = source.conv1d if dims == 1 else source.conv2d
    return convolve(input, weight, bias, stride, flat, dilation, groups)
