"""Compares a converted model with the original."""

import copy
import sys

import torch
from torch import nn

import fastdw


def unsettled(model):
    """Moves BatchNorm layers, and gains that start near zero, off values that hide faults."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is not None:
            layer.running_mean.uniform_(-0.2, 0.2)
            layer.running_var.uniform_(0.7, 1.4)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.rand_like(parameter), alpha=0.2)
    return model


def smoothed(model):
    """Takes out the kinks. Rounding moves a few values across them, which changes a large model's
    gradients by 1e-3 or more, in torch's own fp32 too. Without them the change is about 1e-5.
    """
    for layer in model.modules():
        if isinstance(layer, (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid)):
            layer.__class__ = nn.SiLU
        elif type(layer).__name__ in ("MaxPool2d", "MaxPool2dSame"):
            is_timms = type(layer) is not nn.MaxPool2d
            layer.__class__ = sys.modules["timm.layers"].AvgPool2dSame if is_timms else nn.AvgPool2d
            layer.count_include_pad, layer.divisor_override = True, None
    return model


def twins(model):
    """The model, and an accelerated copy."""
    return unsettled(model), fastdw.accelerate(copy.deepcopy(model))


def flat(value):
    if isinstance(value, torch.Tensor):
        return value.reshape(-1).double()
    return torch.cat([flat(each) for each in value if each is not None] or [torch.zeros(1)])


def distance(actual, expected):
    actual, expected = flat(actual), flat(expected)
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def outcome(model, input, training, gradients):
    """The output, the gradients and the buffers after one call."""
    torch.manual_seed(1)  # For dropout.
    model.train(training).zero_grad()
    leaf = input.clone().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        output = model(leaf * 1)
    found = {"output": output}
    if gradients:
        values = flat(output)
        (values * torch.arange(len(values), device=values.device).cos()).sum().backward()
        found |= {"input": leaf.grad, "parameters": [p.grad for p in model.parameters()]}
    return found | {"buffers": [b.clone() for b in model.buffers() if b.is_floating_point()]}


MODES = {
    "train": (True, True),
    "frozen": (False, True),
    "infer": (False, False),
    "calibrate": (True, False),
}


def assert_same(plain, fast, input, tolerance=1e-4, modes=("train", "frozen", "infer")):
    for mode in modes:
        expected, actual = (outcome(model, input, *MODES[mode]) for model in (plain, fast))
        for name in expected:
            assert distance(actual[name], expected[name]) <= tolerance, (mode, name)
        if isinstance(expected["output"], torch.Tensor):
            for trait in ("shape", "dtype"):
                assert getattr(actual["output"], trait) == getattr(expected["output"], trait)
            assert actual["output"].is_contiguous() == expected["output"].is_contiguous(), mode


def notes(model, input):
    """Each listed layer's kernel and note."""
    return {row.layer: row[2:] for row in fastdw.explain(model, input).rows}


def is_plain(model):
    return not any(type(layer).__module__.startswith("fastdw") for layer in model.modules())
