"""The tiled kernels that do the work of the BatchNorms before and after them."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from support import DTYPES, needs_nvrtc

from fastdw import activations, bounds, dispatch, oracle
from fastdw.backends.cuda import compiler, depthwise, planner, search, tiled
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.runtime import unspilled
from fastdw.backends.measuring import measured
from fastdw.bench.samples import make_problem, random_sample

ALL = (True, True, True)
# Geometry, dtype, channels_last, activation, and the mean in deviations.
CASES = {
    "3x3": (((2, 20, 17, 15), 3, 1, 1), "bf16", True, "relu6", 3),
    "3x3 planes": (((2, 5, 17, 15), 3, 1, 1), "bf16", False, "silu", 3),
    "strided": (((2, 6, 13, 20), 3, 2, ((0, 1), (1, 2))), "fp32", True, "gelu", 1000),
    "multiplier": (((2, 3, 12, 19), (3, 2), (2, 1), 1, (1, 2), 2), "fp32", False, None, 1000),
    "short axes": (((3, 10, 7, 7), 5, 1, 2), "fp16", True, "hardswish", 100),
    "1-D": (((2, 3, 70), 4, 1, 3), "fp16", False, "relu", 100),
}


def prepared(name, device):
    """A problem, its normalising plan, a sample whose input is off centre, and a table."""
    geometry, dtype, channels_last, activation, offset = CASES[name]
    problem = make_problem(
        *geometry, dtype=DTYPES[dtype], channels_last=channels_last, device=device
    )
    sample = random_sample(problem)
    table = torch.randn(4, problem.channels, device=device)
    table[0] += offset
    table[1] = torch.nan  # The variance is not needed.
    table[2:] *= 2
    sample.input.data += table[0].view(-1, *[1] * problem.dims)
    sample = sample._replace(weights=[sample.weights[0].detach().contiguous()])
    return problem, dispatch.plan(problem).normalising(activation), sample, table


def assert_right(name, problem, results, sample, table):
    """Against float64. An activated value that fp32 puts near a tie may round either way."""
    mean, _, scale, bias = table.double().view(4, -1, *[1] * problem.dims)
    z = (sample.input.detach().double() - mean) * scale + bias
    value = activations.FUNCTIONS.get(CASES[name][3], torch.clone)(z)
    noise = 1e-6 * (z.abs() + bias.abs())
    low, high = ((value + sign * noise).to(problem.dtype).double() for sign in (-1, 1))
    grad, weight = sample.grad_output, sample.weights[0]
    truths = oracle.exact(problem, grad, low, [weight], sample.bias)
    sizes = oracle.exact(problem, grad.abs(), high.abs(), [weight.abs()], sample.bias.abs())
    output, _, to_weight, _ = oracle.exact(problem, grad.abs(), high - low, [weight.abs()], None)
    doubts = output, 0, to_weight, 0
    for result, truth, size, doubt in zip(results, truths, sizes, doubts, strict=True):
        if result is not None:
            error = doubt + bounds.summation(grad[:, 0].numel()) * size
            allowed = bounds.Bounded(truth, error).rounded(problem.dtype).error
            assert ((result - truth).abs() <= allowed).all()


def both_passes(plan, sample, table, needs=ALL):
    weights = [*sample.weights, table]
    with torch.no_grad():
        output = plan.forward(sample.input, weights, sample.bias)
        return output, *plan.backward(sample.grad_output, sample.input, weights, needs)


@pytest.mark.parametrize("name", CASES)
def test_both_passes_read_the_activated_input(cuda_device, monkeypatch, name):
    monkeypatch.delattr(depthwise, "_NormalisedFirst")
    problem, plan, sample, table = prepared(name, cuda_device)
    results = both_passes(plan, sample, table)
    assert all(result is not None for result in results)
    assert_right(name, problem, results, sample, table)


def test_the_weight_gradient_alone_and_the_statistics(cuda_device):
    problem, plan, sample, table = prepared("3x3", cuda_device)
    results = []

    def convolve():
        results.extend(both_passes(plan, sample, table, (False, True, False)))
        return results[0]

    output, moments = measured(convolve)
    assert [result is None for result in results] == [False, True, False, True]
    assert_right("3x3", problem, results, sample, table)
    count, mean, _ = moments.double().unbind(-1)
    torch.testing.assert_close(
        (count * mean).sum(1), output.double().sum((0, 2, 3)), rtol=1e-5, atol=1e-3
    )


def spread(problem, rows):
    return rows.double().view(len(rows), -1, *[1] * problem.dims)


def passed_back(activation, z, grad):
    return activations.gradient(activation, z, grad) if activation else grad


@pytest.mark.parametrize(
    ("name", "pulled", "needs"),
    [
        ("3x3", "relu6", ALL),
        ("3x3 planes", "silu", ALL),
        ("strided", None, (True, False, False)),
        ("multiplier", "hardswish", ALL),
        ("1-D", "relu", (False, True, False)),
    ],
)
def test_the_backward_pulls_and_gates(cuda_device, monkeypatch, name, pulled, needs):
    monkeypatch.setattr(tiled, "LINKING_MARGIN", 0.01)
    problem, plan, sample, table = prepared(name, cuda_device)
    activation, offset = CASES[name][3:]
    input, grad, weight = sample.input.detach(), sample.grad_output, sample.weights[0]
    after, slopes = torch.randn(6, problem.out_channels, device=cuda_device).split(4)
    after[0] += offset
    output = (torch.randn_like(grad) + spread(problem, after)[0]).to(grad)
    linked = plan.linked_backward(needs, pulled)
    assert (linked.pulls, linked.gates) == (True, needs[0])
    grads, sums = linked.run(grad, (output, after, slopes), input, table, [weight])
    assert [each is not None for each in (*grads, sums)] == [*needs, needs[0]]

    mean, _, scale, bias, shift, slope = spread(problem, torch.cat((after, slopes)))
    gap = output - mean
    pull = passed_back(pulled, gap * scale + bias, grad.double()) * scale - gap * slope - shift
    size = (2 * grad * scale).abs() + (gap * slope).abs() + shift.abs()
    mean, _, scale, bias = spread(problem, table)
    gap = input - mean
    z = gap * scale + bias
    value = activations.FUNCTIONS.get(activation, torch.clone)(z)
    _, to_input, to_weight, to_bias = oracle.exact(problem, pull, value, [weight], sample.bias)
    sizes = oracle.exact(problem, size, z.abs(), [weight.abs()], sample.bias)[1:]
    gated = passed_back(activation, z, to_input)
    noise, rounding = bounds.summation(input[:, 0].numel()), torch.finfo(problem.dtype).eps
    # The weight's gradient meets the rounded value.
    errors = 2 * noise * sizes[0], (noise + rounding / 2) * sizes[1], noise * sizes[2]
    for result, truth, error in zip(grads, (gated, to_weight, to_bias), errors, strict=True):
        allowed = bounds.Bounded(truth, error).rounded(problem.dtype).error
        assert result is None or ((result - truth).abs() <= allowed).all()
    axes = [0, *range(2, input.dim())]
    for i, factor in enumerate((1, gap) if needs[0] else ()):
        error = sums[..., i].double().sum(1) - (gated * factor).sum(axes)
        assert (error.abs() <= (errors[0] * factor).abs().sum(axes)).all()


def test_a_kernel_that_does_not_fit_is_replaced_by_two_steps(cuda_device, monkeypatch):
    choose = planner.choose

    def plain_only(*arguments, extras, **keywords):
        return None if extras.normalises else choose(*arguments, extras=extras, **keywords)

    monkeypatch.setattr(planner, "choose", plain_only)
    problem, plan, sample, table = prepared("3x3", cuda_device)
    assert_right("3x3", problem, both_passes(plan, sample, table), sample, table)


@pytest.mark.parametrize(
    ("kernel", "multiplier", "activation", "offered"),
    [
        (3, 1, "silu", True),
        (3, 1, "gelu", False),
        (5, 1, "relu6", True),
        (13, 1, None, False),
        (3, 3, None, False),
    ],
)
def test_it_is_offered_where_it_pays(kernel, multiplier, activation, offered):
    problem = make_problem(
        (128, 96, 56, 56), kernel, 1, kernel // 2, 1, multiplier,
        dtype=torch.bfloat16, channels_last=True,
    )  # fmt: skip
    plain = depthwise.plan(problem, Emulator())
    searched = search.Searched(problem, {"planned": lambda: plain}, plain)
    assert (plain.normalising(activation) is not None) == offered
    assert searched.normalising(activation) is plain.normalising(activation)


@pytest.mark.parametrize(
    ("kernel", "activation", "gates", "pulls"),
    [(3, "relu6", True, True), (5, "silu", True, False), (3, "gelu", False, False)],
)
def test_the_backward_is_linked_where_that_pays(kernel, activation, gates, pulls):
    problem = make_problem(
        (128, 96, 56, 56), kernel, 1, kernel // 2, dtype=torch.bfloat16, channels_last=True
    )
    extras, needs = tiled.Extras(normalises=True, activation=activation), tiled.Needs(*ALL)
    choices = *tiled.links(needs, extras, activation), extras
    best = next(each for each in choices if any(tiled.options(problem, needs, H100, each)))
    assert (best.gates, best.pulls) == (gates, pulls)


@needs_nvrtc
def test_sm_90_has_no_spills():
    runtime = SimpleNamespace(device=H100, spills=lambda kernel: compiler.build(kernel, 90).spills)
    for channels_last, needs in product((False, True), (None, tiled.Needs(*ALL))):
        problem = make_problem(
            (128, 144, 56, 56), 3, 1, 1, dtype=torch.bfloat16, channels_last=channels_last
        )
        extras = tiled.Extras(measures=needs is None, normalises=True, activation="silu")
        assert unspilled(partial(planner.choose, problem, needs, extras=extras), runtime)
        if needs:
            extras = extras._replace(gates=True, pulls=True, pulled="relu6")
            assert unspilled(partial(planner.choose, problem, needs, extras=extras), runtime)
