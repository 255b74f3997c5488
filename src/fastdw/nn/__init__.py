"""Modules."""

from fastdw.nn.conv_bn_act import ConvBNAct2d
from fastdw.nn.depthwise import DepthwiseConv1d, DepthwiseConv2d
from fastdw.nn.do import DOConv1d, DOConv2d
from fastdw.nn.separable import SeparableConv2d

__all__ = [
    "ConvBNAct2d",
    "DOConv1d",
    "DOConv2d",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "SeparableConv2d",
]
