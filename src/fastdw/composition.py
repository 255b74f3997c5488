"""What DO-Conv's composition of W and D computes: validation, and the weight's shape and layout.

    weight[o, j, m] = sum over s of (D + identity)[c, m, s] x W[o, j, s]

where c is the input channel that entry j of output o reads. Sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdw.errors import ArgumentError


class Composition(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # Of the weight and its gradient.
    parameter_dtype: torch.dtype  # Of W, D and their gradients.
    channels_last: bool
    groups: int
    copies: int  # The outputs of one group.
    channels: int  # The inputs of one group.
    kernel: tuple[int, ...]
    depth: int  # D_mul

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.groups * self.copies, self.channels, *self.kernel)

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self.channels_last)


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    spatial = range(len(shape) - 1, 1, -1)
    strides, step = [0] * len(shape), 1
    for dim in (1, *spatial, 0) if channels_last else (*spatial, 1, 0):
        strides[dim] = step
        step = step * shape[dim]
    return tuple(strides)


def identity(taps: int, depth: int, like: Tensor) -> Tensor:
    """As many identity matrices side by side as fit, and then columns of zeros."""
    blocks = torch.eye(taps, dtype=like.dtype, device=like.device).repeat(1, depth // taps)
    return torch.constant_pad_nd(blocks, [0, depth % taps])


def describe_composition(
    W: Tensor,
    D: Tensor,
    groups: int = 1,
    kernel_size: Sequence[int] = (),
    dtype: torch.dtype | None = None,
    channels_last: bool = False,
) -> Composition:
    """Validates a call of `do_compose`."""
    check_W(W, groups)
    check_D(W, D, groups * W.shape[1], kernel_size, W.shape[2])
    if dtype is not None and not dtype.is_floating_point:
        raise ArgumentError(f"dtype is {dtype}, but must be a floating-point type")
    return Composition(
        W.device,
        dtype or W.dtype,
        W.dtype,
        channels_last,
        groups,
        W.shape[0] // groups,
        W.shape[1],
        tuple(kernel_size) or (D.shape[1],),
        W.shape[2],
    )


def check_W(W: Tensor, groups: int) -> None:
    if W.dim() != 3 or any(size == 0 for size in W.shape):
        raise ArgumentError(
            f"W has shape {tuple(W.shape)}, but must be (outputs, inputs / groups, D_mul)"
        )
    if groups < 1 or W.shape[0] % groups != 0:
        raise ArgumentError(f"groups is {groups}, but must divide the {W.shape[0]} outputs of W")


def check_D(W: Tensor, D: Tensor, channels: int, kernel: Sequence[int], depth: int) -> None:
    """With no `kernel`, any number of taps will do."""
    if W.layout != torch.strided or D.layout != torch.strided or not W.is_floating_point():
        raise ArgumentError("W and D must be dense floating-point tensors")
    if (D.dtype, D.device) != (W.dtype, W.device):
        raise ArgumentError(f"D is {D.dtype} on {D.device}, but W is {W.dtype} on {W.device}")
    if len(kernel) > 2 or any(size < 1 for size in kernel):
        raise ArgumentError(f"kernel_size is {tuple(kernel)}, but takes one or two positive sizes")
    taps = math.prod(kernel) if kernel or D.dim() != 3 else D.shape[1]
    if tuple(D.shape) != (channels, taps, depth) or taps == 0:
        raise ArgumentError(
            f"D has shape {tuple(D.shape)}, but must be (input channels, taps, D_mul), "
            f"here ({channels}, {taps if kernel else 'taps'}, {depth})"
        )
    check_depth(depth, taps)


def check_depth(depth: int, taps: int) -> None:
    if depth < taps:
        raise ArgumentError(f"D_mul is {depth}, but must be at least the kernel's {taps} taps")
