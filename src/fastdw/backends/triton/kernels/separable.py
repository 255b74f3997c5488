"""The depthwise and the pointwise step in one kernel, for 16-bit channels_last.

A tile of (pixels, channels) of the intermediate is computed from shifted loads, most of which hit
L1, and goes from registers to the matrix units.
"""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.activation import activate, gradient
from fastdw.backends.triton.kernels.language import (
    divide,
    dot,
    fetch,
    inline,
    is_given,
    loop,
    narrow,
    program,
    read,
    within,
    write,
)


@triton.jit
def tabulate(weight: tl.tensor, bias: tl.tensor, table: tl.tensor, K: tl.constexpr) -> None:
    """Writes `table`: fp32 (taps + 1, K.padded), with the bias last. A tap loads as a vector."""
    taps: tl.constexpr = K.rows.taps * K.columns.taps
    tap = tl.program_id(0) // K.blocks
    channel = tl.program_id(0) % K.blocks * K.block + tl.arange(0, K.block)
    live = channel < K.channels
    value = read(weight + channel * taps + tap, live & (tap < taps))
    value += read(bias + channel, live & (tap == taps) & is_given(bias))
    tl.store(table + tap * K.padded + channel, value)


@inline
def _depthwise(
    input: tl.tensor,
    table: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    sizes: tl.tuple,
    K: tl.constexpr,
) -> tl.tensor:
    """The intermediate before its activation. Pixels are counted through the batch."""
    pixels, height, width, out_height, out_width = sizes
    line, column = divide(pixel, out_width)
    image, row = divide(line, out_height)
    top, left = row * K.rows.stride - K.rows.padding, column * K.columns.stride - K.columns.padding
    input += ((image * height + top) * width + left) * K.channels + channel
    live = (pixel < pixels) & (channel < K.channels)
    total = tl.load(table + K.rows.taps * K.columns.taps * K.padded + channel)
    total = tl.broadcast_to(total, (K.tile, K.block))
    # A loop of one turn makes Triton rearrange the sum for the matrix units, and not every load.
    for _ in loop(0, tl.minimum(pixels, 1)):
        for i in tl.static_range(K.rows.taps):
            pointers = input + i * K.rows.dilation * width * K.channels
            has_row = live & within(top + i * K.rows.dilation, height)
            for j in tl.static_range(K.columns.taps):
                mask = has_row & within(left + j * K.columns.dilation, width)
                value = read(pointers + j * K.columns.dilation * K.channels, mask)
                tap = tl.load(table + (i * K.columns.taps + j) * K.padded + channel)
                total += activate(value, K.input_activation) * tap
    return total


@triton.jit
def forward(
    input: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    kept: tl.tensor,
    output: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    K: tl.constexpr,
) -> None:
    """All outputs of a tile of pixels."""
    sizes = (pixels, height, width, out_height, out_width)
    pixel = program(pixels) * K.tile + tl.arange(0, K.tile)[:, None]
    out = tl.arange(0, K.span)[None, :]
    total = tl.full((K.tile, K.span), 0.0, tl.float32)
    for first in loop(0, K.padded, K.block):
        channel = first + tl.arange(0, K.block)
        mask = (channel < K.channels)[:, None] & (out < K.outputs)
        matrix = fetch(weight + out * K.channels + channel[:, None], mask)
        middle = _depthwise(input, table, pixel, channel[None, :], sizes, K)
        total = dot(narrow(activate(middle, K.depthwise_activation), matrix.dtype), matrix, total)

    at, live = pixel * K.outputs + out, (pixel < pixels) & (out < K.outputs)
    total += read(bias + out, (out < K.outputs) & is_given(bias))
    if K.residual:
        total += read(residual + at, live)
    if K.keeps:
        write(kept + at, total, live)
    write(output + at, activate(total, K.activation), live)


@triton.jit
def backward(
    grad: tl.tensor,
    input: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    grad_middle: tl.tensor,  # Before the intermediate's activation.
    sums: tl.tensor,  # (parts, outputs x channels + 1): the gradient of `weight`.
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Both gradients of the pointwise step for a block of channels. It stores no intermediate."""
    sizes = (pixels, height, width, out_height, out_width)
    part = program(pixels) // K.blocks
    channel = program(pixels) % K.blocks * K.block + tl.arange(0, K.block)[None, :]
    out = tl.arange(0, K.span)
    entry = out[:, None] * K.channels + channel
    has_entry = (out < K.outputs)[:, None] & (channel < K.channels)
    matrix = fetch(weight + entry, has_entry)
    total = tl.full((K.span, K.block), 0.0, tl.float32)
    for tile in loop(part, (pixels + (K.tile - 1)) // K.tile, parts):
        pixel = tile * K.tile + tl.arange(0, K.tile)[:, None]
        mask = (pixel < pixels) & (out < K.outputs)[None, :]
        grads = fetch(grad + pixel * K.outputs + out[None, :], mask)
        middle = _depthwise(input, table, pixel, channel, sizes, K)
        total = dot(
            tl.trans(grads), narrow(activate(middle, K.depthwise_activation), matrix.dtype), total
        )
        back = dot(grads, matrix, tl.full((K.tile, K.block), 0.0, tl.float32))
        write(
            grad_middle + pixel * K.channels + channel,
            gradient(middle, back, K.depthwise_activation),
            (pixel < pixels) & (channel < K.channels),
        )
    tl.store(sums + part * (K.outputs * K.channels + 1) + entry, total, has_entry)
