"""The activations that kernels can fuse."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from fastdw.errors import ArgumentError

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "gelu": functional.gelu,
}
# The numbers that kernels know them by.
CODES: dict[str | None, int] = {name: code for code, name in enumerate((None, *FUNCTIONS))}


def checked(argument: str, name: object) -> str | None:
    if name is None or (isinstance(name, str) and name in FUNCTIONS):
        return name
    raise ArgumentError(
        f"{argument} is {name!r}, but must be None or one of {', '.join(FUNCTIONS)}"
    )
