"""The mlpconv layer of Network in Network."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from fastdw.arguments import Size
from fastdw.errors import ArgumentError
from fastdw.nn.separable import SeparableConv2d


class MLPConv2d(nn.Sequential):
    """A spatial convolution and then 1x1 convolutions, with a ReLU after each.

    `channels` holds the outputs of each convolution in turn; an int stands for three of that width,
    as in the paper. The geometry belongs to the first, which `separable` makes a `SeparableConv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int | Sequence[int],
        kernel_size: Size,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        *,
        separable: bool = False,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        widths = tuple(channels) if isinstance(channels, Sequence) else (channels,) * 3
        if not widths or not all(hasattr(w, "__index__") and w > 0 for w in (in_channels, *widths)):
            raise ArgumentError(
                f"in_channels is {in_channels!r} and channels {channels!r}, but each width must "
                "be a positive int, and channels must hold at least one"
            )
        spatial: Any = SeparableConv2d if separable else nn.Conv2d
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        geometry = kernel_size, stride, padding, dilation
        convolutions = [
            spatial(in_channels, widths[0], *geometry, padding_mode=padding_mode, **shared),
            *(nn.Conv2d(before, after, 1, **shared) for before, after in pairwise(widths)),
        ]
        super().__init__(*(layer for conv in convolutions for layer in (conv, nn.ReLU(True))))
        self.in_channels, self.out_channels = in_channels, widths[-1]

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):  # Torch would call this class with other arguments.
            return nn.Sequential(OrderedDict([*self._modules.items()][index]))
        return super().__getitem__(index)
