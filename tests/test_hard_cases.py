"""Inputs of the kinds that have broken other kernels, from hard_cases.json."""

import json
from contextlib import nullcontext

import pytest
import torch
from support import TESTS, assert_matches_oracle, is_emulated, run_python, torch_depthwise
from torch import func, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import fastdw
from fastdw import dispatch, oracle
from fastdw.backends.cuda import general, tiled, tiles
from fastdw.backends.cuda.device import H100
from fastdw.bench.samples import (
    Sample,
    forward_backward,
    make_problem,
    public_function,
    random_sample,
)

CASES = {case["id"]: case for case in json.loads((TESTS / "hard_cases.json").read_text())}
BIG = [name for name, case in CASES.items() if case.get("big")]
SLOW = [name for name, case in CASES.items() if case.get("slow") and name not in BIG]
ORDINARY = [name for name in CASES if name not in BIG + SLOW]


def problem_of(case, device="cpu"):
    return make_problem(
        (case["n"], case["c"], *case["size"]),
        *(case[key] for key in ("kernel", "stride", "padding", "dilation", "multiplier")),
        dtype=getattr(torch, case["dtype"]),
        channels_last=case["layout"] == "channels_last",
        device=device,
    )


def shifted(tensor):
    storage = tensor.new_full([tensor.numel() + 1], torch.nan)
    return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


@torch.no_grad()
def sample_of(case, problem):
    grad, x, (weight,), bias = random_sample(problem, case["bias"])
    if view := case.get("x_view"):
        wide = x.new_empty(case["n"], *case["size"], view["channel_slice_of"]).movedim(-1, 1)
        x = wide[:, view["start"] : view["start"] + case["c"]].copy_(x)
    if case.get("weight_view") == "channels_last":
        weight = weight.new_empty(len(weight), *weight.shape[2:], 1).movedim(-1, 1).copy_(weight)
    else:
        weight = weight.clone(memory_format=torch.contiguous_format)
    if case.get("values") == "ones":
        x.fill_(1)
    if case.get("grad") == "other_layout":
        grad = grad.contiguous(memory_format=torch.channels_last)
    elif case.get("grad") == "expanded":
        grad = grad.new_ones(()).expand_as(grad)
    elif case.get("grad") == "cancelling":
        grad.fill_(1)[case["n"] // 2 :] = -1
    if case.get("storage_offset"):
        grad, x, weight, bias = map(shifted, (grad, x, weight, bias))
    x, weight, bias = (t if t is None else t.detach().requires_grad_() for t in (x, weight, bias))
    return Sample(grad, x, (weight,), bias)


def prepare(name, device):
    problem = problem_of(CASES[name], device)
    sample = sample_of(CASES[name], problem)
    return problem, sample, public_function(problem, sample)


@pytest.mark.parametrize("name", ORDINARY)
def test_values_and_gradient_strides(device, name):
    # Our kernels have no float64: those cases run on them in fp32.
    case = CASES[name] | ({"dtype": "float32"} if CASES[name]["dtype"] == "float64" else {})
    problem = problem_of(case, device)
    sample = sample_of(case, problem)
    results = forward_backward(public_function(problem, sample), sample)
    ratios = oracle.error_ratios(problem, [*results, None][:4], *sample)
    assert max(ratios.values()) <= 1, ratios
    assert results[2].stride() == sample.weights[0].stride()


@pytest.mark.parametrize("name", SLOW)
def test_values_of_the_speed_cases(device, name):
    """A few channels of each, which keeps the axes that they are about."""
    assert_matches_oracle(problem_of(CASES[name] | {"c": 8, "n": 1}, device))


@pytest.mark.parametrize("length", range(1021, 1031))
def test_lengths_around_a_power_of_two(device, length):
    assert_matches_oracle(problem_of(CASES["len_1026"] | {"size": [length], "c": 4}, device))


@pytest.mark.parametrize("name", ["c1_weight_cl", "map_1x1_cl", "fake_strides", "fake_strides_1d"])
def test_real_fake_and_torch_layouts_agree(device, name):
    problem, (_, x, (w,), _), _ = prepare(name, device)
    arguments = (x, w, None, *problem.window[:3])
    expected = torch_depthwise(*arguments).permute(0, *range(2, x.dim()), 1).is_contiguous()
    fake = torch.ops.fastdw.depthwise_conv(x.to("meta"), w.to("meta"), *arguments[2:])
    for backend in (nullcontext(), fastdw.backend("torch")):
        with backend:
            real = torch.ops.fastdw.depthwise_conv(*arguments)
        assert real.stride() == fake.stride()
        assert real.movedim(1, -1).is_contiguous() == expected


def test_an_empty_batch_gives_zero_gradients(device):
    problem, sample, forward = prepare("empty_batch", device)
    output, grad_input, *grads = forward_backward(forward, sample)
    assert output.shape == grad_input.shape == (0, 20, 100, 100)
    assert not any(grad.any() for grad in grads)
    assert dispatch.plan(problem).name == "empty"


def test_long_sums_in_half_precision_are_exact(device):
    _, sample, forward = prepare("bf16_bias_sum", device)
    assert forward_backward(forward, sample)[3].tolist() == [1600, 1600]
    _, sample, forward = prepare("fp16_wgrad_cancel", device)
    assert not any(grad.any() for grad in forward_backward(forward, sample)[2:])


def test_nan_tail(device):
    _, sample, forward = prepare("nan_tail", device)
    x = sample.input.detach()
    x[5, 0, -4:] = torch.nan
    assert forward(x).isnan().nonzero().tolist() == [[5, 0, i] for i in range(8, 12)]


def test_repeat_bitwise(device):
    _, sample, forward = prepare("repeat_bitwise", device)
    first = forward_backward(forward, sample)
    for _ in range(1 if is_emulated(device) else 20):  # The emulator runs each launch twice.
        assert all(map(torch.equal, first, forward_backward(forward, sample)))


def test_module_attributes(device):
    ours = fastdw.nn.DepthwiseConv2d(4, 4, 31, padding=15, bias=False, device=device)
    names = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
    )
    theirs = nn.Conv2d(*(getattr(ours, name) for name in names), bias=False, device=device)
    theirs.load_state_dict(ours.state_dict())
    x = prepare("padding_attribute", device)[1].input
    assert_close(ours(x).double(), theirs.double()(x.double()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    _, sample, forward = prepare("autocast_both", device)
    with torch.autocast(device, dtype):
        output, *grads = forward_backward(forward, sample)
    assert [t.dtype for t in (output, *grads)] == [dtype] + [torch.float32] * 3


def test_gradgrad():
    problem, sample, _ = prepare("gradgrad", "cpu")

    def forward(*leaves):
        return torch.ops.fastdw.depthwise_conv(*leaves, *problem.window)

    assert gradcheck(forward, sample.leaves, fast_mode=True)
    assert gradgradcheck(forward, sample.leaves, fast_mode=True)


def test_func_transforms():
    _, (_, x, (w,), _), forward = prepare("func_transforms", "cpu")
    results = []
    for f in (forward, lambda x: torch_depthwise(x, w, padding=1)):

        def loss(x, f=f):
            return f(x).sin().sum()

        transformed = (func.grad(loss), func.vmap(func.grad(loss)), func.hessian(loss))
        results.append([func.jvp(f, (x,), (x,)), func.jacfwd(f)(x), *(g(x) for g in transformed)])
    assert_close(*results)


def test_no_native_library():
    program = """
import sys
sys.modules["fastdw._C"] = None
import torch, fastdw
print(fastdw.depthwise_conv(torch.ones(1, 4, 8), torch.ones(4, 1, 3), padding=1)[0, 0].tolist())
"""
    assert json.loads(run_python("-c", program)) == [2, 3, 3, 3, 3, 3, 3, 2]


@pytest.mark.gpu
def test_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with fastdw.backend("cuda"), torch.cuda.device(0):
        assert_matches_oracle(problem_of(CASES["second_gpu"], "cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_graph_replay(fresh_plans):
    problem, sample, forward = prepare("graph_replay", "cuda")
    graph = torch.cuda.CUDAGraph()
    with fastdw.backend("cuda"), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = forward_backward(forward, sample)
    with torch.no_grad():
        for tensor in (sample.grad_output, *sample.leaves):
            tensor.normal_()
    graph.replay()
    assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1


@pytest.mark.parametrize("name", BIG)
def test_no_gpu_offset_overflows(name):
    """Without allocating: only the corner of a tile has a 64-bit offset in the tiled kernels."""
    problem = problem_of(CASES[name])
    elements = max(
        torch.Size(shape).numel() for shape in (problem.input_shape, problem.output_shape)
    )
    wide = dict(general.convolution(problem, False).kernel.config)["Index"] == "i64"
    assert wide or elements < 2**31
    assert not wide or elements >= 2**30
    for needs in (None, tiled.Needs(True, True, True)):
        if launch := tiles.ranked(tiled.options(problem, needs, H100)):
            for view in (launch.params.source, launch.params.owned):
                true = [step * problem.dtype.itemsize for step in problem.strides(view.shape)]
                assert all(
                    a == b or n == 1 for a, b, n in zip(view.stride, true, view.shape, strict=True)
                )
                assert sum((n - 1) * step for n, step in zip(view.box, true, strict=True)) < 2**31


@pytest.mark.big
@pytest.mark.parametrize("name", BIG)
def test_big(device, name):
    """Compares the last sample's first and last channel with the oracle; then their gradients."""
    if is_emulated(device):
        pytest.skip("too slow to emulate")
    case = CASES[name]
    problem = problem_of(case, device)
    x = torch.empty_strided(
        problem.input_shape,
        problem.strides(problem.input_shape),
        dtype=problem.dtype,
        device=device,
    )
    if view := case.get("x_view"):
        x = x.new_empty(1, *case["size"], view["channel_slice_of"]).mT[:, : case["c"]]
    weight = torch.randn(problem.parameter_shapes[0], device=device).to(problem.dtype)
    # Zeros elsewhere, so that the parameters' gradients are those of what is compared.
    x.zero_()[-1, [0, -1]] = torch.randn(2, *case["size"], device=device).to(problem.dtype)
    filters = [*range(problem.multiplier), *range(-problem.multiplier, 0)]
    arguments = problem.window[:3]
    output = fastdw.depthwise_conv(x, weight, None, *arguments)
    part = problem._replace(batch=1, channels=2)
    grad, tensors = output[-1:, filters], (x[-1:, [0, -1]], [weight[filters]], None)
    ratios = oracle.error_ratios(part, [grad, None, None, None], grad, *tensors)
    # The output serves as the gradient, and the input's gradient needs no input: memory is short.
    backward = torch.ops.fastdw.depthwise_conv_backward
    grad_weight = backward(output.div_(4096), x, weight, [False, True, False], *arguments)[1]
    grad = output[-1:, filters]
    x = torch.empty_like(x)
    grad_input = backward(output, x, weight, [True, False, False], *arguments)[0]
    results = [None, grad_input[-1:, [0, -1]], grad_weight[filters], None]
    ratios |= oracle.error_ratios(part, results, grad, *tensors)
    assert len(ratios) == 3
    assert max(ratios.values()) <= 1, ratios
