"""Copies a model, with torch's own layers in place of fastdw's."""

import copy
from typing import Any

from torch import Tensor, nn

from fastdw.convert import classes
from fastdw.convert.accelerating import Model, check_model
from fastdw.nn import SeparableConv2d
from fastdw.nn.mlpconv import MLPConv2d


def fold(model: nn.Module) -> nn.Module:
    """A copy made of plain torch layers. It undoes `accelerate`, and the argument is not touched.

    DO-Conv and ACNet layers become one convolution each, which gives their eval-mode output.
    """
    check_model(model)
    model = copied(model)
    for module in reversed([*model.modules()]):
        cls = classes.original(classes.class_of(module))
        if cls in (SeparableConv2d, MLPConv2d):
            cls = nn.Sequential
        if cls is not classes.class_of(module):
            classes.set_class(module, cls)
    return model


def copied(model: Model) -> Model:
    """`deepcopy` refuses the computed weights that pruning and `weight_norm` leave on a layer."""
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, memo)
