"""Who is timed: fastdw through one of its interfaces, and PyTorch through the like one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastdw.bench import cudnn
from fastdw.bench.samples import Forward, Sample, bind, public_function
from fastdw.nn import DepthwiseConv1d, DepthwiseConv2d, SeparableConv2d
from fastdw.problem import Problem

OURS, TORCH, CUDNN = "fastdw", "torch", "cudnn"
ONNX_RUNTIME, BESIDE = "ort", "beside"  # The second is fastdw on another backend.
COMPILED, PLAIN = "compiled", "plain"  # Only for blocks.

Contender = Callable[[Problem, Sample], Forward]
Convolution = Callable[..., Tensor]


def contenders(interface: str, device: torch.device) -> dict[str, Contender]:
    """The baselines come first: PyTorch keeps the first cuDNN engine that it picks for a shape,
    and that must be the one that its timed search finds.
    """
    ours, theirs = INTERFACES[interface]
    return {TORCH: theirs, **({CUDNN: forced_cudnn} if device.type == "cuda" else {}), OURS: ours}


def _our_operator(problem: Problem, sample: Sample) -> Forward:
    ops = torch.ops.fastdw
    operator = ops.separable_conv if problem.pointwise else ops.depthwise_conv
    return bind(operator, *sample.weights, sample.bias, *problem.window[:3])


def _torch_operator(problem: Problem, sample: Sample) -> Forward:
    return _steps(_convolution(torch.ops.aten, problem), problem, sample)


def _torch_function(problem: Problem, sample: Sample) -> Forward:
    return _steps(_convolution(nn.functional, problem), problem, sample)


def forced_cudnn(problem: Problem, sample: Sample) -> Forward:
    depthwise = cudnn.conv2d if problem.dims == 2 else _on_one_row(cudnn.conv2d)
    return _steps(depthwise, problem, sample, _convolution(nn.functional, problem))


def _convolution(namespace: Any, problem: Problem) -> Convolution:
    if problem.dims == 2:
        return namespace.conv2d
    # `conv1d` would transpose an (N, L, C) input, which makes it too easy to beat.
    return _on_one_row(namespace.conv2d) if problem.channels_last else namespace.conv1d


def _on_one_row(conv2d: Convolution) -> Convolution:
    def conv1d(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        if geometry:
            stride, padding, dilation, groups = geometry
            geometry = ((1, *stride), (0, *padding), (1, *dilation), groups)
        return conv2d(input.unsqueeze(2), weight.unsqueeze(2), bias, *geometry).squeeze(2)

    return conv1d


def _steps(
    depthwise: Convolution, problem: Problem, sample: Sample, pointwise: Convolution | None = None
) -> Forward:
    weights, bias, second = sample.weights, sample.bias, pointwise or depthwise
    geometry = (*problem.window[:3], problem.channels)
    if not problem.pointwise:
        return bind(depthwise, weights[0], bias, *geometry)
    return lambda input: second(depthwise(input, weights[0], None, *geometry), weights[1], bias)


def _our_module(problem: Problem, sample: Sample) -> Forward:
    if problem.dims == 1 or not problem.pointwise:
        return _module((DepthwiseConv1d, DepthwiseConv2d)[problem.dims - 1], problem, sample)
    sizes = (problem.channels, problem.pointwise, problem.parameter_shapes[0][2:])
    module = SeparableConv2d(
        *sizes, *problem.window[:3], depth_multiplier=problem.multiplier, device="meta"
    )
    _adopt([module.depthwise, module.pointwise], sample)
    return module


def _torch_module(problem: Problem, sample: Sample) -> Forward:
    return _module((nn.Conv1d, nn.Conv2d)[problem.dims - 1], problem, sample)


def _module(depthwise: Any, problem: Problem, sample: Sample) -> Forward:
    middle, _, *kernel = problem.parameter_shapes[0]
    geometry = (kernel, *problem.window[:3], problem.channels)
    steps = [depthwise(problem.channels, middle, *geometry, device="meta")]
    if problem.pointwise:
        dense = (nn.Conv1d, nn.Conv2d)[problem.dims - 1]
        steps.append(dense(middle, problem.pointwise, 1, device="meta"))
    _adopt(steps, sample)
    return nn.Sequential(*steps) if problem.pointwise else steps[0]


def _adopt(steps: list[Any], sample: Sample) -> None:
    for step, weight in zip(steps, sample.weights, strict=True):
        step.weight, step.bias = weight, None
    steps[-1].bias = sample.bias


def _compiled(contender: Contender) -> Contender:
    return lambda problem, sample: torch.compile(
        contender(problem, sample), fullgraph=True, dynamic=False
    )


INTERFACES: dict[str, tuple[Contender, Contender]] = {
    "operator": (_our_operator, _torch_operator),
    "function": (public_function, _torch_function),
    "module": (_our_module, _torch_module),
    "compiled": (_compiled(public_function), _compiled(_torch_function)),
}
