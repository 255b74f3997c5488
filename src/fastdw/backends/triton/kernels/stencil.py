"""Depthwise forward, and backward in one pass, for filters that fit in registers.

Every value is a tile of (strips, filters), of which a thread holds one entry. A strip is a few
columns of one image, over a chunk of its rows. It walks down a patch at a time and keeps the
source rows that the next patch shares, so each source element is loaded once for each strip.
Forward, the source is the input and the target the output. Backward, the source is the output's
gradient and the target the input's, and the same window times the input is the filter's gradient.
"""

# Tuples grow here as Triton unrolls the loops.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.activation import activate, gradient
from fastdw.backends.triton.kernels.compose import factor
from fastdw.backends.triton.kernels.images import offset, read_rows, stack, unstack, write_rows
from fastdw.backends.triton.kernels.language import (
    any_not_finite,
    divide,
    inline,
    is_given,
    loop,
    narrow,
    program,
    read,
    widen,
    within,
)


@triton.jit
def stencil(
    source: tl.tensor,
    weight: tl.tensor,
    D: tl.tensor,  # If `K.depth`, `weight` is DO-Conv's W, and the filters are composed here.
    bias: tl.tensor,
    input: tl.tensor,  # Backward only, like `sums`.
    kept: tl.tensor,  # Like the output. Written forward and read backward, if `K.keeps`.
    target: tl.tensor,
    sums: tl.tensor,  # (parts, filters, taps + 1), with the bias last.
    source_height: tl.tensor,
    source_vectors: tl.tensor,
    target_height: tl.tensor,
    target_vectors: tl.tensor,
    channel_vectors: tl.tensor,
    strips: tl.tensor,  # Across one image.
    walks: tl.tensor,  # Across all images.
    lanes: tl.tensor,  # The same, for all chunks.
    steps: tl.tensor,  # Of a chunk.
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    filters = channel_vectors * (K.channel_vector * K.multiplier)
    blocks = (filters + (K.block - 1)) // K.block
    part, block = program(lanes) // blocks, program(lanes) % blocks
    filter = block * K.block + tl.arange(0, K.block)[None, :]
    taps = ()
    if K.writes:
        taps = _taps(weight, D, filter, filter < filters, target.dtype.element_ty, K)
    zeros = tl.full((K.tile, K.block), 0.0, tl.float32)
    start = zeros
    if not K.backward:
        start += read(bias + filter, (filter < filters) & is_given(bias))
    totals = ()
    for _ in tl.static_range(K.taps + 1 if K.sums else 1):
        totals += (zeros,)
    source_size = (source_height, source_vectors * K.source.vector, channel_vectors)
    target_size = (target_height, target_vectors * K.target.vector, channel_vectors)

    for tile in loop(part * K.tile, lanes, parts * K.tile):
        strip = _strip(tile, strips, walks, lanes, steps, K)
        sources = _place(strip, block, K.columns.advance, source_size, K.source, False, K)
        own = _place(strip, block, K.columns.targets, target_size, K.target, False, K)
        targets = _place(strip, block, K.columns.targets, target_size, K.target, True, K)
        phase, first = strip[3], strip[4]

        window = (zeros,)  # A loop cannot carry an empty tuple.
        top = phase + first * (K.rows.advance * K.rows.pitch) + K.rows.first
        for _ in tl.static_range(K.rows.shared * K.source.columns):
            window += (zeros,)
        if K.rows.shared > 0:
            # Left for LLVM to unroll: Triton's time to compile grows fast with each access.
            for line in loop(0, K.rows.shared, K.preloaded.count):
                loaded = _sources(source, kept, sources, top + line * K.rows.pitch, K.preloaded, K)
                window = window[:1] + window[1 + K.preloaded.count * K.source.columns :] + loaded
        for step in loop(0, steps if K.walks else 1, num_stages=K.stages):
            # Every load comes before the first use, so that all are in flight together.
            row = top + (step * K.rows.advance + K.rows.shared) * K.rows.pitch
            patch = window[1:] + _sources(source, kept, sources, row, K.loaded, K)
            own_top = phase + (first + step) * (K.rows.targets * K.rows.pitch)
            inputs = ()
            if K.reads_input:
                inputs = read_rows(input, own, own_top, K.inputs, K.target)

            for lead in tl.static_range(0, K.rows.targets, K.stored.count):
                if K.writes:
                    results, row = (), own_top + lead * K.rows.pitch
                    for i in tl.static_range(lead, lead + K.stored.count):
                        results += _convolve(patch, taps, start, inputs, i, K)
                    if not K.backward:
                        if K.keeps:
                            write_rows(kept, results, targets, row, K.stored, K.target)
                        results = _activated(results, K.activation)
                    write_rows(target, results, targets, row, K.stored, K.target)
                if K.sums:
                    for i in tl.static_range(lead, lead + K.stored.count):
                        totals = _correlate(totals, patch, inputs, i, K)
            window = window[:1] + _carried(patch, K)

    if K.sums:
        sums += (part * filters + filter) * (K.taps + 1)
        if _write_sums(sums, totals, filter < filters, K):
            tl.debug_barrier()
            walk = (part, parts, strips, walks, lanes, steps)
            _redo_sums(source, kept, input, sums, filter, walk, source_size, target_size, K)


@inline
def _taps(
    weight: tl.tensor,
    D: tl.tensor,
    filter: tl.tensor,
    live: tl.tensor,
    dtype: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """The threads share the work. Composed taps are rounded, like those of the backward pass."""
    tap, filter = tl.arange(0, K.span)[:, None, None], filter[None, :, :]
    live = live[None, :, :] & (tap < K.taps)
    if K.depth > 0:
        total = tl.full((K.span, 1, K.block), 0.0, tl.float32)
        for s in loop(0, K.depth):
            entry = factor(D, filter // K.multiplier, tap, s, live, K)
            total += entry * read(weight + filter * K.depth + s, live)
        total = widen(narrow(total, dtype))
    else:
        total = read(weight + filter * K.taps + tap, live)
    return unstack(tl.broadcast_to(total, (K.span, K.tile, K.block)), K.taps)


@inline
def _strip(
    tile: tl.tensor,
    strips: tl.tensor,
    walks: tl.tensor,
    lanes: tl.tensor,
    steps: tl.tensor,
    K: tl.constexpr,
) -> tl.tuple:
    """Each lane's image, its strip of that, whether it exists, its row phase and first step."""
    lane = tile + tl.arange(0, K.tile)[:, None]
    chunk, walk = divide(lane, walks) if K.walks else (lane * 0, lane)
    image, strip = divide(walk, strips)
    return image, strip, lane < lanes, chunk % K.rows.pitch, chunk // K.rows.pitch * steps


@inline
def _position(strip: tl.tensor, count: tl.constexpr, pitch: tl.constexpr) -> tl.tensor:
    """Under dilation, `pitch` strips interleave, and each sees an undilated filter."""
    return strip * count if pitch == 1 else strip // pitch * (count * pitch) + strip % pitch


@inline
def _place(
    strip: tl.tuple,
    block: tl.tensor,
    count: tl.constexpr,
    size: tl.tuple,
    side: tl.constexpr,
    written: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """For strips `count` columns apart. In NCHW each filter reads its channel for itself."""
    height, width, vectors = size
    channels = vectors * (K.channel_vector * K.multiplier // side.copies)
    if side.staged or written:
        channel = block * (K.block // side.copies) + tl.arange(0, K.block // side.copies)[None, :]
    else:
        channel = (block * K.block + tl.arange(0, K.block)[None, :]) // side.copies
    column = _position(strip[1], count, K.columns.pitch)
    origin = offset(strip[0], channel, column, height * width, channels, side.staged)
    return origin, column, strip[2] & (channel < channels), height, width, channels


@inline
def _sources(
    source: tl.tensor,
    kept: tl.tensor,
    place: tl.tuple,
    top: tl.tensor,
    rows: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    values = read_rows(source, place, top, rows, K.source)
    if not K.backward:
        values = _activated(values, K.input_activation)
    elif K.keeps:
        at, grads = read_rows(kept, place, top, rows, K.source), values
        values = ()
        for j in tl.static_range(len(grads)):
            values += (gradient(at[j], grads[j], K.activation),)
    return values


@inline
def _carried(patch: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """The rows that the next patch shares."""
    values = ()
    for j in tl.static_range(K.rows.advance * K.source.columns, len(patch)):
        # Triton copies nothing ahead in a loop that hands a value on unchanged. This costs a move.
        if K.stages > 1 and j < K.rows.shared * K.source.columns:
            values += (patch[j] + 0.0,)
        else:
            values += (patch[j],)
    return values


@inline
def _activated(values: tl.tuple, name: tl.constexpr) -> tl.tuple:
    results = ()
    for j in tl.static_range(len(values)):
        results += (activate(values[j], name),)
    return results


@inline
def _convolve(
    patch: tl.tuple,
    taps: tl.tuple,
    start: tl.tensor,
    inputs: tl.tuple,
    i: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """Row `i` of the target patch."""
    results = ()
    for j in tl.static_range(K.columns.targets):
        total = start
        for y in tl.static_range(K.rows.taps):
            if K.rows.links[i][y] >= 0:
                line = patch[K.rows.links[i][y] * K.source.columns :]
                for x in tl.static_range(K.columns.taps):
                    if K.columns.links[j][x] >= 0:
                        total += line[K.columns.links[j][x]] * taps[y * K.columns.taps + x]
        if K.backward and K.input_activation != "":
            total = gradient(inputs[i * K.columns.targets + j], total, K.input_activation)
        results += (total,)
    return results


@inline
def _correlate(
    totals: tl.tuple, patch: tl.tuple, inputs: tl.tuple, i: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """Adds row `i` of the inputs to the gradients of the filter, and its share to the bias's."""
    row = _activated(
        inputs[i * K.columns.targets : (i + 1) * K.columns.targets], K.input_activation
    )
    updated = ()
    for y in tl.static_range(K.rows.taps):
        for x in tl.static_range(K.columns.taps):
            total = totals[y * K.columns.taps + x]
            if K.rows.links[i][y] >= 0:
                line = patch[K.rows.links[i][y] * K.source.columns :]
                for j in tl.static_range(K.columns.targets):
                    if K.columns.links[j][x] >= 0:
                        total += line[K.columns.links[j][x]] * row[j]
            updated += (total,)
    total = totals[K.taps]
    if i < K.rows.advance:
        for j in tl.static_range(K.columns.advance):
            total += patch[(K.rows.owned + i) * K.source.columns + K.columns.owned + j]
    updated += (total,)
    return updated


@inline
def _write_sums(sums: tl.tensor, totals: tl.tuple, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Returns whether any is not finite. Several share each reduction and its barriers."""
    check = tl.full((K.group, K.block), 0.0, tl.float32)
    for first in tl.static_range(0, K.taps + 1, K.group):
        slot = first + tl.arange(0, K.group)[:, None]
        total = tl.sum(stack(totals[first:], K.group), 1)
        tl.store(sums + slot, total, live & (slot <= K.taps))
        check += total
    return any_not_finite(check)


@inline
def _redo_sums(
    grad: tl.tensor,
    kept: tl.tensor,
    input: tl.tensor,
    sums: tl.tensor,
    filter: tl.tensor,
    walk: tl.tuple,
    grad_size: tl.tuple,
    size: tl.tuple,
    K: tl.constexpr,
) -> None:
    """A tap at a time, so that a bad input never meets the zeros around the output's gradient."""
    part, parts, strips, walks, lanes, steps = walk
    channels = size[2] * K.channel_vector
    filters, channel = channels * K.multiplier, filter // K.multiplier
    grad_pixels, pixels = grad_size[0] * grad_size[1], size[0] * size[1]
    for tap in loop(0, K.taps):
        total = tl.full((K.tile, K.block), 0.0, tl.float32)
        for tile in loop(part * K.tile, lanes, parts * K.tile):
            image, strip, is_lane, phase, first = _strip(tile, strips, walks, lanes, steps, K)
            own = _position(strip, K.columns.targets, K.columns.pitch)
            for i in loop(0, steps * K.rows.targets):
                row = phase + (first * K.rows.targets + i) * K.rows.pitch
                y, has_y = _output(row, tap // K.columns.taps, grad_size[0], K.rows)
                for j in loop(0, K.columns.targets):
                    column = own + j * K.columns.pitch
                    x, has_x = _output(column, tap % K.columns.taps, grad_size[1], K.columns)
                    mask = is_lane & (filter < filters) & has_y & has_x
                    mask &= (row < size[0]) & (column < size[1])
                    pixel = y * grad_size[1] + x
                    at = offset(image, filter, pixel, grad_pixels, filters, K.source.staged)
                    value = read(grad + at, mask)
                    if K.keeps:
                        value = gradient(read(kept + at, mask), value, K.activation)
                    pixel = row * size[1] + column
                    at = offset(image, channel, pixel, pixels, channels, K.source.staged)
                    total += value * activate(read(input + at, mask), K.input_activation)
        tl.store(sums + tap, tl.sum(total, 0)[None, :], filter < filters)


@inline
def _output(index: tl.tensor, tap: tl.tensor, size: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    """The output that reads an input through a tap, and whether there is one."""
    moved = index + axis.padding - tap * axis.dilation
    return moved // axis.stride, (moved % axis.stride == 0) & within(moved, size * axis.stride)
