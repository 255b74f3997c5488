"""The functions that users call."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from fastdw import arguments, ops, schema
from fastdw.arguments import Padding, Size
from fastdw.errors import ArgumentError
from fastdw.problem import PLAIN, Options, check_activations, named_tensors, spatial_dims


def depthwise_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    *,
    input_activation: str | None = None,
    activation: str | None = None,
    D: Tensor | None = None,
    kernel_size: Size | None = None,
) -> Tensor:
    """Convolves each channel with its own filters, in 1-D or 2-D.

    Args:
        input: (N, C, L) or (N, C, H, W); the batch axis may be left out.
        weight: (C x multiplier, 1, k) or (C x multiplier, 1, kh, kw), as in `nn.Conv2d`.
        bias: (C x multiplier,).
        stride: An int, or one for each axis.
        padding: An int, one int or one (before, after) pair for each axis, "same", "valid"
            or, in 1-D, "causal".
        dilation: An int, or one for each axis.
        input_activation: "relu", "relu6", "silu", "hardswish" or "gelu", applied to the input.
        activation: One of the same, applied to the output.
        D: (C, taps, D_mul). The weight is then DO-Conv's W: shaped as above where D_mul is the
            number of taps, or (C x multiplier, 1, D_mul).
        kernel_size: What that second shape stands for, unless it is 1-D or square.
    """
    if input_activation is activation is D is kernel_size is None:
        return _call(depthwise_conv, _ours, input, (weight,), bias, stride, padding, dilation)
    given = {"input_activation": input_activation, "activation": activation, "D": D}
    geometry = stride, padding, dilation, kernel_size
    return _call_fused(depthwise_conv, input, (weight,), bias, geometry, given)


def separable_conv(
    input: Tensor,
    depthwise_weight: Tensor,
    pointwise_weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    *,
    input_activation: str | None = None,
    depthwise_bias: Tensor | None = None,
    depthwise_activation: str | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    D: Tensor | None = None,
    kernel_size: Size | None = None,
) -> Tensor:
    """`depthwise_conv` and then a 1x1 convolution, without keeping what lies between them.

    `pointwise_weight` is (O, C x multiplier, 1) or (O, C x multiplier, 1, 1), and `bias` is (O,).
    The stride, padding, dilation, D and kernel size belong to the depthwise step. It gives

        middle = depthwise_activation(depthwise(input_activation(input)) + depthwise_bias)
        activation(pointwise(middle) + bias + residual)
    """
    weights = depthwise_weight, pointwise_weight
    if (
        input_activation is depthwise_bias is depthwise_activation is None
        and residual is activation is D is kernel_size is None
    ):
        return _call(separable_conv, _ours, input, weights, bias, stride, padding, dilation)
    given = {
        "input_activation": input_activation,
        "depthwise_bias": depthwise_bias,
        "depthwise_activation": depthwise_activation,
        "residual": residual,
        "activation": activation,
        "D": D,
    }
    geometry = stride, padding, dilation, kernel_size
    return _call_fused(separable_conv, input, weights, bias, geometry, given)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, with depthwise layers on fastdw's kernels."""
    return _call(conv1d, _drop_in, input, (weight,), bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with depthwise layers on fastdw's kernels."""
    return _call(conv2d, _drop_in, input, (weight,), bias, stride, padding, dilation, groups)


def _call(
    function: Callable[..., Tensor],
    first_time: Callable[..., Tensor],
    input: Tensor,
    weights: tuple[Tensor, ...],
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    # The types keep 1.0 and True from passing for 1.
    key = (function, options, *map(type, options))
    output = ops.repeat(input, weights, bias, key)
    if output is not None:
        return output
    if any(isinstance(value, Proxy) for value in (input, *weights, bias)):  # FX is tracing.
        everything = (input, *weights, bias, *options)
        return handle_torch_function(function, everything, *everything)
    return first_time(key, input, weights, bias, *options)


def _call_fused(
    function: Callable[..., Tensor],
    input: Tensor,
    weights: tuple[Tensor, ...],
    bias: Tensor | None,
    geometry: tuple[Size, Padding, Size, Size | None],
    given: dict[str, Any],
) -> Tensor:
    tensors, options = schema.gather(weights, given)
    key = (function, geometry, *map(type, geometry), options)
    output = ops.repeat(input, tensors, bias, key, options)
    if output is not None:
        return output
    stride, padding, dilation, kernel_size = geometry
    if any(isinstance(value, Proxy) for value in (input, *tensors, bias)):
        positional = (input, *weights, bias, stride, padding, dilation)
        named = given | {"kernel_size": kernel_size}
        return handle_torch_function(function, (input, *tensors, bias), *positional, **named)
    check_activations(options)
    _check_types(input, tensors, bias, options)
    if options.D is None and kernel_size is not None:
        raise ArgumentError("kernel_size is only for a weight that comes with a D")
    if options.D is not None and (weights[0].dim() == 3 or kernel_size is not None):
        kernel = arguments.kernel(input, weights[0], given["D"], kernel_size, weights[0].shape[0])
        options = schema.gather(weights, given | {"kernel_size": kernel})[1]
    return _ours(key, input, tensors, bias, stride, padding, dilation, options)


def _check_types(
    input: Tensor, weights: tuple[Tensor, ...], bias: Tensor | None, options: Options
) -> None:
    for name, value in named_tensors(input, weights, bias, options):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a Tensor")


def _ours(
    key: Hashable,
    input: Tensor,
    weights: tuple[Tensor, ...],
    bias: Tensor | None,
    stride: Size,
    padding: Padding,
    dilation: Size,
    options: Options = PLAIN,
) -> Tensor:
    _check_types(input, weights, bias, options)
    dims = spatial_dims(weights, options)
    window = arguments.window(weights[0], stride, padding, dilation, options.kernel_size)
    if input.dim() == dims + 1:
        if options.residual:
            weights = (*weights[:-1], weights[-1].unsqueeze(0))
        return ops.convolve(input.unsqueeze(0), weights, bias, window, None, options).squeeze(0)
    return ops.convolve(input, weights, bias, window, key, options)


def as_torch(
    key: Hashable, dims: int, input: Tensor, weights: tuple[Tensor, ...], *rest: Any
) -> Tensor:
    """A depthwise convolution in torch's layout, which in 1-D follows the weight alone."""
    image = input.contiguous() if dims == 1 else input
    return _ours(key if image is input else None, image, weights, *rest)


def _drop_in(
    key: tuple[Any, ...],
    input: Tensor,
    weights: tuple[Tensor],
    bias: Tensor | None,
    stride: Size,
    padding: str | Size,
    dilation: Size,
    groups: int,
) -> Tensor:
    dims = 1 if key[0] is conv1d else 2
    if _is_ours(dims, input, weights[0], padding, groups):
        try:
            return as_torch(key, dims, input, weights, bias, stride, padding, dilation)
        except (ArgumentError, TypeError):
            pass  # Torch raises its own error, or knows what to do.
    convolution: Any = torch.conv1d if dims == 1 else torch.conv2d
    return convolution(input, weights[0], bias, stride, padding, dilation, groups)


def _is_ours(dims: int, input: Any, weight: Any, padding: Any, groups: Any) -> bool:
    """Whether this is a depthwise layer, written as torch takes it, on tensors that we know."""
    return (
        _is_known(input)
        and _is_known(weight)
        and type(groups) is not bool
        and isinstance(groups, (int, torch.SymInt))
        and weight.dim() == dims + 2
        and input.dim() > dims
        and input.shape[-dims - 1] == groups
        and weight.shape[1] == 1
        and input.is_floating_point()
        and arguments.torch_takes(padding)
    )


def _is_known(tensor: Any) -> bool:
    """Subclasses such as DTensor have rules for torch's convolution, but none for ours."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or (
        torch.compiler.is_compiling() and isinstance(tensor, torch._subclasses.FakeTensor)
    )
