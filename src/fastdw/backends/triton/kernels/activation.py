"""The activations and their derivatives, in fp32. NaNs and the kinks are treated as torch does."""

import triton.language as tl

from fastdw.backends.triton.kernels.language import inline


@inline
def _relu(z: tl.tensor) -> tl.tensor:
    return tl.maximum(z, 0.0, tl.PropagateNan.ALL)


@inline
def _clamp(z: tl.tensor) -> tl.tensor:
    return tl.minimum(_relu(z), 6.0, tl.PropagateNan.ALL)


@inline
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-z))


@inline
def _normal_below(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(0.70710678 * z)


@inline
def activate(z: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """Each maps zero to zero, so padding stays padding."""
    if name == "relu":
        z = _relu(z)
    elif name == "relu6":
        z = _clamp(z)
    elif name == "silu":
        z = z * _sigmoid(z)
    elif name == "hardswish":
        z = z * _clamp(z + 3.0) * (1.0 / 6)
    elif name == "gelu":
        z = z * _normal_below(z)
    return z


@inline
def gradient(z: tl.tensor, grad: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """The gradient of `z`, given that of `activate(z)`."""
    if name == "relu":
        grad = tl.where(z <= 0.0, 0.0, grad)
    elif name == "relu6":
        grad = tl.where((z <= 0.0) | (z >= 6.0), 0.0, grad)
    elif name == "silu":
        gate = _sigmoid(z)
        grad = grad * gate * (z * (1.0 - gate) + 1.0)
    elif name == "hardswish":
        grad = tl.where(z <= -3.0, 0.0, tl.where(z < 3.0, grad * (z * (1.0 / 3) + 0.5), grad))
    elif name == "gelu":
        grad = grad * (z * 0.39894228 * tl.exp(-0.5 * z * z) + _normal_below(z))
    return grad
