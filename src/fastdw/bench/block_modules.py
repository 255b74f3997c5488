"""The blocks that are timed. Each builder gives ours and PyTorch's, with equal parameters."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastdw.bench.contenders import OURS, PLAIN, TORCH
from fastdw.bench.suite import Layer
from fastdw.functional import separable_conv
from fastdw.nn.acnet import ACBlock
from fastdw.nn.conv_bn_act import ConvBNAct2d
from fastdw.nn.depthwise import DepthwiseConv2d
from fastdw.nn.do import DOConv2d

Modules = dict[str, nn.Module]


def bn_act(layer: Layer) -> Modules:
    """Depthwise, BatchNorm and ReLU6, as in MobileNet."""
    arguments = _arguments(layer)
    ours = ConvBNAct2d(*arguments[:6], activation="relu6")
    theirs = nn.Sequential(_conv(layer, False), nn.BatchNorm2d(arguments[1]), nn.ReLU6(True))
    return _pair(ours, theirs)


def xception_unit(layer: Layer) -> Modules:
    """ReLU, a separable convolution and BatchNorm."""
    ours = ConvBNAct2d(
        *(layer.c, layer.pointwise, *_geometry(layer)),
        separable=True,
        depth_multiplier=layer.multiplier,
        input_activation="relu",
        activation=None,
    )
    steps = _conv(layer, False), _pointwise(layer, False), nn.BatchNorm2d(layer.pointwise)
    return _pair(ours, nn.Sequential(nn.ReLU(), *steps))


def mobilenet_pair(layer: Layer) -> Modules:
    """Depthwise, ReLU6 and a projection, with both BatchNorms already folded into biases."""
    theirs = nn.Sequential(_conv(layer, True), nn.ReLU6(True), _pointwise(layer, True))
    return _pair(_FoldedPair(layer), theirs)


def do_conv(layer: Layer) -> Modules:
    arguments: Any = (*_arguments(layer), False)
    ours: Any = DOConv2d(*arguments)
    nn.init.normal_(ours.D, std=0.1)
    kind = nn.Conv2d if layer.pointwise else DepthwiseConv2d
    plain = kind(*arguments)
    with torch.no_grad():
        plain.weight.copy_(ours.weight)
    return {**_pair(ours, _ComposedConv(layer)), PLAIN: plain}


def acnet(layer: Layer) -> Modules:
    arguments = _arguments(layer)
    return _pair(ACBlock(*arguments), _ThreeBranches(*arguments))


class _FoldedPair(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.depthwise, self.pointwise = _conv(layer, True), _pointwise(layer, True)
        self.geometry = _geometry(layer)[1:]

    def forward(self, input: Tensor) -> Tensor:
        depthwise, pointwise = self.depthwise, self.pointwise
        tensors: Any = (input, depthwise.weight, pointwise.weight, pointwise.bias)
        return separable_conv(
            *tensors,
            *self.geometry,
            depthwise_bias=depthwise.bias,
            depthwise_activation="relu6",
        )


class _ComposedConv(nn.Module):
    """DO-Conv in torch's operators, for a dense or a depthwise layer."""

    identity: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        inputs, outputs, self.kernel, *self.geometry, groups = _arguments(layer)
        taps, self.groups = math.prod(self.kernel), groups
        self.W = nn.Parameter(torch.empty(outputs, inputs // groups, taps))
        self.D = nn.Parameter(torch.empty(inputs, taps, taps))
        self.register_buffer("identity", torch.eye(taps))

    def forward(self, input: Tensor) -> Tensor:
        factors = (self.D + self.identity).unflatten(0, (self.groups, -1))
        weight = torch.einsum("gims,gois->goim", factors, self.W.unflatten(0, (self.groups, -1)))
        weight = weight.reshape(*self.W.shape[:2], *self.kernel)
        stride, padding, dilation = self.geometry
        return nn.functional.conv2d(input, weight, None, stride, padding, dilation, self.groups)


class _ThreeBranches(ACBlock):
    """The same children, each called as the paper's layer calls it."""

    def forward(self, input: Tensor) -> Tensor:
        steps = zip(self._norms(), self._convs(), self._sources(input), strict=True)
        square, vertical, horizontal = (norm(conv(source)) for norm, conv, source in steps)
        return square + vertical + horizontal


def _pair(ours: nn.Module, theirs: nn.Module) -> Modules:
    with torch.no_grad():
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.copy_(mine)
    return {TORCH: theirs, OURS: ours}


def _geometry(layer: Layer) -> Any:
    return tuple(map(tuple, (layer.kernel, layer.stride, layer.padding, layer.dilation)))


def _arguments(layer: Layer) -> Any:
    """Conv2d's, up to `groups`. A separable layer stands for the dense one of its sizes."""
    outputs, groups = (layer.pointwise, 1) if layer.pointwise else (_middle(layer), layer.c)
    return layer.c, outputs, *_geometry(layer), groups


def _middle(layer: Layer) -> int:
    return layer.c * layer.multiplier


def _conv(layer: Layer, bias: bool) -> nn.Conv2d:
    """The depthwise step."""
    arguments: Any = (layer.c, _middle(layer), *_geometry(layer), layer.c, bias)
    return nn.Conv2d(*arguments)


def _pointwise(layer: Layer, bias: bool) -> nn.Conv2d:
    return nn.Conv2d(_middle(layer), layer.pointwise, 1, bias=bias)
