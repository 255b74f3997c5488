"""What one BatchNorm call computes. Real and fake tensors share this code."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdw import activations
from fastdw.errors import ArgumentError
from fastdw.problem import suggests_channels_last

# A normalisation's *table* is fp32, (4, channels): z = (x - mean) * scale + bias.
MEAN, VARIANCE, SCALE, BIAS = range(4)
TABLE_ROWS = 4


class Operands(NamedTuple):
    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    moments: Tensor | None = None


class Settings(NamedTuple):
    training: bool
    momentum: float | None
    eps: float
    activation: str | None


class Norm(NamedTuple):
    """A validated call."""

    device: torch.device
    dtype: torch.dtype
    parameter_dtype: torch.dtype | None  # None if they differ.
    shape: tuple[int, ...]
    layout: torch.memory_format
    residual: bool
    settings: Settings

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def population(self) -> int:
        """The values of one channel."""
        return self.shape[0] * math.prod(self.shape[2:])

    @property
    def plane(self) -> int:
        """How many values of a channel lie next to each other."""
        return math.prod(self.shape[2:]) if self.layout == torch.contiguous_format else 1

    @property
    def gates_residual(self) -> bool:
        """Whether the residual's gradient differs from the output's."""
        return self.residual and self.settings.activation is not None


def layout_of(input: Tensor) -> torch.memory_format:
    """The layout of torch's result."""
    if input.dim() == 4 and suggests_channels_last(input):
        return torch.channels_last
    if input.dim() == 5 and input.stride(1) == 1 and not input.is_contiguous():
        return torch.channels_last_3d
    return torch.contiguous_format


def check(operands: Operands, settings: Settings) -> None:
    _check_settings(operands, settings)
    check_tensors(operands)
    input = operands[0]
    if settings.training and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ArgumentError(
            f"input has shape {tuple(input.shape)}, "
            "but training needs more than 1 value per channel"
        )


def check_tensors(operands: Operands) -> None:
    input = operands[0]
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is None and name != "input":
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a Tensor")
        if tensor.layout != torch.strided:
            raise ArgumentError(f"{name} has layout {tensor.layout}, but must be a dense tensor")
        if tensor.device != input.device:
            raise ArgumentError(
                f"{name} is on device {tensor.device}, but input is on {input.device}"
            )
        _check_tensor(name, tensor, input)


def describe(operands: Operands, settings: Settings) -> Norm:
    """Takes arguments that have passed `check`."""
    input = operands.input
    dtypes = {tensor.dtype for tensor in operands[2:6] if tensor is not None} or {torch.float32}
    return Norm(
        input.device,
        input.dtype,
        dtypes.pop() if len(dtypes) == 1 else None,
        tuple(input.shape),
        layout_of(input),
        operands.residual is not None,
        settings,
    )


def _check_settings(operands: Operands, settings: Settings) -> None:
    training, momentum, eps, activation = settings
    activations.checked("activation", activation)
    if not isinstance(eps, (int, float, torch.SymFloat)) or eps < 0:
        raise ArgumentError(f"eps is {eps!r}, but must be a number that is not negative")
    if momentum is not None and not isinstance(momentum, (int, float, torch.SymFloat)):
        raise ArgumentError(f"momentum is {momentum!r}, but must be a number or None")
    tracks = operands.running_mean is not None
    if tracks != (operands.running_var is not None):
        raise ArgumentError("running_mean and running_var must be given together")
    if not training and not tracks:
        raise ArgumentError("training is False, which needs running_mean and running_var")
    if training and tracks and momentum is None and operands.num_batches_tracked is None:
        raise ArgumentError("momentum is None, and a cumulative average needs num_batches_tracked")


def _check_tensor(name: str, tensor: Tensor, input: Tensor) -> None:
    if name == "input":
        fits, wanted = tensor.dim() >= 2, "(batch, channels, ...)"
        typed, dtypes = tensor.is_floating_point(), "a floating-point type"
    elif name == "residual":
        fits, wanted = tensor.shape == input.shape, "that of the result"
        typed, dtypes = tensor.is_floating_point(), "a floating-point type"
    elif name == "num_batches_tracked":
        fits, wanted = tensor.numel() == 1, "()"
        typed, dtypes = tensor.dtype == torch.int64, "int64"
    elif name == "moments":
        fits = tensor.dim() == 3 and tensor.shape[0] == input.shape[1] and tensor.shape[2] == 3
        fits, wanted = fits and tensor.shape[1] > 0, "(channels, parts, 3)"
        typed, dtypes = tensor.dtype == torch.float32, "float32"
    else:
        fits, wanted = tensor.dim() == 1 and tensor.shape[0] == input.shape[1], "(channels,)"
        typed = tensor.dtype == input.dtype or (
            tensor.dtype == torch.float32 and input.element_size() == 2
        )
        dtypes = f"the input's {input.dtype}, or float32 beside a 16-bit input"
    if not fits:
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but must have shape {wanted}"
            + ("" if name == "input" else f"; BatchNorm's input has shape {tuple(input.shape)}")
        )
    if not typed:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, but must have {dtypes}")
