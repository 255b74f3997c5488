"""DO-Conv's composition of W and D, and its gradients.

Each channel has a matrix E = D + identity, of (taps, depth), that all of its copies share.
"""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.language import inline, loop, program, read, write


@inline
def factor(
    D: tl.tensor, channel: tl.tensor, tap: tl.tensor, s: tl.tensor, mask: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """An entry of E, formed in fp32."""
    is_one = (s % K.taps == tap) & (s < K.depth // K.taps * K.taps)
    return read(D + (channel * K.taps + tap) * K.depth + s, mask) + tl.where(is_one, 1.0, 0.0)


@inline
def _rows(
    channel: tl.tensor, copy: tl.tensor, copies: tl.tensor, inputs: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Where a row of W starts, where that of the weight does, and the step between its taps."""
    output, entry = channel // inputs * copies + copy, channel % inputs
    row = output * inputs + entry
    if K.channels_last:
        start, step = output * inputs * K.taps + entry, inputs
    else:
        start, step = row * K.taps, 1
    return row * K.depth, start, step


@triton.jit
def apply(
    source: tl.tensor,
    D: tl.tensor,
    target: tl.tensor,
    channels: tl.tensor,
    copies: tl.tensor,
    inputs: tl.tensor,  # The channels of one group.
    K: tl.constexpr,
) -> None:
    """The weight from W, or with `K.backward` W's gradient from the weight's."""
    length: tl.constexpr = K.depth if K.backward else K.taps
    channel, copy, index = _tile(channels, length, K)
    in_W, in_weight, step = _rows(channel, copy, copies, inputs, K)
    has_row, has_entry = (
        (channel < channels) & (copy < copies),
        (channel < channels) & (index < length),
    )
    total = tl.full((K.copies, K.block, K.span), 0.0, tl.float32)
    if K.backward:
        for tap in loop(0, K.taps):
            value = read(source + in_weight + tap * step, has_row)
            total += factor(D, channel, tap, index, has_entry, K) * value
        write(target + in_W + index, total, has_row & has_entry)
    else:
        for s in loop(0, K.depth):
            total += factor(D, channel, index, s, has_entry, K) * read(source + in_W + s, has_row)
        write(target + in_weight + index * step, total, has_row & has_entry)


@triton.jit
def correlate(
    grad: tl.tensor,
    W: tl.tensor,
    grad_D: tl.tensor,
    channels: tl.tensor,
    copies: tl.tensor,
    inputs: tl.tensor,
    K: tl.constexpr,
) -> None:
    """D's gradient. One program adds up all the copies, so their order is fixed."""
    channel, copy, index = _tile(channels, K.taps * K.depth, K)
    live = (channel < channels) & (index < K.taps * K.depth)
    total = tl.full((K.copies, K.block, K.span), 0.0, tl.float32)
    for first in loop(0, copies, K.copies):
        in_W, in_weight, step = _rows(channel, first + copy, copies, inputs, K)
        mask = live & (first + copy < copies)
        value = read(grad + in_weight + index // K.depth * step, mask)
        total += value * read(W + in_W + index % K.depth, mask)
    write(grad_D + channel * (K.taps * K.depth) + index, tl.sum(total, 0)[None, :, :], live)


@inline
def _tile(channels: tl.tensor, length: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    """This program's channels, copies and indices below `length`, each along an axis."""
    spans, blocks = (length + K.span - 1) // K.span, (channels + (K.block - 1)) // K.block
    rest = program(channels) // spans
    index = program(channels) % spans * K.span + tl.arange(0, K.span)[None, None, :]
    channel = rest % blocks * K.block + tl.arange(0, K.block)[None, :, None]
    return channel, rest // blocks * K.copies + tl.arange(0, K.copies)[:, None, None], index
