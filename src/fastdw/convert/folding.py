"""Copies a model, with torch's own layers in place of fastdw's."""

import copy
import operator
from collections import OrderedDict
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from fastdw.convert import classes, kinds
from fastdw.convert.accelerating import Model, check_model
from fastdw.convert.replacing import become
from fastdw.nn.acnet import ACBlock
from fastdw.nn.conv_bn_act import ConvBNAct2d
from fastdw.nn.do import DOConv1d, DOConv2d
from fastdw.nn.mlpconv import MLPConv2d
from fastdw.nn.separable import SeparableConv2d


def fold(model: nn.Module) -> nn.Module:
    """A copy made of plain torch layers. It undoes `accelerate`, and the argument is not touched.

    DO-Conv and ACNet layers become one convolution each, which gives their eval-mode output.
    Every other layer keeps its function and its keys.
    """
    check_model(model)
    model = copied(model)
    called_freely = {model} | {
        child
        for parent in model.modules()
        if kinds.class_kind(type(parent)) != kinds.SEQUENCE
        for child in parent.children()
    }
    layers: list[Any] = [*model.modules()]
    for layer in reversed(layers):
        cls = classes.original(classes.class_of(layer))
        if any(kinds.keeps(cls, ours, "forward") for ours in (ACBlock, DOConv1d, DOConv2d)):
            _settle_weights(layer)
            become(layer, layer.fuse())
        elif cls is ConvBNAct2d:
            become(layer, _unfused(layer, takes_residual=layer in called_freely))
        elif cls in (SeparableConv2d, MLPConv2d):
            classes.set_class(layer, nn.Sequential)
        elif cls is not classes.class_of(layer):
            classes.set_class(layer, cls)
    return model


def copied(model: Model) -> Model:
    with _CopyingAnyTensor():
        return copy.deepcopy(model)


class _CopyingAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses lazy buffers, and computed tensors: pruned weights, or kept features."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            tensor = args[0]
            if is_lazy(tensor):
                return type(args[0])(tensor.requires_grad, tensor.device, tensor.dtype)
            if not tensor.is_leaf:
                return tensor.detach().clone()
        return func(*args, **(kwargs or {}))


def _settle_weights(layer: nn.Module) -> None:
    """These hooks compute a weight at each call, so between calls it may be out of date."""
    for module in layer.modules():
        for key, hook in [*module._forward_pre_hooks.items()]:
            if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
                hook.remove(module)
                del module._forward_pre_hooks[key]


def _unfused(layer: ConvBNAct2d, takes_residual: bool) -> nn.Module:
    """Torch has no layer with an optional second argument, so that takes a graph."""
    steps: OrderedDict[str, nn.Module] = OrderedDict(conv=layer.conv, bn=layer.bn)
    for name in ("input_activation", "activation"):
        if activation := getattr(layer, name):
            steps[name] = kinds.ACTIVATIONS[activation]().train(layer.training)
            steps.move_to_end(name, last=name == "activation")
    plain: nn.Module = nn.Sequential(steps)
    if takes_residual:
        graph = fx.Graph()
        value, residual = graph.placeholder("input"), graph.placeholder("residual", None, 0)
        is_absent = graph.call_function(operator.is_, (residual, None))
        choices: Any = {False: residual, True: 0}
        residual = graph.call_function(operator.getitem, (choices, is_absent))
        for name in steps:
            value = graph.call_module(name, (value,))
            if name == "bn":
                value = graph.call_function(operator.add, (value, residual))
        graph.output(value)
        plain = fx.GraphModule(plain, graph, "ConvBNAct2d")
    plain.training = layer.training
    return plain
