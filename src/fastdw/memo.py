"""Remembers what was worked out for a call, so that the next one like it costs a microsecond."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
VARIANTS = 32  # Of one key and input shape: weights, layouts, dtypes, training and inference.
_dispatch_modes = torch._C._len_torch_dispatch_stack


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors are like these in everything but their contents.

    It is torch's own guard for compiled graphs: type, dtype, device, shape, strides,
    `requires_grad`, and the dispatch keys of the tensor and of this thread. The last tell apart
    autocast, inference mode, tracers and `torch.func`. They miss some dispatch modes, so nothing
    passes under one.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda *others: not _dispatch_modes() and check(*others)


class Memo(Generic[Value]):
    """Finds values by a key and by tensors that pass a `guard`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, tuple[tuple[Any, Value], ...]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def may_hold(self, key: Hashable, tensors: Sequence[Tensor]) -> bool:
        """False if `get` cannot find these tensors, in any dtype."""
        return (key, len(tensors), tensors[0].shape) in self._entries

    def get(self, key: Hashable, tensors: Sequence[Tensor]) -> Value | None:
        for matches, value in self._entries.get((key, len(tensors), tensors[0].shape), ()):
            if matches(*tensors):
                return value
        return None

    def put(self, key: Hashable, tensors: Sequence[Tensor], value: Value) -> Value:
        key = (key, len(tensors), tensors[0].shape)
        others = self._entries.get(key, ())[: VARIANTS - 1]
        if len(self._entries) >= self._capacity:
            self.clear()
        self._entries[key] = ((guard(tensors), value), *others)
        return value

    def clear(self) -> None:
        self._entries.clear()
