"""Runs a chain of steps, each reading only the one before, in as few kernels as it can.

Nothing is remembered between calls, so there is nothing to go stale. A fused group never saves for
the backward pass a tensor that its layers would not have saved: the model may overwrite that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastdw.activations import FUNCTIONS, IN_PLACE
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
    LeadingReLU,
    has_global_hooks,
    is_in_place,
    kind_of,
)
from fastdw.convert.pointwise import pointwise
from fastdw.dispatch import forced_backend
from fastdw.functional import depthwise_conv, separable_conv
from fastdw.nn import DOConv1d, DOConv2d
from fastdw.nn.depthwise import padded
from fastdw.norm import fused_forward
from fastdw.norm.convolution import computing_dtype, has_rank
from fastdw.norm.folding import folded
from fastdw.norm.series import Convolution, Normalisation, run_series
from fastdw.problem import Factors, Options, suggests_channels_last

# Inductor fuses a BatchNorm with whatever is around it, which an opaque operator would prevent.
FUSES_NORMS_WHEN_COMPILED = False
# With fewer, scaling a 1x1 weight costs a CPU more than normalising the output: always folding
# made Xception 11% slower on one image. On a GPU, it takes the place of autocast's launch.
CPU_PIXELS_A_CHANNEL = 8
# A series gives all of its gradients at once, so a long one would hold up DDP's communication.
MOST_STEPS_IN_SERIES = 6

_PLAIN_TYPES = (nn.Parameter, Tensor)
_compiling = torch.compiler.is_compiling

Kinds = list[Any]  # Of the steps in a list, and then None.
Advance = tuple[Tensor, int]  # The value, and the first step that is still to run.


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
                stack.extend((step.act, step.drop))
            kinds.append(kind)
            layers.append(step)
    return _run_known(x, kinds, layers, residual)


def takes(conv: Any, weight: Any, x: Tensor) -> bool:
    """Whether this is a batched depthwise call. Any other gets torch's result or error."""
    return (
        type(weight) in _PLAIN_TYPES
        and x.dim() == len(conv.kernel_size) + 2
        and x.shape[1] == conv.groups
        and weight.shape[1] == 1
        and x.is_floating_point()
    )


def advance(layers: list[Any], i: int, kinds: Kinds, x: Any, residual: Any) -> Advance:
    """Runs one group of steps, from the `i`th."""
    kind, layer = kinds[i], layers[i]
    fused = None
    if type(x) is Tensor:
        if not _compiling() and (fused := _series(layers, i, kinds, x, residual)):
            return fused
        if kind == NORM and (FUSES_NORMS_WHEN_COMPILED or not _compiling()):
            return _norm(layers, i, kinds, x, residual)
        if kind == DEPTHWISE:
            fused = _depthwise(layers, i, kinds, x, residual, None)
        elif kind == DENSE and DEPTHWISE in kinds and not (torch.is_grad_enabled() or _compiling()):
            fused = _dense(layers, i, kinds, x, residual)
        elif kinds[i + 1] == DEPTHWISE and kind in FUNCTIONS and _may_lead(kind, layer):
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
    if not (kinds[i] == JOIN and _is_like(residual, x.shape, x.dtype, x)):
        residual = None
    elif torch.is_grad_enabled():  # With an activation too, the residual would be saved.
        return fused_forward(norm, x, None, residual), i + 1
    else:
        i += 1
    activation = kinds[i] if kinds[i] in FUNCTIONS else None
    return fused_forward(norm, x, activation, residual), i + (activation is not None)


def _series(layers: list[Any], i: int, kinds: Kinds, x: Tensor, residual: Any) -> Advance | None:
    """Convolutions and training-mode BatchNorms in turn, with at least one depthwise layer."""
    if DEPTHWISE not in kinds[i:] or NORM not in kinds[i:]:
        return None
    if not layers[kinds.index(NORM, i)].training or x.dim() < 3:
        return None
    steps: list[Any] = []
    count = end = 0
    channels, has_depthwise = x.shape[1], False
    while len(steps) < MOST_STEPS_IN_SERIES:
        if steps or kinds[i] != NORM:
            leads = not steps and kinds[i] in FUNCTIONS and _may_lead(kinds[i], layers[i])
            if kinds[i] == DENSE:
                found = _pointwise_step(layers[i], x, channels)
            elif kinds[i + leads] == DEPTHWISE:
                leading, i = kinds[i] if leads else None, i + leads
                then = layers[i + 1] if kinds[i + 1] == DENSE else None
                found = _depthwise_step(layers[i], then, x, channels, leading, not has_depthwise)
                i, has_depthwise = i + (then is not None), True
            else:
                break
            if found is None:
                break
            steps.append(found)
            channels, i = layers[i].out_channels, i + 1
        if kinds[i] != NORM or not layers[i].training or not has_rank(layers[i], x):
            break
        activation = kinds[i + 1] if kinds[i + 1] in FUNCTIONS else None
        steps.append(Normalisation(layers[i], activation))
        i += 1 + (activation is not None)
        if has_depthwise:
            count, end = len(steps), i
    if not count:
        return None
    del steps[count:]
    joins = kinds[end] == JOIN and steps[-1].activation is None and type(residual) is Tensor
    if joins and (output := run_series(x, steps, residual)) is not None:
        return output, end + 1
    return None if (output := run_series(x, steps)) is None else (output, end)


def _pointwise_step(conv: Any, x: Tensor, channels: int) -> Convolution | None:
    return Convolution([conv.weight], conv.bias) if _is_cpu_pointwise(conv, x, channels) else None


def _depthwise_step(
    conv: Any, then: Any, x: Tensor, channels: int, leading: str | None, has_size: bool
) -> Convolution | None:
    """With any 1x1 layer that `then` is. If it `has_size`, its input is as high and wide as x."""
    is_plain, dims = type(conv) not in (DOConv1d, DOConv2d), x.dim() - 2
    pads_by_size = is_plain and type(conv).padded is not padded
    fits = conv.groups == channels and len(conv.kernel_size) == dims
    if not fits or conv.padding_mode != "zeros" or (pads_by_size and not has_size):
        return None
    weights, bias = [conv.weight if is_plain else conv.W], conv.bias
    if then is not None:
        if bias is not None or not _is_pointwise(then, conv.out_channels, dims):
            return None
        weights, bias = [*weights, then.weight], then.bias
    options = Options(leading, D=None if is_plain else Factors(conv.kernel_size))
    geometry = conv.stride, conv.padded(x)[1] if pads_by_size else conv.padding, conv.dilation
    return Convolution(weights if is_plain else [*weights, conv.D], bias, geometry, options)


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
    between = _trailing(kinds[i], infers)
    i += between is not None
    input = x.contiguous() if x.dim() == 3 else x  # Torch's 1-D layout.
    input, padding = conv.padded(input) if is_plain else padded(conv, input)
    first: dict[str, Any] = {"input_activation": leading}
    if not is_plain:
        first.update(D=conv.D, kernel_size=conv.kernel_size)
    geometry = conv.stride, padding, conv.dilation
    # A backward pass would have to run a bias or an activation between the two steps again.
    pairs = kinds[i] == DENSE and (infers or (bias is None and between is None))
    if not (pairs and _is_pointwise(layers[i], weight.shape[0], x.dim() - 2)):
        return depthwise_conv(input, weight, bias, *geometry, **first, activation=between), i

    folds = infers and _folds_pointwise(x)
    second, shift, i = _with_norm(layers[i].weight, layers[i].bias, layers, i + 1, kinds, folds)
    joins = kinds[i] == JOIN and _fits_separable(residual, conv, weight, second, x)
    activation = _trailing(kinds[i + joins], infers)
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
    """1x1, [BatchNorm], [residual], [activation], for inference beside a depthwise layer."""
    conv = layers[i]
    if x.dim() != 4 or not _is_cpu_pointwise(conv, x, x.shape[1]):
        return None
    weight, bias, i = _with_norm(conv.weight, conv.bias, layers, i + 1, kinds, _folds_pointwise(x))
    shape = (x.shape[0], weight.shape[0], *x.shape[2:])
    joins = kinds[i] == JOIN and _is_like(residual, shape, x.dtype, x)
    activation = _trailing(kinds[i + joins], True)
    options = Options(residual=joins, activation=activation)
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


def _may_lead(name: str, activation: Any) -> bool:
    """Fused, an activation leaves its input as it was and saves it. A ReLU saves its output."""
    if is_in_place(activation):
        return False
    if not torch.is_grad_enabled() or type(activation) is LeadingReLU:
        return True
    return name != "relu" and not _compiling()


def _trailing(kind: str | None, infers: bool) -> str | None:
    """Fused, a ReLU6 saves its output and not its input. Inductor saves neither."""
    return kind if kind in FUNCTIONS and (infers or not (kind == "relu6" or _compiling())) else None


def _is_cpu_pointwise(conv: Any, x: Tensor, channels: int) -> bool:
    """Only the CPU has such a kernel, and torch's 16-bit products may have matrix instructions."""
    is_ours = x.is_cpu and computing_dtype(x) == torch.float32 and forced_backend() in (None, "cpu")
    return is_ours and _is_pointwise(conv, channels, x.dim() - 2)


def _is_pointwise(conv: Any, channels: int, dims: int) -> bool:
    weight, ones = conv.weight, (1,) * dims
    return (
        type(weight) in _PLAIN_TYPES
        and weight.shape[1:] == (channels, *ones)
        and conv.groups == 1
        and conv.stride == ones
        and (isinstance(conv.padding, str) or not any(conv.padding))
    )


def _is_like(residual: Any, shape: Sequence[int], dtype: torch.dtype, layout: Tensor) -> bool:
    """Whether the sum neither broadcasts, nor promotes, nor takes another layout."""
    return (
        type(residual) is Tensor
        and residual.shape == shape
        and residual.dtype == dtype
        and residual.device == layout.device
        and (residual.stride(1) == 1) == (layout.stride(1) == 1)
    )


def _fits_separable(residual: Any, conv: Any, first: Tensor, second: Tensor, x: Tensor) -> bool:
    shape = (x.shape[0], second.shape[0], *x.shape[2:])
    if not _is_like(residual, shape, computing_dtype(second), x):
        return False
    if x.stride(1) == 1:
        keeps_layout = x.dim() == 4
    else:
        keeps_layout = not (suggests_channels_last(first) or suggests_channels_last(second))
    same = tuple(d * (k - 1) / 2 for d, k in zip(conv.dilation, conv.kernel_size, strict=False))
    return keeps_layout and max(conv.stride) == 1 and conv.padding in ("same", same)
