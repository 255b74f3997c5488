"""Problems from plain numbers, seeded tensors for them, and calls through the public functions."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from fastdw import arguments, dispatch, functional, schema
from fastdw.arguments import Padding, Size
from fastdw.problem import PLAIN, Options, Problem, describe, per_axis

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LAYOUTS = ("contiguous", "channels_last")

Forward = Callable[[Tensor], Tensor]


class Sample(NamedTuple):
    """The tensors of one call, in the order that the oracle takes them.

    `weights` also holds the tensors of any options, a residual included.
    """

    grad_output: Tensor
    input: Tensor
    weights: tuple[Tensor, ...]
    bias: Tensor | None

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return (self.input, *self.weights, *([] if self.bias is None else [self.bias]))


def make_problem(
    shape: Sequence[int],
    kernel: Size,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    multiplier: int = 1,
    pointwise: int = 0,
    options: Options = PLAIN,
    *,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    device: torch.device | str = "cpu",
) -> Problem:
    """The validated problem for an input of `shape`, which is (N, C, L) or (N, C, H, W)."""
    taps = per_axis("kernel", [kernel] if isinstance(kernel, int) else kernel, len(shape) - 2, 1)
    input = torch.empty(shape, device="meta")
    weight = input.new_empty(shape[1] * multiplier, 1, *taps)
    window = arguments.window(weight, stride, padding, dilation)
    return describe(input, [weight], None, window)._replace(
        device=torch.empty(0, device=device).device,
        dtype=dtype,
        channels_last=channels_last,
        pointwise=pointwise,
        options=options,
    )


def random_sample(problem: Problem, bias: bool = True, seed: int = 0) -> Sample:
    """Normal random tensors in the problem's layout. All but `grad_output` require gradients."""
    generator = torch.Generator(problem.device).manual_seed(seed)

    def normal(
        shape: Sequence[int], in_layout: bool, deviation: float = 1.0, name: str = ""
    ) -> Tensor:
        flat = torch.empty(math.prod(shape), device=problem.device)
        flat = flat.normal_(std=deviation, generator=generator).to(problem.dtype_of(name))
        return flat.as_strided(shape, problem.strides(shape)) if in_layout else flat.view(shape)

    # `Module.to(memory_format=...)` changes the weights of 2-D layers only.
    weights = [
        normal(shape, len(shape) == 4, math.prod(shape[1:]) ** -0.5, name)
        for shape, name in zip(problem.parameter_shapes, problem.weight_names, strict=False)
    ]
    if problem.options.residual:
        weights.append(normal(problem.output_shape, True))
    return Sample(
        normal(problem.output_shape, True),
        normal(problem.input_shape, True).detach().requires_grad_(),
        tuple(map(Parameter, weights)),
        Parameter(normal([problem.out_channels], False)) if bias else None,
    )


def public_function(problem: Problem, sample: Sample) -> Forward:
    """`fastdw.depthwise_conv` or `fastdw.separable_conv` with every argument but the input."""
    name, weights, options = schema.arguments(sample.weights, problem.options)
    stride, before, dilation, after = problem.window
    padding = before if before == after else tuple(zip(before, after, strict=True))
    function = getattr(functional, name)
    return bind(function, *weights, sample.bias, stride, padding, dilation, **options)


def bind(function: Callable[..., Tensor], *trailing: object, **options: object) -> Forward:
    if options:
        return lambda input: function(input, *trailing, **options)
    return lambda input: function(input, *trailing)


def forward_backward(forward: Forward, sample: Sample) -> tuple[Tensor, ...]:
    """The output, then the gradient of each of the sample's leaves."""
    output = forward(sample.input)
    return (output.detach(), *torch.autograd.grad(output, sample.leaves, sample.grad_output))


def compile_ahead(problems: Iterable[Problem]) -> None:
    """Compiles the problems' kernels in parallel. A failure is left for the call to raise."""
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        # Large filters take ten times as long as small ones, so they start first.
        for problem in sorted(dict.fromkeys(problems), key=lambda each: -each.taps):
            pool.submit(_prepare, problem)
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(problem: Problem) -> None:
    dispatch.plan(problem).prepare()
