"""Gives a model's convolutions the extra training parameters of DO-Conv or ACNet."""

import dis
import math
import warnings
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastdw.convert import classes
from fastdw.convert.accelerating import CONVOLUTIONS, Model, check_model, own_layers
from fastdw.convert.replacing import become
from fastdw.errors import ArgumentError
from fastdw.nn.acnet import ACBlock
from fastdw.nn.do import DOConv1d, DOConv2d
from fastdw.norm.functional import is_unhooked

METHODS = ("do", "acb")


def overparameterize(model: Model, method: str) -> Model:
    """Turns each spatial convolution into a DO-Conv layer ("do") or an `ACBlock` ("acb").

    It works in place and returns the model, whose eval-mode outputs stay the same. The layers get
    new parameters, so make the optimizer afterwards. `fold` goes back. 1x1 layers have nothing to
    gain and stay as they are; one warning names any other layer that is left alone, and why.
    """
    check_model(model)
    if method not in METHODS:
        raise ArgumentError(f"method is {method!r}, but must be 'do' or 'acb'")
    layers = own_layers(model)
    owners = Counter(id(each) for layer in model.modules() for each in layer.parameters(False))
    read = _read_from_outside(model) if method == "acb" else set()
    left = defaultdict(list)
    made: dict[nn.Module, nn.Module] = {}
    layers.append(("", model))
    for (name, layer), (_, following) in pairwise(layers):
        if not isinstance(layer, nn.modules.conv._ConvNd) or math.prod(layer.kernel_size) == 1:
            continue
        if reason := _why_not(layer, owners) or (method == "acb" and _why_no_block(layer, read)):
            left[reason].append(name or "the model itself")
        elif method == "acb":
            made[layer] = _block(layer, following)
        else:
            made[layer] = (DOConv1d if isinstance(layer, nn.Conv1d) else DOConv2d).from_conv(layer)
    if left:  # Before any change, because a warning may be raised.
        warnings.warn(_message(left), stacklevel=2)
    for layer, new in made.items():
        become(layer, new)
    return model


def _why_not(conv: Any, owners: Counter[int]) -> str | None:
    cls = classes.original(classes.class_of(conv))
    if cls not in CONVOLUTIONS:
        return f"{cls.__name__} is not a plain Conv1d or Conv2d"
    if parametrize.is_parametrized(conv) or type(conv.weight) is not nn.Parameter:
        return "the weight is parametrised, pruned or of a special type"
    if not is_unhooked(conv):
        return "hooks or a replaced forward may rely on the layer's type"
    if conv._modules or conv._buffers or len(conv._parameters) > 2:
        return "it holds more than a weight and a bias"
    if any(owners[id(each)] > 1 for each in conv.parameters()):
        return "a parameter is tied to another layer's"
    return None


def _why_no_block(conv: Any, read: set[nn.Module]) -> str | None:
    if len(conv.kernel_size) != 2 or 1 in conv.kernel_size:
        return "an ACBlock needs a filter with two axes"
    if any(taps % 2 == 0 for taps in conv.kernel_size):
        return "an ACBlock needs an odd kernel"
    if conv in read:
        return "the model reads the weight or bias itself, and an ACBlock has neither"
    return None


def _block(conv: Any, following: nn.Module) -> ACBlock:
    """A BatchNorm after the convolution stays: the model might also read what lies between them.

    Where the next layer knows the statistics of the output, the block starts from those. It is
    then close to the identity in training too, and that layer's statistics stay valid.
    """
    norm: Any = None
    mean = following.running_mean if isinstance(following, nn.BatchNorm2d) else None
    if mean is not None and (len(mean), mean.device) == (conv.out_channels, conv.weight.device):
        norm = nn.BatchNorm2d(conv.out_channels, device=mean.device, dtype=mean.dtype)
        with torch.no_grad():
            norm.bias.copy_(norm.running_mean.copy_(mean))
            variance = norm.running_var.copy_(following.running_var)
            norm.weight.copy_((variance.double() + norm.eps).sqrt())
        norm.requires_grad_(conv.weight.requires_grad).train(conv.training and following.training)
    return ACBlock.from_conv(conv, norm)


def _read_from_outside(model: nn.Module) -> set[nn.Module]:
    """The layers whose parameters the forward methods above them name, as in `self.conv.weight`."""
    return {
        layer
        for parent in model.modules()
        if (names := _names_read(classes.original(classes.class_of(parent))))
        for path, layer in parent.named_modules(remove_duplicate=False)
        if path.rpartition(".")[2] in names or (path[-1:].isdigit() and "" in names)
    }


@lru_cache(maxsize=256)
def _names_read(cls: type) -> set[str]:
    """An empty name stands for an item, as in `self.stem[0].weight`."""
    return {
        first.argval if first.opname == "LOAD_ATTR" else ""
        for name, function in classes.methods(cls)
        if "forward" in name
        for first, second in pairwise(dis.get_instructions(function))
        if second.opname == "LOAD_ATTR" and second.argval in ("weight", "bias")
        if first.opname in ("LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP")
    }


def _message(left: dict[str, list[str]]) -> str:
    lines = [f"  {reason}: {', '.join(names)}" for reason, names in left.items()]
    return "\n".join(["overparameterize left these layers as they were", *lines])
