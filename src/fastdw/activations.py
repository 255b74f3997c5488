"""The activations that kernels can fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from fastdw.errors import ArgumentError

_ATEN: Any = torch.ops.aten

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "gelu": functional.gelu,
}
# The numbers that kernels know them by.
CODES: dict[str | None, int] = {name: code for code, name in enumerate((None, *FUNCTIONS))}
IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    name: _ATEN.gelu_.default if name == "gelu" else partial(function, inplace=True)
    for name, function in FUNCTIONS.items()
}
# Their gradient is the same at their output as at their input.
CLAMPS = ("relu", "relu6")


def gradient(name: str, at: Tensor, grad: Tensor) -> Tensor:
    """The gradient of an activation's input `at`, given that of its output. Differentiable."""
    if name == "relu":
        return _ATEN.threshold_backward.default(grad, at, 0)
    if name == "relu6":
        return _ATEN.hardtanh_backward.default(grad, at, 0, 6)
    if name == "silu" and (torch.is_grad_enabled() or forward_ad._current_level >= 0):
        gate = at.sigmoid()  # Torch's own `silu_backward` has no derivative.
        return grad * gate * (1 + at * (1 - gate))
    return getattr(_ATEN, f"{name}_backward").default(grad, at)


def checked(argument: str, name: object) -> str | None:
    if name is None or (isinstance(name, str) and name in FUNCTIONS):
        return name
    raise ArgumentError(
        f"{argument} is {name!r}, but must be None or one of {', '.join(FUNCTIONS)}"
    )
