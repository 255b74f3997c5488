"""What the layers ask of those that they are made from."""

from torch import nn


def check_plain(name: str, layer: nn.Module, *kinds: type[nn.Module]) -> None:
    """Only tensors and settings are copied, so whatever a subclass adds would be lost."""
    found, wanted = type(layer).__name__, kinds[0].__name__
    if not isinstance(layer, kinds):
        raise TypeError(f"{name} is a {found}, but must be a {wanted}")
    if all(type(layer).forward is not kind.forward for kind in kinds):
        raise TypeError(f"{name} is a {found} with its own forward, but must be a plain {wanted}")
