"""Makes Triton's interpreter faster, without changing what it computes.

It spends most of its time on the types of operands, which it works out anew for each operation.
"""

import dataclasses
import math
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter

_semantic, _builder = interpreter.interpreter_semantic, interpreter.interpreter_builder
_promote, _broadcast = _semantic.binary_op_type_checking_impl, _semantic.broadcast_impl_value
_find_numpy_type = interpreter._get_np_dtype
_blocks, _numpy_types = {}, {}
_NEVER_PROMOTED = {"fp32", "int1", "int32", "uint32", "int64"}


@cache
def _shape(sizes):
    return tl.tuple([tl.constexpr(size) for size in sizes]), tl.constexpr(math.prod(sizes))


def _sizes(type):
    if not hasattr(type, "sizes"):
        type.sizes = tuple(map(int, type.shape)) if type.is_block() else ()
    return type.sizes


def _new_tensor(self, handle, type):
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.shape, self.numel = _shape(_sizes(type))


def _block(element, sizes):
    key = element.name, sizes  # A pointer's type has no hash.
    if key not in _blocks:
        _blocks[key] = tl.block_type(element, list(sizes))
    return _blocks[key]


def _with_element(self, element):
    return _block(element, _sizes(self))


def _to_ir(self, _):
    return self  # It has the same shape and elements as what the interpreter would make of it.


def _numpy_type(type):
    if type.name not in _numpy_types:
        _numpy_types[type.name] = _find_numpy_type(type)
    return _numpy_types[type.name]


def _are_alike(left, right):
    tensors = isinstance(left, tl.tensor) and isinstance(right, tl.tensor)
    return tensors and left.shape is right.shape


def _promoted(left, right, *arguments, **keywords):
    if _are_alike(left, right) and left.dtype.name == right.dtype.name in _NEVER_PROMOTED:
        return left, right
    return _promote(left, right, *arguments, **keywords)


def _broadcasted(left, right):
    """As Triton does it, for tiles of one rank."""
    if _are_alike(left, right):
        return left, right
    shapes = _sizes(left.type), _sizes(right.type)
    if len(shapes[0]) != len(shapes[1]):
        return _broadcast(left, right)
    sizes = tuple(map(max, *shapes))  # numpy refuses sizes that do not broadcast.
    return tuple(
        tile
        if shape == sizes
        else tl.tensor(_builder.create_broadcast(tile.handle, sizes), _block(tile.dtype, sizes))
        for tile, shape in zip((left, right), shapes, strict=True)
    )


@contextmanager
def hastened():
    patches = [
        # Only its debug mode reads the results of the overflow checks.
        (_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)),
        (tl.tensor, "__init__", _new_tensor),
        (tl.block_type, "with_element_ty", _with_element),
        (tl.block_type, "to_ir", _to_ir),
        (_semantic, "binary_op_type_checking_impl", _promoted),
        (_semantic, "broadcast_impl_value", _broadcasted),
        (interpreter, "_get_np_dtype", _numpy_type),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
