"""The over-parameterised layers of DO-Conv."""

import math
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastdw import arguments, do_ops
from fastdw.arguments import Size
from fastdw.backends.composer import TorchComposer
from fastdw.composition import check_depth, describe_composition, identity
from fastdw.do import do_conv
from fastdw.nn.checks import check_plain
from fastdw.nn.depthwise import padded
from fastdw.norm.functional import parameters

Layer = TypeVar("Layer", bound="_DOConv")
_GEOMETRY = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
)
_AUTHORS_KEYS = ("d_diag", "D_diag")


class _DOConv(nn.Module):
    _plain: Any
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    D: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        D_mul: int | None = None,
    ) -> None:
        super().__init__()
        geometry = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        conv = self._plain(*geometry, bias, padding_mode, device, dtype)
        for name in (*_GEOMETRY, "padding_mode", "_reversed_padding_repeated_twice"):
            setattr(self, name, getattr(conv, name))
        taps = math.prod(self.kernel_size)
        self.D_mul = taps if D_mul is None or taps == 1 else arguments.integer("D_mul", D_mul)
        check_depth(self.D_mul, taps)
        self._adopt(conv.weight, conv.bias)

    @classmethod
    def from_conv(cls: type[Layer], conv: Any, *, D_mul: int | None = None) -> Layer:
        """A layer that computes what `conv` does, with parameters of its own."""
        check_plain("conv", conv, cls._plain)
        layer = cls(**_arguments(conv), device="meta", D_mul=D_mul)
        layer._adopt(conv.weight, conv.bias)
        return layer.train(conv.training)

    @property
    def weight(self) -> Tensor:
        """The composed weight, as of now. It has gradients, and writing to it changes nothing."""
        if self.D is None:
            return self.W.unflatten(2, self.kernel_size).clone()
        form = do_ops.Form(self.groups, self.kernel_size, self.W.dtype)
        return do_ops.compose(self.W, self.D, form)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = padded(self, input)
        W, D, bias = parameters(self, "W", "D", "bias")
        geometry = self.stride, padding, self.dilation, self.groups
        return do_conv(input, W, D, self.kernel_size, bias, *geometry)

    def fuse(self) -> nn.Module:
        """A plain torch layer that computes the same, with parameters of its own."""
        conv = self._plain(**_arguments(self), device="meta")
        with torch.no_grad():
            conv.weight = nn.Parameter(self.weight, self.W.requires_grad)
        conv.bias = _copy(self.bias)
        return conv.train(self.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        conv = self._plain(**_arguments(self), device=self.W.device, dtype=self.W.dtype)
        self.W.copy_(_spread(conv.weight, self.D_mul))
        if self.D is not None:
            self.D.zero_()
        if self.bias is not None:
            self.bias.copy_(conv.bias)

    def extra_repr(self) -> str:
        plain = SimpleNamespace(**_arguments(self) | {"bias": self.bias, "output_padding": ()})
        return f"{self._plain.extra_repr(plain)}, D_mul={self.D_mul}"

    def _adopt(self, weight: Tensor, bias: Tensor | None) -> None:
        taps, trained = math.prod(self.kernel_size), weight.requires_grad
        self.W = nn.Parameter(_spread(weight.detach(), self.D_mul), trained)
        D = nn.Parameter(weight.new_zeros(self.in_channels, taps, self.D_mul), trained)
        self.register_parameter("D", D if taps > 1 else None)
        self.register_parameter("bias", _copy(bias))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        for key in _AUTHORS_KEYS:
            if prefix + key in state_dict and self.D is not None:
                self._translate(state_dict, prefix, state_dict.pop(prefix + key))
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)

    @torch.no_grad()
    def _translate(self, state: dict[str, Any], prefix: str, diagonal: Tensor) -> None:
        """The authors' layers pair output o with the D of group o % groups, and not its own."""
        W, D = state.get(prefix + "W"), state.get(prefix + "D")
        if W is None or D is None or self.D is None:
            return
        if W.shape != self.W.shape or not D.shape == diagonal.shape == self.D.shape:
            return  # Torch reports it.
        D = D + (diagonal - identity(D.shape[1], self.D_mul, diagonal))
        if self.groups not in (1, self.out_channels):
            rows = W.reshape(-1, self.in_channels, self.D_mul)
            weight = TorchComposer(describe_composition(rows, D)).forward(rows, D)
            W, D = _spread(weight.reshape(*W.shape[:2], -1), self.D_mul), torch.zeros_like(D)
        state[prefix + "W"], state[prefix + "D"] = W, D


class DOConv1d(_DOConv):
    """An `nn.Conv1d` whose weight is composed from `W` and `D`. See `DOConv2d`."""

    _plain = nn.Conv1d


class DOConv2d(_DOConv):
    """An `nn.Conv2d` whose weight is composed from `W` and `D`. With one seed, both start equal.

    `D_mul`, at least the number of taps and by default that, is the length of each filter of `W`.
    A 1x1 layer has no `D`.
    """

    _plain = nn.Conv2d


def _arguments(layer: Any) -> dict[str, Any]:
    named = {name: getattr(layer, name) for name in (*_GEOMETRY, "padding_mode")}
    return named | {"bias": layer.bias is not None}


def _copy(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor.detach().clone(), tensor.requires_grad)


def _spread(weight: Tensor, depth: int) -> Tensor:
    """A W that composes to exactly this weight while D is zero.

    Further whole blocks meet the identity, so they are zero. The columns after those meet zeros,
    and repeat the first taps: were they zero too, they would never get a gradient.
    """
    taps = weight.flatten(2)
    blocks, rest = divmod(depth, taps.shape[2])
    parts = [taps, *[torch.zeros_like(taps)] * (blocks - 1), taps[..., :rest]]
    return torch.cat(parts, 2).contiguous()
