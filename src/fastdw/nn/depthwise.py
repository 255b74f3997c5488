"""Depthwise layers that are `nn.Conv1d` and `nn.Conv2d` in everything but speed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastdw.arguments import Size
from fastdw.errors import ArgumentError
from fastdw.functional import conv1d, conv2d


def padded(layer: Any, input: Tensor) -> tuple[Tensor, str | Size]:
    """The input after any padding of a layer's that is not zeros, and the padding left to apply."""
    if layer.padding_mode == "zeros":
        return input, layer.padding
    return nn.functional.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode), 0


class _Depthwise(nn.modules.conv._ConvNd):
    _function: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if groups is not None and groups != in_channels:
            raise ArgumentError(
                f"groups is {groups}, but a depthwise layer has one for each of its "
                f"{in_channels} input channels"
            )
        if in_channels < 1 or out_channels < 1 or out_channels % in_channels:
            raise ArgumentError(
                f"out_channels is {out_channels} and in_channels {in_channels}, but both must "
                "be positive and out_channels a multiple of in_channels"
            )
        parent: Any = super()  # nn.Conv1d or nn.Conv2d
        parent.__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            in_channels,
            bias,
            padding_mode,
            device,
            dtype,
        )

    padded = padded

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, padding = self.padded(input)
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class DepthwiseConv1d(_Depthwise, nn.Conv1d):
    """An `nn.Conv1d` with the same arguments, keys and attributes; `groups` is `in_channels`."""

    _function = staticmethod(conv1d)


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """An `nn.Conv2d` with the same arguments, keys and attributes; `groups` is `in_channels`."""

    _function = staticmethod(conv2d)
