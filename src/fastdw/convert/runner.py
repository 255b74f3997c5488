"""Runs a chain of steps, each reading only the one before, in as few kernels as it can.

Nothing is remembered between calls, so there is nothing to go stale. A fused group never saves for
the backward pass a tensor that its layers would not have saved: the model may overwrite that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastdw import dense, ops
from fastdw.activations import FUNCTIONS, IN_PLACE
from fastdw.convert.fitting import (
    fits_separable,
    is_cpu_pointwise,
    is_like,
    is_on_one_pixel,
    is_pointwise,
    may_lead,
    takes,
    trailing,
)
from fastdw.convert.kinds import (
    DENSE,
    DEPTHWISE,
    JOIN,
    JOINS,
    MEMBERS,
    NORM,
    NORM_ACT,
    NOTHING,
    SEPARABLE,
    SEQUENCE,
    Advance,
    Kinds,
    has_global_hooks,
    is_in_place,
    kind_of,
)
from fastdw.convert.pointwise import pointwise
from fastdw.convert.series import series
from fastdw.functional import depthwise_conv, separable_conv
from fastdw.nn import DOConv1d, DOConv2d
from fastdw.nn.depthwise import padded
from fastdw.norm import fused_forward
from fastdw.norm.convolution import computing_dtype
from fastdw.norm.folding import folded
from fastdw.norm.functional import children, is_fx_tracing
from fastdw.problem import PLAIN, Options, suggests_channels_last

# Inductor fuses a BatchNorm with whatever is around it, which an opaque operator would prevent.
FUSES_NORMS_WHEN_COMPILED = False
# With fewer, scaling a 1x1 weight costs a CPU more than normalising the output: always folding
# made Xception 11% slower on one image. On a GPU, it takes the place of autocast's launch.
CPU_PIXELS_A_CHANNEL = 8

_compiling = torch.compiler.is_compiling


def run(x: Any, steps: Sequence[Any], residual: Any = None) -> Any:
    """Gives what calling each step in turn would. `kinds` says which words may be steps."""
    if not is_fusable(x):
        for step in steps:
            x = _call(step, x, residual)
        return x
    return run_after(x, [], [], [*steps][::-1], residual)


def is_fusable(x: Any) -> bool:
    """Tracers, tensor subclasses and global hooks expect to see every layer."""
    return (
        type(x) is Tensor
        and not has_global_hooks()
        and forward_ad._current_level < 0
        and not torch.jit.is_tracing()
        and not is_fx_tracing()
    )


def run_after(x: Any, kinds: Kinds, layers: list[Any], stack: list[Any], residual: Any) -> Any:
    """Runs `layers`, whose kinds are known, and then the steps on `stack` from its end."""
    while stack:
        step = stack.pop()
        kind = kind_of(step)
        if kind == SEQUENCE:
            stack.extend([*step._modules.values()][::-1])
        elif kind == MEMBERS:
            stack.extend([getattr(step, name) for name in step._fastdw_members[::-1]])
        elif kind == SEPARABLE and kind_of(step.depthwise) == DEPTHWISE:
            stack.extend((step.pointwise, step.depthwise))
        elif kind is None or kind == SEPARABLE:
            x = step(_run_known(x, kinds, layers, residual))
            kinds, layers = [], []
        elif kind != NOTHING:
            if kind == NORM_ACT:
                kind = NORM
                stack.extend(children(step, "act", "drop"))
            kinds.append(kind)
            layers.append(step)
    return _run_known(x, kinds, layers, residual)


def advance(layers: list[Any], i: int, kinds: Kinds, x: Any, residual: Any) -> Advance:
    """Runs one group of steps, from the `i`th."""
    kind, layer, is_eager = kinds[i], layers[i], not _compiling()
    fused = None
    if kind == DENSE and max(layer.kernel_size) > 1:
        return _convolve(layer, x) if is_eager else layer.forward(x), i + 1
    if type(x) is Tensor:
        if is_eager and (fused := series(layers, i, kinds, x, residual)):
            return fused
        if kind == NORM and (FUSES_NORMS_WHEN_COMPILED or is_eager):
            return _norm(layers, i, kinds, x, residual)
        if kind == DENSE and is_eager and is_on_one_pixel(layer, x):
            return _as_linear(layer, x), i + 1
        if kind == DEPTHWISE:
            fused = _depthwise(layers, i, kinds, x, residual, None)
        elif kind == DENSE and kinds[i + 1] and is_eager and not torch.is_grad_enabled():
            fused = _dense(layers, i, kinds, x, residual)
        elif kinds[i + 1] == DEPTHWISE and kind in FUNCTIONS and may_lead(kind, layer):
            fused = _depthwise(layers, i + 1, kinds, x, residual, kind)
    if fused is not None:
        return fused
    if kind == NORM:  # Without the children that a subclass would call.
        return nn.modules.batchnorm._BatchNorm.forward(layer, x), i + 1
    return layer.forward(x) if kind == DENSE else _call(layer, x, residual), i + 1


def _run_known(x: Any, kinds: Kinds, layers: list[Any], residual: Any) -> Any:
    i, count = 0, len(layers)
    kinds.append(None)
    while i < count:
        x, i = advance(layers, i, kinds, x, residual)
    return x


def _convolve(conv: Any, x: Any) -> Tensor:
    if conv.padding_mode != "zeros":
        return conv.forward(x)
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups

    def in_torch(input: Any, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        return conv.forward(x) if input is x else conv._conv_forward(input, weight, bias)

    return dense.conv2d(x, conv.weight, conv.bias, *geometry, otherwise=in_torch)


def _as_linear(conv: Any, x: Tensor) -> Tensor:
    """The output and the weight's gradient get the strides that the convolution would give them."""
    weight = conv.weight
    is_last = suggests_channels_last(weight)
    matrix = (weight.movedim(1, -1) if is_last else weight).flatten(1)
    rows = nn.functional.linear(x.flatten(1), matrix, conv.bias)
    if is_last or suggests_channels_last(x):
        return rows.view(len(x), 1, 1, len(matrix)).movedim(-1, 1)
    return rows.view(len(x), len(matrix), 1, 1)


def _call(step: Any, x: Any, residual: Any) -> Any:
    if not isinstance(step, str):
        return step(x)
    if step == "x+=r":
        x += residual
        return x
    if step in JOINS:
        return x + residual if step == "x+r" else residual + x
    return IN_PLACE[step[:-1]](x) if is_in_place(step) else FUNCTIONS[step](x)


def _norm(layers: list[Any], i: int, kinds: Kinds, x: Tensor, residual: Any) -> Advance:
    """BatchNorm, [residual], [activation]."""
    norm, i = layers[i], i + 1
    if not (kinds[i] == JOIN and is_like(residual, x.shape, x.dtype, x)):
        residual = None
    elif torch.is_grad_enabled():  # With an activation too, the residual would be saved.
        return fused_forward(norm, x, None, residual), i + 1
    else:
        i += 1
    activation = kinds[i] if kinds[i] in FUNCTIONS else None
    return fused_forward(norm, x, activation, residual), i + (activation is not None)


def _depthwise(
    layers: list[Any], i: int, kinds: Kinds, x: Tensor, residual: Any, leading: str | None
) -> Advance | None:
    """Depthwise, [BatchNorm], [activation], [1x1, [BatchNorm], [residual], [activation]]."""
    conv = layers[i]
    is_plain = type(conv) not in (DOConv1d, DOConv2d)
    weight = conv.weight if is_plain else conv.W
    if not takes(conv, weight, x):
        return None
    infers = not torch.is_grad_enabled()
    weight, bias, i = _with_norm(weight, conv.bias, layers, i + 1, kinds, infers and is_plain)
    between = trailing(kinds[i], infers)
    i += between is not None
    input = x.contiguous() if x.dim() == 3 else x  # Torch's 1-D layout.
    input, padding = conv.padded(input) if is_plain else padded(conv, input)
    first: dict[str, Any] = {"input_activation": leading}
    if not is_plain:
        first.update(D=conv.D, kernel_size=conv.kernel_size)
    geometry = conv.stride, padding, conv.dilation
    # A backward pass would have to run a bias or an activation between the two steps again.
    pairs = kinds[i] == DENSE and (infers or (bias is None and between is None))
    if not (pairs and is_pointwise(layers[i], weight.shape[0], x.dim() - 2)):
        return depthwise_conv(input, weight, bias, *geometry, **first, activation=between), i

    folds = infers and _folds_pointwise(x)
    second, shift, i = _with_norm(layers[i].weight, layers[i].bias, layers, i + 1, kinds, folds)
    joins = kinds[i] == JOIN and fits_separable(residual, conv, weight, second, x)
    activation = trailing(kinds[i + joins], infers)
    output = separable_conv(
        *(input, weight, second, shift, *geometry),
        **first,
        depthwise_bias=bias,
        depthwise_activation=between,
        residual=residual if joins else None,
        activation=activation,
    )
    return output, i + joins + (activation is not None)


def _dense(layers: list[Any], i: int, kinds: Kinds, x: Tensor, residual: Any) -> Advance | None:
    """1x1, [BatchNorm], [residual], [activation], for inference on a CPU."""
    conv = layers[i]
    if x.dim() != 4 or not is_cpu_pointwise(conv, x, x.shape[1]):
        return None
    weight, bias, i = _with_norm(conv.weight, conv.bias, layers, i + 1, kinds, _folds_pointwise(x))
    shape = (x.shape[0], weight.shape[0], *x.shape[2:])
    joins = kinds[i] == JOIN and is_like(residual, shape, computing_dtype(x), x)
    activation = trailing(kinds[i + joins], True)
    options = Options(residual=joins, activation=activation)
    if computing_dtype(weight) != weight.dtype or computing_dtype(x) != x.dtype:
        x, (weight,), bias = ops.autocast(x, [weight], bias, PLAIN)
    output = pointwise(x, [weight, residual] if joins else [weight], bias, options)
    return None if output is None else (output, i + joins + (activation is not None))


def _folds_pointwise(x: Tensor) -> bool:
    return not x.is_cpu or x.numel() >= CPU_PIXELS_A_CHANNEL * x.shape[1] ** 2


def _with_norm(
    weight: Tensor, bias: Tensor | None, layers: list[Any], i: int, kinds: Kinds, allowed: bool
) -> tuple[Tensor, Tensor | None, int]:
    """Folds in the `i`th step if that is a frozen BatchNorm. That records no gradient."""
    if not allowed or kinds[i] != NORM or layers[i].training:
        return weight, bias, i
    norm = layers[i]
    mean = norm.running_mean
    if (
        type(mean) is not Tensor
        or mean.shape[0] != weight.shape[0]
        or isinstance(norm, nn.BatchNorm2d) != (weight.dim() == 4)
    ):
        return weight, bias, i
    return *folded(weight, bias, norm, computing_dtype(weight)), i + 1
