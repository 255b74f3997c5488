"""BatchNorm fused with the residual and the activation after it."""

from fastdw.norm.convolution import conv_bn_act
from fastdw.norm.functional import apply_norm, batch_norm_act, fused_forward

__all__ = ["apply_norm", "batch_norm_act", "conv_bn_act", "fused_forward"]
