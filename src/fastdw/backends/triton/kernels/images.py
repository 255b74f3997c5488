"""Addresses in a dense image of either layout, and rows of it as tuples of columns."""

# Tuples grow here as Triton unrolls the loops.
# mypy: disable-error-code="assignment"

import triton.language as tl

from fastdw.backends.triton.kernels.language import fetch, inline, narrow, widen, within


@inline
def offset(
    image: tl.tensor,
    channel: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    channels: tl.constexpr,
    channels_last: tl.constexpr,
) -> tl.tensor:
    if channels_last:
        found = (image * pixels + pixel) * channels + channel
    else:
        found = (image * channels + channel) * pixels + pixel
    return found


@inline
def unstack(stacked: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The slices of the last of three axes. It moves no data."""
    if count == 2:
        slices = tl.split(stacked)
    else:
        pairs = tl.reshape(stacked, (stacked.shape[0], stacked.shape[1], count // 2, 2))
        even, odd = tl.split(pairs)
        evens, odds = unstack(even, count // 2), unstack(odd, count // 2)
        slices = ()
        for i in tl.static_range(count // 2):
            slices += (evens[i], odds[i])
    return slices


@inline
def stack(
    slices: tl.tuple, first: tl.constexpr, count: tl.constexpr, step: tl.constexpr
) -> tl.tensor:
    """`count` of the slices along a third axis. The last slice stands in for any past the end."""
    if count == 2:
        stacked = tl.join(
            slices[min(first, len(slices) - 1)], slices[min(first + step, len(slices) - 1)]
        )
    else:
        even = stack(slices, first, count // 2, 2 * step)
        odd = stack(slices, first + step, count // 2, 2 * step)
        stacked = tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], count))
    return stacked


@inline
def read_row(
    pointers: tl.tensor, column: tl.tensor, width: tl.tensor, live: tl.tensor, side: tl.constexpr
) -> tl.tuple:
    """The fp32 columns that `side` lists, counted from `column`, where `pointers` point."""
    row = ()
    for i in tl.static_range(side.pieces):
        start = pointers + side.starts[i] * side.pixel
        mask = live & within(column + side.starts[i], width)
        if side.lengths[i] == 1:
            row += (widen(fetch(start, mask)),)
        else:
            piece = start[:, :, None] + tl.arange(0, side.lengths[i])[None, None, :]
            row += unstack(widen(fetch(piece, mask[:, :, None])), side.lengths[i])
    return row


@inline
def write_row(
    pointers: tl.tensor,
    row: tl.tuple,
    column: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    side: tl.constexpr,
) -> None:
    """All of `side`'s pieces are `side.vector` long."""
    for i in tl.static_range(side.pieces):
        start = pointers + side.starts[i] * side.pixel
        mask = live & (column + side.starts[i] < width)
        if side.vector == 1:
            tl.store(start, narrow(row[i], pointers.dtype.element_ty), mask)
        else:
            piece = start[:, :, None] + tl.arange(0, side.vector)[None, None, :]
            values = stack(row, i * side.vector, side.vector, 1)
            tl.store(piece, narrow(values, pointers.dtype.element_ty), mask[:, :, None])
