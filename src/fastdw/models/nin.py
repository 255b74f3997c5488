"""Network in Network (Lin, Chen and Yan, 2014)."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdw.convert import accelerate
from fastdw.models.checks import check_counts
from fastdw.nn.mlpconv import MLPConv2d


class NetworkInNetwork(nn.Module):
    """The paper's CIFAR-10 network: three mlpconv layers, the last with one map for each class.

    With `separable`, the second and third begin with a depthwise separable convolution. The first
    stays dense, because an image has too few channels to filter one by one.
    """

    def __init__(
        self,
        num_classes: int = 10,
        *,
        in_channels: int = 3,
        separable: bool = False,
        dropout: float = 0.5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(1, num_classes=num_classes, in_channels=in_channels)
        self.num_classes = num_classes
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.features = nn.Sequential(
            MLPConv2d(in_channels, (192, 160, 96), 5, padding=2, **factory),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Dropout(dropout),
            MLPConv2d(96, 192, 5, padding=2, separable=separable, **factory),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Dropout(dropout),
            MLPConv2d(192, (192, 192, num_classes), 3, padding=1, separable=separable, **factory),
        )
        self._initialise()

    def class_maps(self, input: Tensor) -> Tensor:
        """The confidence of each class at each place: (N, classes, about H / 4, about W / 4)."""
        return self.features(input)

    def forward(self, input: Tensor) -> Tensor:
        return self.class_maps(input).mean((-2, -1))

    def _initialise(self) -> None:
        """With no normalisation, only a variance-preserving start lets nine layers train."""
        convolutions = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]
        for conv in convolutions:
            nn.init.kaiming_normal_(
                conv.weight, nonlinearity="linear" if conv.groups > 1 else "relu"
            )
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)
        # A class whose map starts below zero everywhere would never get a gradient.
        last: Any = convolutions[-1]
        nn.init.normal_(last.weight, std=0.01)
        nn.init.ones_(last.bias)


def nin(num_classes: int = 10, **options: Any) -> NetworkInNetwork:
    """An accelerated `NetworkInNetwork`, which documents the options."""
    return accelerate(NetworkInNetwork(num_classes, **options))
