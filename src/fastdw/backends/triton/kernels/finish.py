"""Adds the partial sums of a backward pass in a fixed order."""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.language import is_given, loop, program, write


@triton.jit
def finish(
    sums: tl.tensor,  # (parts, filters, taps + 1), with the bias last.
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    parts: tl.tensor,
    columns: tl.tensor,
    taps: tl.tensor,
    K: tl.constexpr,
) -> None:
    column = program(columns) * K.columns + tl.arange(0, K.columns)
    total = tl.full((K.rows, K.columns), 0.0, tl.float32)
    for first in loop(0, parts, K.rows):
        part = first + tl.arange(0, K.rows)[:, None]
        mask = (part < parts) & (column < columns)[None, :]
        total += tl.load(sums + part * columns + column[None, :], mask, 0.0)
    result = tl.sum(total, 0)
    filter, tap = column // (taps + 1), column % (taps + 1)
    live = column < columns
    write(grad_weight + filter * taps + tap, result, live & (tap < taps) & is_given(grad_weight))
    write(grad_bias + filter, result, live & (tap == taps) & is_given(grad_bias))
