"""What the kernels need of Triton, in a form that its interpreter also gets right."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_EMULATES_BF16 = tl.constexpr(INTERPRETED)


def _interpreted_loop(*bounds: Any, num_stages: int = 1) -> Iterator[int]:
    """Triton 3.6 cannot make an index of a run-time value under numpy 2.4."""
    yield from range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


loop: Any = _interpreted_loop if INTERPRETED else tl.range
# The interpreter takes milliseconds to enter a `jit` function, and runs a plain one just as well.
inline: Any = (lambda function: function) if INTERPRETED else triton.jit


@inline
def program(size: tl.tensor) -> tl.tensor:
    """This program's number, as wide as the sizes are."""
    return tl.program_id(0).to(size.dtype)


@inline
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@inline
def _unsigned(index: tl.tensor) -> tl.tensor:
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32, bitcast=True)


@inline
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """In one comparison, to which a negative index is a huge one."""
    return _unsigned(index) < size


@inline
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The quotient and remainder of numbers that are not negative, in half the instructions."""
    quotient = (_unsigned(index) // _unsigned(size)).to(size.dtype)
    return quotient, index - quotient * size


@inline
def widen(values: tl.tensor) -> tl.tensor:
    if _EMULATES_BF16 and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@inline
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest even. The interpreter's own cast to bf16 truncates."""
    if _EMULATES_BF16 and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded


@inline
def fetch(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads zeros where `mask` is false, as the interpreter does far sooner when not told to."""
    return tl.load(pointers, mask) if _EMULATES_BF16 else tl.load(pointers, mask, 0.0)


@inline
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(fetch(pointers, mask))


@inline
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@inline
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. On a GPU, fp32 operands may be cut to TF32."""
    if _EMULATES_BF16:
        total = tl.dot(widen(left), widen(right), total)
    else:
        total = tl.dot(left, right, total)
    return total


@inline
def any_not_finite(values: tl.tensor) -> tl.tensor:
    return tl.sum(values * 0.0) != 0.0
