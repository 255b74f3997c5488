"""What one call computes: validation, output shape and output layout.

The real and the fake operators share this code, so sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdw import activations
from fastdw.composition import Composition, check_D, dense_strides
from fastdw.errors import ArgumentError

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Window(NamedTuple):
    """How the filter moves. Each list has one entry, or one per spatial axis."""

    stride: Sequence[int] = (1,)
    padding: Sequence[int] = (0,)
    dilation: Sequence[int] = (1,)
    padding_end: Sequence[int] = ()  # After the last element; empty means the same as `padding`.


class Factors(NamedTuple):
    """The depthwise weight is DO-Conv's W, and comes with a D. `describe` fills in the last two."""

    kernel_size: tuple[
        int, ...
    ] = ()  # W is (filters, 1, depth); if empty, it has a weight's shape.
    depth: int = 0  # D_mul
    wide: bool = False  # W and D are fp32 and the rest is not, as under autocast.


class Options(NamedTuple):
    """What is fused around the convolutions.

    Wherever a call's `weights` are a list, it holds the depthwise weight, any pointwise weight,
    and then the tensors that `extras` names. A backward pass leaves out the residual.
    """

    input_activation: str | None = None
    depthwise_bias: bool = False  # This and the next two need a pointwise step.
    depthwise_activation: str | None = None
    residual: bool = False
    activation: str | None = None
    D: Factors | None = None

    @property
    def extras(self) -> tuple[str, ...]:
        first = ("depthwise_bias",) * self.depthwise_bias + ("D",) * (self.D is not None)
        return first + ("residual",) * self.residual

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """Empty where the depthwise weight's shape gives it."""
        return () if self.D is None else self.D.kernel_size

    @property
    def has_epilogue(self) -> bool:
        return self.residual or self.activation is not None

    @property
    def keeps_preactivation(self) -> bool:
        """Whether the backward pass needs the final activation's input, and not its output."""
        return self.activation is not None and self.activation not in activations.CLAMPS

    def without(self, *names: str) -> "Options":
        return self._replace(**{name: self._field_defaults[name] for name in names})


PLAIN = Options()


class Axis(NamedTuple):
    """One spatial axis. Tap t of output o reads input o * stride + t * dilation - padding."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    padding_end: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def out(self) -> int:
        return (self.size + self.padding + self.padding_end - self.span) // self.stride + 1


class Problem(NamedTuple):
    """A validated depthwise or separable convolution. A 1-D one has a height of one."""

    device: torch.device
    dtype: torch.dtype
    channels_last: bool  # The layout of the output and of the input gradient.
    dims: int
    batch: int
    channels: int
    multiplier: int
    height: Axis
    width: Axis
    pointwise: int = 0  # Output channels of the pointwise step; zero without one.
    options: Options = PLAIN

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.height, self.width)[-self.dims :]

    @property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    @property
    def depthwise_channels(self) -> int:
        return self.channels * self.multiplier

    @property
    def out_channels(self) -> int:
        return self.pointwise or self.depthwise_channels

    @property
    def depthwise(self) -> "Problem":
        """The depthwise step alone. Its bias and activation are those between the two steps."""
        if not self.pointwise:
            return self
        options = Options(
            self.options.input_activation,
            activation=self.options.depthwise_activation,
            D=self.options.D,
        )
        return self._replace(pointwise=0, options=options)

    @property
    def plain(self) -> "Problem":
        """The convolutions alone."""
        return self._replace(options=PLAIN)

    @property
    def composition(self) -> Composition:
        """Of the depthwise weight, where there is a D."""
        assert self.options.D is not None
        dtype = torch.float32 if self.options.D.wide else self.dtype
        sizes = self.channels, self.multiplier, 1, tuple(axis.taps for axis in self.axes)
        return Composition(self.device, self.dtype, dtype, False, *sizes, self.options.D.depth)

    def dtype_of(self, name: str) -> torch.dtype:
        """Of a tensor, by its name in the call."""
        return _dtype_of(name, self.dtype, self.options)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels, *(axis.size for axis in self.axes))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels, *(axis.out for axis in self.axes))

    @property
    def parameter_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the `weights` of a backward pass."""
        depthwise = (self.depthwise_channels, 1, *(axis.taps for axis in self.axes))
        pointwise = (self.pointwise, self.depthwise_channels, *[1] * self.dims)
        extras: list[tuple[int, ...]] = [(self.depthwise_channels,)] * self.options.depthwise_bias
        if (factors := self.options.D) is not None:
            depthwise = (*depthwise[:2], factors.depth) if factors.kernel_size else depthwise
            extras.append((self.channels, self.taps, factors.depth))
        return (depthwise, pointwise, *extras) if self.pointwise else (depthwise, *extras)

    @property
    def weight_names(self) -> tuple[str, ...]:
        """Of the `weights` of a forward pass."""
        return weight_names(len(self.parameter_shapes) + self.options.residual, self.options)

    @property
    def window(self) -> Window:
        return Window(
            *(tuple(getattr(axis, field) for axis in self.axes) for field in Window._fields)
        )

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides of a dense tensor in this problem's layout."""
        return dense_strides(shape, self.channels_last)


def suggests_channels_last(tensor: Tensor) -> bool:
    """Torch's `suggest_memory_format`, with a 1-D tensor read as an image of one row."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if len(shape) == 3:
        strides.insert(2, shape[2] * strides[2])
        shape.insert(2, 1)
    if strides[1] == 0:
        return False
    least = 0
    for dim in (1, 3, 2, 0):
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def per_axis(name: str, values: Sequence[int], dims: int, least: int) -> Sequence[int]:
    """One entry for each spatial axis, from a list that may hold one entry for all."""
    if len(values) not in (1, dims):
        raise ArgumentError(
            f"{name} has {len(values)} entries, but a {dims}-D convolution takes "
            + ("1" if dims == 1 else f"1 or {dims}")
        )
    if any(value < least for value in values):
        raise ArgumentError(f"{name} is {tuple(values)}, but each entry must be at least {least}")
    return values if len(values) == dims else [values[0]] * dims


def weight_names(count: int, options: Options = PLAIN) -> tuple[str, ...]:
    extras = options.extras
    if count - len(extras) == 1:
        return ("weight", *extras)
    return ("depthwise_weight", "pointwise_weight", *extras)


def named_tensors(
    input: Tensor, weights: Sequence[Tensor], bias: Tensor | None, options: Options = PLAIN
) -> list[tuple[str, Tensor]]:
    named = [("input", input), *zip(weight_names(len(weights), options), weights, strict=True)]
    return named if bias is None else [*named, ("bias", bias)]


def check_activations(options: Options) -> None:
    for name in ("input_activation", "depthwise_activation", "activation"):
        activations.checked(name, getattr(options, name))


def spatial_dims(weights: Sequence[Tensor], options: Options = PLAIN) -> int:
    name, weight = weight_names(len(weights), options)[0], weights[0]
    if options.kernel_size:
        if weight.dim() != 3:
            raise ArgumentError(
                f"{name} has shape {tuple(weight.shape)}, but with a kernel_size must be "
                "(channels x multiplier, 1, D_mul)"
            )
        return min(len(options.kernel_size), 2)
    if weight.dim() not in (3, 4):
        raise ArgumentError(
            f"{name} has shape {tuple(weight.shape)}, but must be (channels x multiplier, 1, k) "
            "for 1-D or (channels x multiplier, 1, kh, kw) for 2-D"
        )
    return weight.dim() - 2


def describe(
    input: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    window: Window,
    options: Options = PLAIN,
) -> Problem:
    """Validates a call. `Options` says what `weights` holds."""
    check_activations(options)
    tensors = dict(named_tensors(input, weights, bias, options))
    if options.D is not None:
        wide = weights[0].dtype == torch.float32 and input.dtype in KERNEL_DTYPES[1:]
        factors = Factors(options.kernel_size, math.prod(weights[0].shape[2:]), wide)
        options = options._replace(D=factors)
    for name, tensor in tensors.items():
        _check_like_input(name, tensor, _dtype_of(name, input.dtype, options), input.device)
    dims, name = spatial_dims(weights, options), weight_names(len(weights), options)[0]
    weights = weights[: len(weights) - len(options.extras)]
    if input.dim() != dims + 2:
        raise ArgumentError(
            f"input has shape {tuple(input.shape)}, but a {dims}-D {name} needs "
            + ("(batch, channels, length)" if dims == 1 else "(batch, channels, height, width)")
        )
    multiplier = _multiplier(name, input, weights[0])
    kernel = options.kernel_size or weights[0].shape[2:]
    if options.D is not None:
        check_D(weights[0], tensors["D"], input.shape[1], kernel, options.D.depth)
    axes = _axes(name, input, kernel, window)
    laid_out = (input, *(weights[1:] if options.kernel_size else weights))
    problem = Problem(
        input.device,
        input.dtype,
        any(suggests_channels_last(tensor) for tensor in laid_out),
        dims,
        input.shape[0],
        input.shape[1],
        multiplier,
        height=axes[0] if dims == 2 else Axis(1),
        width=axes[-1],
        options=options,
    )
    if len(weights) == 2:
        _check_pointwise(weights[1], problem)
        problem = problem._replace(pointwise=weights[1].shape[0])
    for name, shape, reason in (
        ("bias", (problem.out_channels,), "one entry for each output channel"),
        ("depthwise_bias", (problem.depthwise_channels,), "one entry for each depthwise filter"),
        ("residual", problem.output_shape, "the shape of the output"),
    ):
        if name in tensors and tuple(tensors[name].shape) != shape:
            raise ArgumentError(
                f"{name} has shape {tuple(tensors[name].shape)}, but must be {shape}: {reason}"
            )
    return problem


def describe_pointwise(
    input: Tensor, weights: Sequence[Tensor], bias: Tensor | None, options: Options = PLAIN
) -> Problem:
    """A 1x1 convolution, as a separable one whose depthwise filters are single taps."""
    taps = input.new_empty(input.shape[1], *[1] * (input.dim() - 1))
    return describe(input, (taps, *weights), bias, Window(), options)


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], problem: Problem) -> None:
    """Validates a tensor of the backward pass."""
    _check_like_input(name, tensor, problem.dtype_of(name), problem.device)
    if tuple(tensor.shape) != shape:
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must be {shape}")


def _dtype_of(name: str, dtype: torch.dtype, options: Options) -> torch.dtype:
    wide = options.D is not None and options.D.wide and name in ("weight", "depthwise_weight", "D")
    return torch.float32 if wide else dtype


def _check_like_input(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.layout != torch.strided:
        raise ArgumentError(f"{name} has layout {tensor.layout}, but must be a dense tensor")
    if tensor.dtype != dtype:
        other = "W" if name == "D" else "input"
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, but {other} has dtype {dtype}")
    if tensor.device != device:
        raise ArgumentError(f"{name} is on device {tensor.device}, but input is on {device}")


def _multiplier(name: str, input: Tensor, weight: Tensor) -> int:
    channels, filters = input.shape[1], weight.shape[0]
    if any(size == 0 for size in input.shape[1:]):
        raise ArgumentError(f"input has shape {tuple(input.shape)}; only the batch may be empty")
    if weight.shape[1] != 1 or any(size == 0 for size in weight.shape):
        raise ArgumentError(
            f"{name} has shape {tuple(weight.shape)}, but a depthwise filter reads "
            "exactly 1 channel and no axis may be empty"
        )
    if filters % channels != 0:
        raise ArgumentError(
            f"{name} has {filters} output channels, "
            f"which is no multiple of the input's {channels} channels"
        )
    return filters // channels


def _axes(name: str, input: Tensor, kernel: Sequence[int], window: Window) -> list[Axis]:
    dims = len(kernel)
    columns = (
        input.shape[2:],
        kernel,
        per_axis("stride", window.stride, dims, 1),
        per_axis("dilation", window.dilation, dims, 1),
        per_axis("padding", window.padding, dims, 0),
        per_axis("padding", window.padding_end or window.padding, dims, 0),
    )
    axes = [Axis(*fields) for fields in zip(*columns, strict=True)]
    padded = tuple(axis.size + axis.padding + axis.padding_end for axis in axes)
    if any(size < axis.span for size, axis in zip(padded, axes, strict=True)):
        raise ArgumentError(
            f"the kernel of {name} spans {tuple(axis.span for axis in axes)}, "
            f"which is larger than the padded input's size {padded}"
        )
    return axes


def _check_pointwise(weight: Tensor, problem: Problem) -> None:
    shape = tuple(weight.shape)
    if shape[2:] != (1,) * problem.dims or shape[0] == 0:
        raise ArgumentError(
            f"pointwise_weight has shape {shape}, but must be "
            f"(output channels, {problem.depthwise_channels}{', 1' * problem.dims})"
        )
    if shape[1] != problem.depthwise_channels:
        raise ArgumentError(
            f"pointwise_weight has {shape[1]} input channels, but the depthwise step gives "
            f"{problem.depthwise_channels} ({problem.channels} channels x multiplier "
            f"{problem.multiplier})"
        )
