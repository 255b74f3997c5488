"""Large filters on the matrix units, for 16-bit NCHW at stride 1.

For each filter row, a tile of image rows is multiplied by a banded matrix that holds that row on
its diagonals. The input's gradient is the same with the filter flipped. The filter's gradient is
input^T x gradient, summed along each diagonal.
"""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.language import (
    any_not_finite,
    dot,
    fetch,
    inline,
    is_given,
    loop,
    program,
    read,
    within,
    write,
)

# A band's rows are shifts of one another, so this many hold them all at 16-byte boundaries.
SHIFTS = tl.constexpr(8)


@triton.jit
def spread(weight: tl.tensor, bands: tl.tensor, count: tl.tensor, K: tl.constexpr) -> None:
    """Writes `bands`: (channels, filter rows, SHIFTS, K.band)."""
    index = program(count) * K.spread + tl.arange(0, K.spread)
    line, shift = index // (K.band * SHIFTS), index // K.band % SHIFTS
    reach = shift - index % K.band + (K.chunks * K.depth - SHIFTS - K.lead + K.columns.padding)
    tap = reach // K.columns.dilation
    mask = (index < count) & (reach % K.columns.dilation == 0) & within(tap, K.columns.taps)
    at = _tap(line // K.rows.taps, line % K.rows.taps, tap, K)
    tl.store(bands + index, fetch(weight + at, mask), index < count)


@inline
def _tap(channel: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.constexpr) -> tl.tensor:
    taps: tl.constexpr = K.rows.taps * K.columns.taps
    tap = i * K.columns.taps + j
    return channel * taps + (taps - 1 - tap if K.flipped else tap)


@triton.jit
def convolve(
    source: tl.tensor,
    weight: tl.tensor,
    bands: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    vectors: tl.tensor,
    out_height: tl.tensor,
    out_vectors: tl.tensor,
    K: tl.constexpr,
) -> None:
    """A tile of one channel: `K.tile` rows, which run on through the batch, by `K.span` columns."""
    width, out_width = vectors * K.vector, out_vectors * K.out_vector
    across = (out_width + (K.span - 1)) // K.span
    down = (batch * out_height + (K.tile - 1)) // K.tile
    left, rest = program(batch) % across * K.span, program(batch) // across
    first, channel = rest % down * K.tile, rest // down
    line = first + tl.arange(0, K.tile)[:, None]
    image, row = line // out_height, line % out_height
    plane = image * K.channels + channel

    k, n = tl.arange(0, K.depth), tl.arange(0, K.span)[None, :]
    rows = source + (plane * height + row - K.rows.padding) * width + (left - K.lead) + k[None, :]
    bands += channel * (K.rows.taps * SHIFTS * K.band) + (K.chunks * K.depth - SHIFTS)
    bands += (k % SHIFTS * K.band - k // SHIFTS * SHIFTS)[:, None] + n
    total = tl.full((K.tile, K.span), 0.0, tl.float32)
    for index in loop(0, K.rows.taps * K.chunks):
        i, shift = index // K.chunks, index % K.chunks * K.depth
        mask = (image < batch) & within(row + (i * K.rows.dilation - K.rows.padding), height)
        column = left + shift + k[None, :]
        # Only `<` tells Triton that a mask is constant along a vector.
        mask &= (column < width + K.lead) & ~(column < K.lead)
        values = fetch(rows + (i * K.rows.dilation * width + shift), mask)
        total = dot(values, tl.load(bands + (i * (SHIFTS * K.band) - shift)), total)

    start = read(bias + channel, is_given(bias))
    if any_not_finite(total):
        sizes = (batch, height, width, out_height, out_width)
        _redo(source, weight, start, target, first, left, channel, sizes, K)
    else:
        at = (plane * out_height + row) * out_width + left + n
        write(target + at, total + start, (image < batch) & (left + n < out_width))


@inline
def _redo(
    source: tl.tensor,
    weight: tl.tensor,
    start: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    channel: tl.tensor,
    sizes: tl.tuple,
    K: tl.constexpr,
) -> None:
    """The tile a tap at a time, because a band's zeros spread a NaN or Inf along its row."""
    batch, height, width, out_height, out_width = sizes
    column = left + tl.arange(0, K.span)[None, :]
    for top in loop(first, tl.minimum(first + K.tile, batch * out_height), K.redo):
        line = top + tl.arange(0, K.redo)[:, None]
        image, row = line // out_height, line % out_height
        plane = image * K.channels + channel
        total = tl.full((K.redo, K.span), 0.0, tl.float32) + start
        for i in loop(0, K.rows.taps):
            y = row + (i * K.rows.dilation - K.rows.padding)
            rows, live = source + (plane * height + y) * width, (image < batch) & within(y, height)
            for j in loop(0, K.columns.taps):
                x = column + (j * K.columns.dilation - K.columns.padding)
                tap = read(weight + _tap(channel, i, j, K), channel < K.channels)
                total += read(rows + x, live & within(x, width)) * tap
        at = (plane * out_height + row) * out_width + column
        write(target + at, total, (image < batch) & (column < out_width))


@triton.jit
def correlate(
    grad: tl.tensor,
    input: tl.tensor,
    sums: tl.tensor,  # (parts x column tiles x chunks, channels, taps + 1). The bias is left out.
    batch: tl.tensor,
    height: tl.tensor,
    vectors: tl.tensor,
    out_height: tl.tensor,
    out_vectors: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    """One part of one filter row's gradient. A step takes `K.slab` rows of `K.images` images."""
    width, out_width = vectors * K.vector, out_vectors * K.out_vector
    across = (out_width + (K.span - 1)) // K.span
    i, rest = program(batch) % K.rows.taps, program(batch) // K.rows.taps
    slot, channel = rest % (parts * across * K.chunks), rest // (parts * across * K.chunks)
    shift, left = slot % K.chunks * K.depth, slot // K.chunks % across * K.span
    part = slot // (across * K.chunks)

    # Only the output rows for which this filter row is inside the image.
    drop = i * K.rows.dilation - K.rows.padding
    top, bottom = tl.maximum(-drop, 0), tl.minimum(height - drop, out_height)
    slabs = (tl.maximum(bottom - top, 0) + (K.slab - 1)) // K.slab
    period = tl.maximum(slabs, 1)  # Copies that run ahead divide by it even if there is no step.
    line = tl.arange(0, K.images * K.slab)[:, None]
    column, n = left + shift + tl.arange(0, K.depth)[None, :], tl.arange(0, K.span)[None, :]
    has_column = (column < width + K.lead) & ~(column < K.lead)
    plane = line // K.slab * K.channels + channel
    input += (plane * height + line % K.slab + drop) * width + (column - K.lead)
    grad += (plane * out_height + line % K.slab) * out_width + (left + n)
    total = tl.full((K.depth, K.span), 0.0, tl.float32)
    for step in loop(part, (batch + (K.images - 1)) // K.images * slabs, parts):
        image, row = step // period * K.images, top + step % period * K.slab
        live = (line // K.slab < batch - image) & (line % K.slab < bottom - row)
        values = fetch(input + (image * K.channels * height + row) * width, live & has_column)
        at = (image * K.channels * out_height + row) * out_width
        total = dot(tl.trans(values), fetch(grad + at, live & (left + n < out_width)), total)

    sums += (slot * K.channels + channel) * (K.rows.taps * K.columns.taps + 1) + i * K.columns.taps
    for first in loop(0, K.columns.taps, K.depth):
        tap = first + tl.arange(0, K.depth)
        k = n + (tap * K.columns.dilation + (K.lead - K.columns.padding) - shift)[:, None]
        mask = within(k, K.depth) & (left + n < out_width)
        diagonals = tl.where(mask, tl.gather(total, tl.where(mask, k, 0).to(tl.int32), 0), 0.0)
        tl.store(sums + tap, tl.sum(diagonals, 1), tap < K.columns.taps)
