"""The operators' arguments, to and from a list of weights, a `Window` and `Options`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fastdw.problem import PLAIN, Factors, Options, Window

library = torch.library.Library("fastdw", "DEF")

WEIGHTS = {
    "depthwise_conv": ("weight",),
    "separable_conv": ("depthwise_weight", "pointwise_weight"),
}
_WINDOW = "int[] stride=[1], int[] padding=[0], int[] dilation=[1], int[] padding_end=[]"
_OPTIONS = {
    "depthwise_conv": ("input_activation", "activation", "D", "kernel_size"),
    "separable_conv": (*Options._fields, "kernel_size"),
}
_TENSORS = ("depthwise_bias", "D", "residual")  # In the order of `Options.extras`.


def arguments(
    weights: Sequence[Tensor], options: Options
) -> tuple[str, Sequence[Tensor], dict[str, Any]]:
    """An operator's name, its weights, and by name the options that are given."""
    count = len(weights) - len(options.extras)
    name = "depthwise_conv" if count == 1 else "separable_conv"
    if options == PLAIN:
        return name, weights, {}
    given = {key: getattr(options, key) for key in _OPTIONS[name] if key not in _TENSORS}
    named = {key: value for key, value in given.items() if value}
    return name, weights[:count], named | dict(zip(options.extras, weights[count:], strict=True))


def gather(weights: Sequence[Any], given: dict[str, Any]) -> tuple[tuple[Any, ...], Options]:
    """The whole list of weights and the options, from a call's arguments by name."""
    extras = [given[key] for key in _TENSORS if given.get(key) is not None]
    options = Options(
        given.get("input_activation"),
        given.get("depthwise_bias") is not None,
        given.get("depthwise_activation"),
        given.get("residual") is not None,
        given.get("activation"),
        None if given.get("D") is None else Factors(tuple(given.get("kernel_size", ()))),
    )
    return (*weights, *extras), options


def define_convolution(
    name: str,
    suffix: str,
    leading: Sequence[str],
    trailing: str,
    returns: str,
    kernels: dict[str, Callable[..., Any]],
    has_options: bool = True,
) -> None:
    """Defines an operator whose kernels take (*leading, weights, trailing, window, options)."""
    weights, names = WEIGHTS[name], _OPTIONS[name] * has_options
    declared = [
        *leading,
        *(f"Tensor {weight}" for weight in weights),
        trailing,
        _WINDOW,
        *map(_declaration, names),
    ]
    start, end = len(leading), len(leading) + len(weights)
    tail = end + 1 + len(Window._fields)

    def adapt(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The dispatcher leaves out trailing arguments that have their default value.
        option = args[end] if len(args) > end else None
        window = Window(*map(tuple, args[end + 1 : tail]))
        tensors, options = args[start:end], PLAIN
        if len(args) > tail:
            tensors, options = gather(tensors, dict(zip(names, args[tail:], strict=False)))
        return kernel(*args[:start], tensors, option, window, options, *kwargs.values())

    adapted: Any = {key: partial(adapt, kernel) for key, kernel in kernels.items()}
    define(name + suffix, f"({', '.join(declared)}) -> {returns}", adapted)


def _declaration(option: str) -> str:
    if option == "kernel_size":
        return "int[] kernel_size=[]"
    return f"{'Tensor' if option in _TENSORS else 'str'}? {option}=None"


def define(name: str, signature: str, kernels: dict[str, Callable[..., Any]]) -> None:
    """Defines an operator. Its kernels go by dispatch key, or by "fake" and "flops"."""
    library.define(
        name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    for key, kernel in kernels.items():
        if key == "fake":
            torch.library.register_fake(f"fastdw::{name}", kernel, lib=library)
        elif key == "flops":
            register_flop_formula(getattr(torch.ops.fastdw, name))(kernel)
        else:
            library.impl(name, kernel, key)
