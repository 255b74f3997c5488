"""Addresses in a dense image of either layout, and rows of it as flat tuples of columns.

A place is where each thread's strip lies: the offset of its first column in row 0, that column,
whether the strip exists, and the image's height, width and channels.
"""

# Tuples grow here as Triton unrolls the loops.
# mypy: disable-error-code="assignment"

import triton.language as tl

from fastdw.backends.triton.kernels.language import inline, read, within, write


@inline
def offset(
    image: tl.tensor,
    channel: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    channels_last: tl.constexpr,
) -> tl.tensor:
    if channels_last:
        found = (image * pixels + pixel) * channels + channel
    else:
        found = (image * channels + channel) * pixels + pixel
    return found


@inline
def unstack(stacked: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The first `count` slices of the first of three axes. Each thread gets all of them."""
    half: tl.constexpr = stacked.shape[0] // 2
    if half == 1:
        slices = tl.split(tl.permute(stacked, (1, 2, 0)))
    else:
        pairs = tl.reshape(stacked, (half, 2, stacked.shape[1], stacked.shape[2]))
        even, odd = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        evens, odds = unstack(even, half), unstack(odd, half)
        slices = ()
        for i in tl.static_range(half):
            slices += (evens[i], odds[i])
    return slices[:count]


@inline
def stack(slices: tl.tuple, count: tl.constexpr) -> tl.tensor:
    """`count` slices along a new first axis. The last slice stands in for any past the end."""
    if count == 2:
        stacked = tl.permute(tl.join(slices[0], slices[min(1, len(slices) - 1)]), (2, 0, 1))
    else:
        evens, odds = (), ()
        for i in tl.static_range(0, count, 2):
            evens += (slices[min(i, len(slices) - 1)],)
            odds += (slices[min(i + 1, len(slices) - 1)],)
        pairs = tl.permute(tl.join(stack(evens, count // 2), stack(odds, count // 2)), (0, 3, 1, 2))
        stacked = tl.reshape(pairs, (count, pairs.shape[2], pairs.shape[3]))
    return stacked


@inline
def read_rows(
    tensor: tl.tensor, place: tl.tuple, top: tl.tensor, rows: tl.constexpr, side: tl.constexpr
) -> tl.tuple:
    """The fp32 columns that `side` lists, for `rows.count` rows from `top`."""
    if side.staged:
        at, mask = _pixels(place, top, rows, side)
        values = unstack(_repeated(read(tensor + at, mask), side.copies), rows.count * side.columns)
    else:
        values = ()
        for y in tl.static_range(rows.count):
            for i in tl.static_range(len(side.starts)):
                at, mask = _piece(
                    place, top + y * side.row_pitch, side.starts[i], side.lengths[i], side
                )
                if side.lengths[i] == 1:
                    values += (read(tensor + at, mask),)
                else:
                    values += unstack(read(tensor + at, mask), side.lengths[i])
    return values


@inline
def write_rows(
    tensor: tl.tensor,
    values: tl.tuple,
    place: tl.tuple,
    top: tl.tensor,
    rows: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """It adds up the copies of a channel. In NCHW it takes one row."""
    if side.staged:
        at, mask = _pixels(place, top, rows, side)
        write(tensor + at, _merged(stack(values, rows.slots), side.copies), mask)
    else:
        length: tl.constexpr = side.stored
        for i in tl.static_range(0, side.columns, length):
            at, mask = _piece(place, top, i * side.column_pitch, length, side)
            piece = values[i] if length == 1 else stack(values[i:], length)
            write(tensor + at, _merged(piece, side.copies), mask)


@inline
def _pixels(place: tl.tuple, top: tl.tensor, rows: tl.constexpr, side: tl.constexpr) -> tl.tuple:
    """The offsets and mask of channels_last rows, as one tile of (slots, strips, channels).

    Triton moves it 16 bytes to a thread, and through shared memory to or from the threads that
    compute, which have one channel each.
    """
    origin, column, live, height, width, channels = place
    slot = tl.arange(0, rows.slots)[:, None, None]
    down = slot // side.columns * side.row_pitch
    across = side.starts[0] + slot % side.columns * side.column_pitch
    at = origin[None, :, :] + (down * width + across) * channels
    mask = (slot < rows.count * side.columns) & within(column[None, :, :] + across, width)
    mask = live[None, :, :] & mask & within(top[None, :, :] + down, height)
    return at + (top * width * channels)[None, :, :], mask


@inline
def _piece(
    place: tl.tuple, row: tl.tensor, start: tl.constexpr, length: tl.constexpr, side: tl.constexpr
) -> tl.tuple:
    """The offsets and mask of neighbouring NCHW columns. A vector is all inside or all outside."""
    origin, column, live, height, width, _ = place
    at = origin + row * width + start
    mask = live & within(row, height)
    if length <= side.vector:
        mask &= within(column + start, width)
    if length > 1:
        across = tl.arange(0, length)[:, None, None]
        at, mask = at[None, :, :] + across, mask[None, :, :]
        if length > side.vector:
            mask &= column[None, :, :] + (start + across) < width
    return at, mask


@inline
def _repeated(values: tl.tensor, copies: tl.constexpr) -> tl.tensor:
    """Each channel of a tile, once for each of its filters."""
    if copies > 1:
        slots: tl.constexpr = values.shape[0]
        strips: tl.constexpr = values.shape[1]
        channels: tl.constexpr = values.shape[2]
        spread = tl.broadcast_to(values[:, :, :, None], (slots, strips, channels, copies))
        values = tl.reshape(spread, (slots, strips, channels * copies))
    return values


@inline
def _merged(values: tl.tensor, copies: tl.constexpr) -> tl.tensor:
    """The sums of each channel's filters, which lie along the last axis."""
    if copies > 1:
        channels: tl.constexpr = values.shape[-1] // copies
        if len(values.shape) == 2:
            values = tl.reshape(values, (values.shape[0], channels, copies))
        else:
            values = tl.reshape(values, (values.shape[0], values.shape[1], channels, copies))
        values = tl.sum(values, -1)
    return values
