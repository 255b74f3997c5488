"""Says what a step of a chain does, where that is certain."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _module

from fastdw.do import MOST_TAPS_ON_THE_FLY
from fastdw.nn import DepthwiseConv1d, DepthwiseConv2d, DOConv1d, DOConv2d, SeparableConv2d
from fastdw.norm.functional import is_unhooked

# An activation's kind is its name. None is anything else, which is simply called.
DEPTHWISE, DENSE, NORM = "depthwise", "dense", "norm"
DO = "do"  # A DO-Conv layer. To the runner, a small depthwise one is DEPTHWISE.
NORM_ACT = "norm_act"  # BatchNorm, and then its children `drop` and `act`.
SEQUENCE = "sequence"  # Calls its children in turn.
MEMBERS = "members"  # Calls the attributes in its `_fastdw_members` in turn.
SEPARABLE = "separable"
NOTHING = "nothing"
JOIN = "join"

Kinds = list[Any]  # Of the steps in a list, and then None.
Advance = tuple[Tensor, int]  # The value, and the first step that is still to run.

# A step may also be a word: an activation's name, with an underscore if in place, or one of these
# sums of the chain's value, x, and the residual, r.
JOINS = ("x+r", "r+x", "x+=r")

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "gelu": nn.GELU,
}
CONV2D_SAME = "timm.layers.conv2d_same.Conv2dSame"
_WORD, _DROPOUT, _DROP_PATH = "word", "dropout", "drop_path"
_EXACT: dict[type, str] = {
    str: _WORD,
    DepthwiseConv1d: DEPTHWISE,
    DepthwiseConv2d: DEPTHWISE,
    DOConv1d: DO,
    DOConv2d: DO,
    SeparableConv2d: SEPARABLE,
    nn.Conv1d: DENSE,
    nn.Conv2d: DENSE,
    nn.BatchNorm1d: NORM,
    nn.BatchNorm2d: NORM,
    **{cls: name for name, cls in ACTIVATIONS.items()},
    nn.Identity: NOTHING,
    nn.Dropout: _DROPOUT,
    nn.Dropout1d: _DROPOUT,
    nn.Dropout2d: _DROPOUT,
}
# By name, so that neither library has to be imported.
_NAMED = {
    "timm.layers.norm_act.BatchNormAct2d": NORM_ACT,
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.drop.DropPath": _DROP_PATH,
    "torchvision.ops.stochastic_depth.StochasticDepth": _DROPOUT,
}
_known: dict[type, tuple[str | None, Any, Any]] = {
    cls: (kind, cls, getattr(cls, "forward", None)) for cls, kind in _EXACT.items()
}


class LeadingReLU(nn.ReLU):
    """A ReLU whose input is known not to be overwritten before the backward pass."""

    _fastdw_original, _fastdw_kind = nn.ReLU, "relu"


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def keeps(cls: type, base: type, *methods: str) -> bool:
    """Whether `cls` is `base`, or a subclass that is called as it is and leaves these alone."""
    return issubclass(cls, base) and all(
        getattr(cls, name) is getattr(base, name) for name in ("__call__", "_call_impl", *methods)
    )


def class_kind(cls: Any) -> str | None:
    """None too once someone has patched the `forward` that the class had when first seen."""
    if cls not in _known:
        if "_fastdw_kind" in vars(cls):
            kind = cls._fastdw_kind
        elif keeps(cls, nn.Sequential, "forward", "__iter__"):
            kind = SEQUENCE
        else:
            kind = _NAMED.get(full_name(cls))
        owner = vars(cls).get("_fastdw_original", cls)
        _known[cls] = kind, owner, kind and owner.forward
    kind, owner, forward = _known[cls]
    return kind if not forward or owner.forward is forward else None


# What `torch.compiler.assume_constant_result` does, without its import of the whole compiler.
class_kind._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kind_of(step: Any) -> str | None:
    """As things stand now: hooks, modes and settings may all change between calls."""
    kind = class_kind(type(step))
    if kind is None:
        return None
    if kind == _WORD:
        return JOIN if step in JOINS else step.rstrip("_")
    if not is_unhooked(step) or step._compiled_call_impl is not None:
        return None
    if kind == DO:
        is_small = 1 < math.prod(step.kernel_size) <= MOST_TAPS_ON_THE_FLY
        return DEPTHWISE if step.groups == step.in_channels > 1 and is_small else None
    if kind == _DROPOUT:
        return NOTHING if step.p == 0 or not step.training else None
    if kind == _DROP_PATH:
        return NOTHING if step.drop_prob == 0 or not step.training else None
    if kind == "relu6" and (step.min_val != 0 or step.max_val != 6):
        return None
    if kind == "gelu" and step.__dict__.get("approximate", "none") != "none":
        return None
    return kind


def is_in_place(activation: Any) -> bool:
    if isinstance(activation, str):
        return activation.endswith("_")
    return activation.__dict__.get("inplace", False)


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )
