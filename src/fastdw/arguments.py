"""Turns the stride, padding and dilation that users write into a `Window`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdw.errors import ArgumentError
from fastdw.problem import Window, per_axis

Size = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


def window(
    weight: Tensor, stride: Size, padding: Padding, dilation: Size, kernel_size: Sequence[int] = ()
) -> Window:
    strides, dilations = _integers("stride", stride), _integers("dilation", dilation)
    if isinstance(padding, str):
        before, after = _named_padding(padding, kernel_size or weight.shape[2:], strides, dilations)
    elif isinstance(padding, (tuple, list)) and not is_flat(padding):
        pairs = [_pair(entry) for entry in padding]
        before, after = tuple(pair[0] for pair in pairs), tuple(pair[-1] for pair in pairs)
    else:
        before, after = _integers("padding", padding), ()
    return Window(strides, before, dilations, after)


def kernel(
    input: Tensor, W: Tensor, D: Tensor | None, kernel_size: Size | None, channels: int
) -> tuple[int, ...]:
    """The size along each axis of the filters that a three-dimensional W stands for.

    An int, or None, serves 1-D and square kernels. The input's rank or the taps say which.
    """
    if isinstance(kernel_size, (tuple, list)):
        sizes = _integers("kernel_size", kernel_size)
        return sizes * 2 if len(sizes) == 1 and input.dim() == 4 else sizes
    taps = int(W.shape[2] if D is None or D.dim() != 3 else D.shape[1])
    if kernel_size is None:
        if input.dim() == 4 and math.isqrt(taps) ** 2 != taps:
            raise ArgumentError(f"D has {taps} taps, which is no square, so kernel_size is needed")
        kernel_size = math.isqrt(taps) if input.dim() == 4 else taps
    size = integer("kernel_size", kernel_size)
    unbatched = (
        input.dim() == 3 and taps == size * size and (size > 1 or input.shape[1] != channels)
    )
    return (size, size) if input.dim() == 4 or unbatched else (size,)


def torch_takes(padding: Any) -> bool:
    """Whether torch's convolutions know this form of padding."""
    return is_flat(padding) if isinstance(padding, (tuple, list)) else padding != "causal"


def is_flat(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, (tuple, list)) for value in values)


def _integers(name: str, value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else (value,)
    return tuple(integer(name, entry) for entry in values)


def integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} holds {value!r}, but must be an int or one int for each axis")
    return operator.index(value)


def _pair(entry: Any) -> tuple[int, ...]:
    sides = _integers("padding", entry)
    if len(sides) not in (1, 2):
        raise ArgumentError(f"padding holds {entry!r}, but an axis takes an int or (before, after)")
    return sides


def _named_padding(
    name: str, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if name == "valid":
        return (0,), ()
    kernel = _integers("kernel", tuple(sizes))  # A tracer gives sizes as tensors.
    dilations = per_axis("dilation", dilations, len(kernel), 1)
    totals = [dilation * (taps - 1) for dilation, taps in zip(dilations, kernel, strict=True)]
    if name == "causal" and len(kernel) == 1:
        return (totals[0],), (0,)
    if name != "same":
        raise ArgumentError(
            f"padding is {name!r}, but a named padding is 'same', 'valid' or, in 1-D, 'causal'"
        )
    if any(stride != 1 for stride in strides):
        raise ArgumentError(f"padding='same' needs stride 1, but stride is {tuple(strides)}")
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
