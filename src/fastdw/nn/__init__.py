"""Modules."""

from fastdw.nn.acnet import ACBlock
from fastdw.nn.conv_bn_act import ConvBNAct2d
from fastdw.nn.depthwise import DepthwiseConv1d, DepthwiseConv2d
from fastdw.nn.do import DOConv1d, DOConv2d
from fastdw.nn.mlpconv import MLPConv2d
from fastdw.nn.separable import SeparableConv2d

__all__ = [
    "ACBlock",
    "ConvBNAct2d",
    "DOConv1d",
    "DOConv2d",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "MLPConv2d",
    "SeparableConv2d",
]
