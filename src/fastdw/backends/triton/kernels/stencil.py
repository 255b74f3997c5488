"""Depthwise forward, and backward in one pass, for filters that fit in registers.

Every value is a tile of (strips, filters), of which a thread holds a few neighbouring filters of
one strip. A strip is a few columns of one image. It walks down a patch at a time and keeps the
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
from fastdw.backends.triton.kernels.images import offset, read_row, stack, write_row
from fastdw.backends.triton.kernels.language import (
    any_not_finite,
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
    strips: tl.tensor,  # Of one image.
    lanes: tl.tensor,  # The strips of all images.
    steps: tl.tensor,
    chunk_steps: tl.tensor,
    items: tl.tensor,  # An item is a tile of strips and a chunk of its steps.
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    part, block = program(items) // K.blocks, program(items) % K.blocks
    filter = block * K.block + tl.arange(0, K.block)[None, :]
    taps = ()
    if K.depth > 0:
        taps = _composed(weight, D, filter, target.dtype.element_ty, K)
    elif K.writes:
        for tap in tl.static_range(K.taps):
            taps += (read(weight + filter * K.taps + tap, filter < K.filters),)
    zeros = tl.full((K.tile, K.block), 0.0, tl.float32)
    start = zeros
    if not K.backward:
        start += read(bias + filter, (filter < K.filters) & is_given(bias))
    totals = ()
    for _ in tl.static_range(K.taps + 1 if K.sums else 1):
        totals += (zeros,)
    source_size = (source_height, source_vectors * K.source.vector)
    target_size = (target_height, target_vectors * K.target.vector)

    for item in loop(part, items, parts):
        image, strip, is_lane, phase, first = _item(item, strips, lanes, chunk_steps, K)
        live = is_lane & (filter < K.filters)
        column = _position(strip, K.columns.advance, K.columns.pitch)
        own = _position(strip, K.columns.targets, K.columns.pitch)
        at = _origin(image, filter, column, source_size, K.source, K)
        to = _origin(image, filter, own, target_size, K.target, K)
        sources = (source + at, kept + at, column, live)

        window = (zeros,)  # A loop cannot carry an empty tuple.
        top = phase + first * (K.rows.advance * K.rows.pitch) + K.rows.first
        for _ in tl.static_range(K.rows.shared * K.source.columns):
            window += (zeros,)
        if K.rows.shared > 0:
            # Left for LLVM to unroll: Triton's time to compile grows fast with each access.
            for line in loop(0, K.rows.shared):
                loaded = _source_row(sources, top + line * K.rows.pitch, source_size, K)
                window = window[:1] + window[1 + K.source.columns :] + loaded
        for step in loop(first, tl.minimum(first + chunk_steps, steps)):
            # Every load comes before the first use, so that all are in flight together.
            top = phase + step * (K.rows.advance * K.rows.pitch) + K.rows.first
            patch = window[1:]
            for j in tl.static_range(K.rows.shared, K.rows.shared + K.rows.advance):
                patch += _source_row(sources, top + j * K.rows.pitch, source_size, K)
            own_top = phase + step * (K.rows.targets * K.rows.pitch)
            inputs = ()
            if K.reads_input:
                for i in tl.static_range(K.rows.targets):
                    row = own_top + i * K.rows.pitch
                    pointers = input + to + row * target_size[1] * K.target.pixel
                    mask = live & (row < target_height)
                    inputs += read_row(pointers, own, target_size[1], mask, K.target)

            for i in tl.static_range(K.rows.targets):
                row = own_top + i * K.rows.pitch
                down = row * target_size[1] * K.target.pixel
                mask = live & (row < target_height)
                if K.writes:
                    results = _convolve(patch, taps, start, i, K)
                    if not K.backward:
                        if K.keeps:
                            write_row(
                                kept + to + down, results, own, target_size[1], mask, K.target
                            )
                        results = _activated(results, K.activation, K.columns.targets)
                        write_row(target + to + down, results, own, target_size[1], mask, K.target)
                    elif K.multiplier == 1:
                        results = _to_input(results, inputs, i, K)
                        write_row(target + to + down, results, own, target_size[1], mask, K.target)
                    else:
                        results = _to_input(results, inputs, i, K)
                        mask = is_lane & (row < target_height)
                        _write_merged(
                            target + down, results, image, block, own, target_size, mask, K
                        )
                if K.sums:
                    totals = _correlate(totals, patch, inputs, i, K)
            window = window[:1] + patch[K.rows.advance * K.source.columns :]

    if K.sums:
        sums += (part * K.filters + filter) * (K.taps + 1)
        if _write_sums(sums, totals, filter < K.filters, K):
            tl.debug_barrier()
            walk = (part, items, parts, strips, lanes, chunk_steps, steps)
            _redo_sums(source, kept, input, sums, filter, walk, source_size, target_size, K)


@inline
def _composed(
    W: tl.tensor, D: tl.tensor, filter: tl.tensor, dtype: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The threads share the work. The taps are rounded, like those that the backward pass gets."""
    tap, live = tl.arange(0, K.span)[:, None], filter < K.filters
    total = tl.full((K.span, K.block), 0.0, tl.float32)
    for s in loop(0, K.depth):
        entry = factor(D, filter // K.multiplier, tap, s, live & (tap < K.taps), K)
        total += entry * read(W + filter * K.depth + s, live)
    total = widen(narrow(total, dtype))
    taps = ()
    for i in tl.static_range(K.taps):
        taps += (tl.sum(tl.where(tap == i, total, 0.0), 0)[None, :],)
    return taps


@inline
def _item(
    item: tl.tensor, strips: tl.tensor, lanes: tl.tensor, chunk_steps: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Each lane's image and strip and whether it exists, then the row phase and the first step."""
    tiles = (lanes + (K.tile - 1)) // K.tile
    lane = item % tiles * K.tile + tl.arange(0, K.tile)[:, None]
    chunk = item // tiles
    first = chunk // K.rows.pitch * chunk_steps
    return lane // strips, lane % strips, lane < lanes, chunk % K.rows.pitch, first


@inline
def _position(strip: tl.tensor, count: tl.constexpr, pitch: tl.constexpr) -> tl.tensor:
    """Under dilation, `pitch` strips interleave, and each sees an undilated filter."""
    return strip * count if pitch == 1 else strip // pitch * (count * pitch) + strip % pitch


@inline
def _origin(
    image: tl.tensor,
    filter: tl.tensor,
    pixel: tl.tensor,
    size: tl.tuple,
    side: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    channel = filter
    if side.channels != K.filters:
        channel = filter // K.multiplier
        if K.channels_last:
            # It turns the lanes along the channels. A thread has one filter, so no load widens.
            channel = tl.max_contiguous(channel, (1, K.block))
    return offset(image, channel, pixel, size[0] * size[1], side.channels, K.channels_last)


@inline
def _source_row(sources: tl.tuple, row: tl.tensor, size: tl.tuple, K: tl.constexpr) -> tl.tuple:
    source, kept, column, live = sources
    down = row * size[1] * K.source.pixel
    live &= within(row, size[0])
    values = read_row(source + down, column, size[1], live, K.source)
    if not K.backward:
        values = _activated(values, K.input_activation, K.source.columns)
    elif K.keeps:
        at, grads = read_row(kept + down, column, size[1], live, K.source), values
        values = ()
        for j in tl.static_range(K.source.columns):
            values += (gradient(at[j], grads[j], K.activation),)
    return values


@inline
def _activated(values: tl.tuple, name: tl.constexpr, count: tl.constexpr) -> tl.tuple:
    results = ()
    for j in tl.static_range(count):
        results += (activate(values[j], name),)
    return results


@inline
def _convolve(
    patch: tl.tuple, taps: tl.tuple, start: tl.tensor, i: tl.constexpr, K: tl.constexpr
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
        results += (total,)
    return results


@inline
def _to_input(grads: tl.tuple, inputs: tl.tuple, i: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    results = grads
    if K.input_activation != "":
        results = ()
        for j in tl.static_range(K.columns.targets):
            results += (gradient(inputs[i * K.columns.targets + j], grads[j], K.input_activation),)
    return results


@inline
def _write_merged(
    target: tl.tensor,
    grads: tl.tuple,
    image: tl.tensor,
    block: tl.tensor,
    column: tl.tensor,
    size: tl.tuple,
    live: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Adds up the filters of each input channel."""
    count: tl.constexpr = K.block // K.multiplier
    channel = block * count + tl.arange(0, count)[None, :]
    merged = ()
    for j in tl.static_range(K.columns.targets):
        merged += (tl.sum(tl.reshape(grads[j], (K.tile, count, K.multiplier)), 2),)
    target += offset(image, channel, column, size[0] * size[1], K.target.channels, K.channels_last)
    write_row(target, merged, column, size[1], live & (channel < K.target.channels), K.target)


@inline
def _correlate(
    totals: tl.tuple, patch: tl.tuple, inputs: tl.tuple, i: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """Adds row `i` of the inputs to the gradients of the filter, and its share to the bias's."""
    row = _activated(inputs[i * K.columns.targets :], K.input_activation, K.columns.targets)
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
    if K.sums_bias and i < K.rows.advance:
        for j in tl.static_range(K.columns.advance):
            total += patch[(K.rows.owned + i) * K.source.columns + K.columns.owned + j]
    updated += (total,)
    return updated


@inline
def _write_sums(sums: tl.tensor, totals: tl.tuple, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Returns whether any is not finite. Several share each reduction and its barriers."""
    check = tl.full((K.block, K.group), 0.0, tl.float32)
    for first in tl.static_range(0, K.taps + 1, K.group):
        slot = first + tl.arange(0, K.group)[None, :]
        total = tl.sum(stack(totals, first, K.group, 1), 0)
        tl.store(tl.trans(sums) + slot, total, tl.trans(live) & (slot <= K.taps))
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
    part, items, parts, strips, lanes, chunk_steps, steps = walk
    for tap in loop(0, K.taps):
        total = tl.full((K.tile, K.block), 0.0, tl.float32)
        for item in loop(part, items, parts):
            image, strip, is_lane, phase, first = _item(item, strips, lanes, chunk_steps, K)
            last = tl.minimum(first + chunk_steps, steps)
            own = _position(strip, K.columns.targets, K.columns.pitch)
            for i in loop(first * K.rows.targets, last * K.rows.targets):
                for j in loop(0, K.columns.targets):
                    row, column = phase + i * K.rows.pitch, own + j * K.columns.pitch
                    y, has_y = _output(row, tap // K.columns.taps, grad_size[0], K.rows)
                    x, has_x = _output(column, tap % K.columns.taps, grad_size[1], K.columns)
                    mask = is_lane & (filter < K.filters) & has_y & has_x
                    mask &= (row < size[0]) & (column < size[1])
                    at = _origin(image, filter, y * grad_size[1] + x, grad_size, K.source, K)
                    value = read(grad + at, mask)
                    if K.keeps:
                        value = gradient(read(kept + at, mask), value, K.activation)
                    at = _origin(image, filter, row * size[1] + column, size, K.target, K)
                    total += value * activate(read(input + at, mask), K.input_activation)
        tl.store(sums + tap, tl.sum(total, 0)[None, :], filter < K.filters)


@inline
def _output(index: tl.tensor, tap: tl.tensor, size: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    """The output that reads an input through a tap, and whether there is one."""
    moved = index + axis.padding - tap * axis.dilation
    return moved // axis.stride, (moved % axis.stride == 0) & within(moved, size * axis.stride)
