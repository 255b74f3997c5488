"""What runs a launch: a GPU's driver, or the emulator."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.source import Kernel, Launch

Value = TypeVar("Value")
# Takes the tensors that the kernel reads, then those that it writes, in the order of its arguments.
Runner = Callable[[tuple[Tensor | None, ...], tuple[Tensor | None, ...]], None]


class Runtime(Protocol):
    device: Device

    def spills(self, kernel: Kernel) -> bool:
        """Whether the kernel needs more registers than its cap."""

    def load(self, launch: Launch) -> Runner:
        """Compiles if it must. Safe on any thread."""


def unspilled(choose: Callable[[Device], Launch | None], runtime: Runtime) -> Launch | None:
    """Plans again with a wider margin while the compiler needs more registers than estimated.

    That happens to about one kernel in thirty, and to other ones with each version of NVRTC.
    None if nothing fits.
    """
    for margin in (0, 16, 32, 64, 96):
        launch = choose(runtime.device._replace(register_margin=margin))
        if launch is None or not runtime.spills(launch.kernel):
            return launch
    return None


class lazy(Generic[Value]):
    """`functools.cached_property` without the lock that all instances share before Python 3.12."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make

    def __get__(self, instance: Any, owner: type) -> Value:
        if instance is None:
            raise AttributeError(self._make.__name__)
        return vars(instance).setdefault(self._make.__name__, self._make(instance))


def aligned(tensor: Tensor) -> Tensor:
    """Most kernels copy 16 bytes at a time. Only a view can start off such a boundary."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
