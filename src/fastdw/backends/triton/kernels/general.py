"""Depthwise passes for any geometry: a loop over the taps, straight from memory."""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.images import offset
from fastdw.backends.triton.kernels.language import is_given, loop, program, read, within, write


@triton.jit
def convolve(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    K: tl.constexpr,
) -> None:
    """A tile of (pixels, channels) of the output, or with `K.backward` of the input's gradient."""
    channel = program(batch) % K.blocks * K.block + tl.arange(0, K.block)[None, :]
    lane = program(batch) // K.blocks * K.tile + tl.arange(0, K.tile)[:, None]
    inputs, outputs = height * width, out_height * out_width
    total = tl.full((K.tile, K.block), 0.0, tl.float32)
    if K.backward:
        image, pixel = lane // inputs, lane % inputs
        top, left = pixel // width + K.rows.padding, pixel % width + K.columns.padding
        live = (image < batch) & (channel < K.channels)
        for index in loop(0, K.multiplier * K.rows.taps):
            filter, i = channel * K.multiplier + index // K.rows.taps, index % K.rows.taps
            y = top - i * K.rows.dilation
            has_row = live & (y % K.rows.stride == 0) & within(y, out_height * K.rows.stride)
            for j in loop(0, K.columns.taps):
                x = left - j * K.columns.dilation
                mask = (x % K.columns.stride == 0) & within(x, out_width * K.columns.stride)
                at = y // K.rows.stride * out_width + x // K.columns.stride
                at = offset(image, filter, at, outputs, K.filters, K.channels_last)
                tap = weight + (filter * K.rows.taps + i) * K.columns.taps + j
                total += read(source + at, has_row & mask) * read(tap, channel < K.channels)
        write(
            target + offset(image, channel, pixel, inputs, K.channels, K.channels_last), total, live
        )
    else:
        image, pixel = lane // outputs, lane % outputs
        top = pixel // out_width * K.rows.stride - K.rows.padding
        left = pixel % out_width * K.columns.stride - K.columns.padding
        live = (image < batch) & (channel < K.filters)
        total += read(bias + channel, (channel < K.filters) & is_given(bias))
        # The start is zero, but hidden: AMD's compiler would unroll 9x9 taps whole, and spill.
        for i in loop(tl.minimum(batch, 0), K.rows.taps):
            y = top + i * K.rows.dilation
            has_row = live & within(y, height)
            for j in loop(0, K.columns.taps):
                x = left + j * K.columns.dilation
                at = y * width + x
                at = offset(image, channel // K.multiplier, at, inputs, K.channels, K.channels_last)
                tap = weight + (channel * K.rows.taps + i) * K.columns.taps + j
                total += read(source + at, has_row & within(x, width)) * read(
                    tap, channel < K.filters
                )
        write(
            target + offset(image, channel, pixel, outputs, K.filters, K.channels_last), total, live
        )


@triton.jit
def correlate(
    grad: tl.tensor,
    input: tl.tensor,
    sums: tl.tensor,  # (parts, filters, taps + 1), with the bias last.
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    """One part of one tap's gradient, for a block of filters."""
    taps: tl.constexpr = K.rows.taps * K.columns.taps
    tap, rest = program(batch) % (taps + 1), program(batch) // (taps + 1)
    filter, part = rest % K.blocks * K.block + tl.arange(0, K.block)[None, :], rest // K.blocks
    outputs = out_height * out_width
    total = tl.full((K.tile, K.block), 0.0, tl.float32)
    for first in loop(part * K.tile, batch * outputs, parts * K.tile):
        lane = first + tl.arange(0, K.tile)[:, None]
        image, pixel = lane // outputs, lane % outputs
        y = pixel // out_width * K.rows.stride - K.rows.padding
        x = pixel % out_width * K.columns.stride - K.columns.padding
        y += tap // K.columns.taps * K.rows.dilation
        x += tap % K.columns.taps * K.columns.dilation
        live = (image < batch) & (filter < K.filters)
        factor = read(
            grad + offset(image, filter, pixel, outputs, K.filters, K.channels_last), live
        )
        channel = filter // K.multiplier
        at = offset(image, channel, y * width + x, height * width, K.channels, K.channels_last)
        value = read(input + at, live & within(y, height) & within(x, width))
        total += factor * tl.where(tap == taps, 1.0, value)
    sums += (part * K.filters + filter) * (taps + 1) + tap
    tl.store(sums, tl.sum(total, 0)[None, :], filter < K.filters)
