"""Turns one layer into another."""

from torch import nn


def become(layer: nn.Module, other: nn.Module) -> None:
    """Gives `layer` the class and state of `other`. It keeps its hooks, and every reference to it.

    Setting an attribute of its parent would miss a second parent, a plain list, and the root.
    """
    hooks = {name: value for name, value in vars(layer).items() if name in _HOOKS}
    layer.__class__ = type(other)
    layer.__dict__ = vars(other) | hooks


_HOOKS = {name for name in vars(nn.Module()) if "hook" in name}
