"""Xception (Chollet, 2017), with the keys of timm's `legacy_xception`."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastdw.convert import accelerate
from fastdw.errors import ArgumentError
from fastdw.models.checks import check_counts

_BETWEEN = {"relu": nn.ReLU, "elu": nn.ELU}
_WIDTHS = (32, 64, 128, 256, 728, 1024, 1536, 2048)


class Block(nn.Module):
    """ReLU, separable layer and BatchNorm for each step in `widths`, and a link around them."""

    def __init__(
        self,
        widths: Sequence[int],
        *,
        separable: Callable[[int, int], nn.Module],
        pools: bool,
        residual: bool,
        leading_relu: bool = True,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.residual = residual
        self.skip = None
        if residual and pools:
            self.skip = nn.Conv2d(widths[0], widths[-1], 1, stride=2, bias=False, **factory)
            self.skipbn = nn.BatchNorm2d(widths[-1], **factory)
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            if layers or leading_relu:
                layers.append(nn.ReLU(inplace=bool(layers)))  # The link needs the block's input.
            layers += [separable(before, after), nn.BatchNorm2d(after, **factory)]
        self.rep = nn.Sequential(*layers, *[nn.MaxPool2d(3, 2, 1)] * pools)

    def forward(self, input: Tensor) -> Tensor:
        if not self.residual:
            return self.rep(input)
        link = input if self.skip is None else self.skipbn(self.skip(input))
        return self.rep(input) + link


class Xception(nn.Module):
    """By default the paper's network, for 299x299 images with mean and deviation 0.5.

    Args:
        small: For images of about 32x32: a padded stem at stride 1, and other defaults below.
        width: Scales the channels, which stay a multiple of 8 and at least 16. 1, or 0.25 if small.
        middle_blocks: The blocks of the middle flow. 8, or 2 if small.
        residuals: Whether the blocks have links around them.
        intermediate_activation: None, "relu" or "elu", between the two steps of a separable layer.
        pointwise_first: The order of the paper's "extreme Inception" module.
        group_size: The channels that a spatial filter reads; 1 is depthwise.
        dropout: Before the classifier.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        *,
        in_channels: int = 3,
        small: bool = False,
        width: float | None = None,
        middle_blocks: int | None = None,
        residuals: bool = True,
        intermediate_activation: str | None = None,
        pointwise_first: bool = False,
        group_size: int = 1,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = (0.25 if small else 1.0) if width is None else width
        middle_blocks = (2 if small else 8) if middle_blocks is None else middle_blocks
        check_counts(1, in_channels=in_channels, group_size=group_size)
        check_counts(0, num_classes=num_classes, middle_blocks=middle_blocks)
        if not isinstance(width, (int, float)) or not 0 < width < float("inf"):
            raise ArgumentError(f"width is {width!r}, but must be a positive number")
        if intermediate_activation not in (None, *_BETWEEN):
            raise ArgumentError(
                f"intermediate_activation is {intermediate_activation!r}, "
                f"but must be None or one of {', '.join(_BETWEEN)}"
            )
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        separable = partial(
            _separable, intermediate_activation, pointwise_first, group_size, factory
        )
        block: Callable[..., Block] = partial(
            Block, separable=separable, residual=residuals, **factory
        )
        first, stem, narrow, wide, middle, exit, late, last = (
            max(16, 8 * round(channels * width / 8)) for channels in _WIDTHS
        )
        self.num_classes, self.num_features = num_classes, last

        stride, padding = (1, 1) if small else (2, 0)
        self.conv1 = nn.Conv2d(in_channels, first, 3, stride, padding, bias=False, **factory)
        self.bn1, self.act1 = nn.BatchNorm2d(first, **factory), nn.ReLU(True)
        self.conv2 = nn.Conv2d(first, stem, 3, 1, padding, bias=False, **factory)
        self.bn2, self.act2 = nn.BatchNorm2d(stem, **factory), nn.ReLU(True)
        blocks = [
            block((stem, narrow, narrow), pools=True, leading_relu=False),
            block((narrow, wide, wide), pools=True),
            block((wide, middle, middle), pools=True),
            *(block((middle,) * 4, pools=False) for _ in range(middle_blocks)),
            block((middle, middle, exit), pools=True),
        ]
        self.block_names = tuple(f"block{number}" for number in range(1, len(blocks) + 1))
        for name, each in zip(self.block_names, blocks, strict=True):
            self.add_module(name, each)
        self.conv3 = separable(exit, late)
        self.bn3, self.act3 = nn.BatchNorm2d(late, **factory), nn.ReLU(True)
        self.conv4 = separable(late, last)
        self.bn4, self.act4 = nn.BatchNorm2d(last, **factory), nn.ReLU(True)
        self.drop = nn.Dropout(dropout)
        self.fc = nn.Linear(last, num_classes, **factory) if num_classes else nn.Identity()
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward_features(self, input: Tensor) -> Tensor:
        x = self.act1(self.bn1(self.conv1(input)))
        x = self.act2(self.bn2(self.conv2(x)))
        for name in self.block_names:
            x = getattr(self, name)(x)
        x = self.act3(self.bn3(self.conv3(x)))
        return self.act4(self.bn4(self.conv4(x)))

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = self.drop(nn.functional.adaptive_avg_pool2d(features, 1).flatten(1))
        return pooled if pre_logits else self.fc(pooled)

    def forward(self, input: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(input))


def _separable(
    between: str | None,
    pointwise_first: bool,
    group_size: int,
    factory: dict[str, Any],
    in_channels: int,
    out_channels: int,
) -> nn.Module:
    channels = out_channels if pointwise_first else in_channels
    if channels % group_size:
        raise ArgumentError(
            f"group_size is {group_size}, but must divide a layer's {channels} channels"
        )
    groups = channels // group_size
    steps: list[tuple[str, nn.Module]] = [
        ("conv1", nn.Conv2d(channels, channels, 3, 1, 1, groups=groups, bias=False, **factory)),
        ("pointwise", nn.Conv2d(in_channels, out_channels, 1, bias=False, **factory)),
    ]
    if between is not None:
        steps.insert(1, ("act", _BETWEEN[between]()))
    return nn.Sequential(OrderedDict(steps[::-1] if pointwise_first else steps))


def xception(num_classes: int = 1000, **options: Any) -> Xception:
    """An accelerated `Xception`, which documents the options."""
    return accelerate(Xception(num_classes, **options))
