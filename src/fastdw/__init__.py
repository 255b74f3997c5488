"""Fast drop-in depthwise and separable convolutions for PyTorch."""

from importlib.metadata import version

from fastdw import models, nn
from fastdw.convert import accelerate, explain, fold, overparameterize
from fastdw.dispatch import backend
from fastdw.do import do_conv
from fastdw.errors import ArgumentError, BackendError
from fastdw.functional import conv1d, conv2d, depthwise_conv, separable_conv
from fastdw.norm import batch_norm_act, conv_bn_act

__version__ = version("fastdw")
__all__ = [
    "ArgumentError",
    "BackendError",
    "accelerate",
    "backend",
    "batch_norm_act",
    "conv1d",
    "conv2d",
    "conv_bn_act",
    "depthwise_conv",
    "do_conv",
    "explain",
    "fold",
    "models",
    "nn",
    "overparameterize",
    "separable_conv",
]
