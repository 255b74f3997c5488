"""The CPU kernels for the dense layers that fastdw runs."""

import copy
import os
import random

import pytest
import torch
from support import fenced

import fastdw
from fastdw import dense
from fastdw.backends import cpu, cpu_dense
from fastdw.backends.cpu_dense import DenseKernels
from fastdw.nn import ACBlock, DOConv2d

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
WINOGRAD, DIRECT = ["forward", "input_gradient", "weight_gradient"], ["weight_gradient"]
# Input shape, outputs, kernel, stride and padding. Each is cut in the way that it names.
CUTS = {
    "one tile": ((1, 40, 7, 7), 50, (3, 2), 1, 1),
    "stacked samples": ((23, 70, 5, 6), 37, (2, 3), 1, 1),
    "slabs": ((3, 9, 60, 50), 11, (2, 1), 1, (1, 0)),
    "spans of rows": ((2, 5, 3, 1300), 7, (2, 3), (1, 2), 2),
    "groups and a tail": ((2, 131, 20, 19), 9, (5, 5), 2, 2),
}
WINOGRAD_CUTS = {
    "filters mapped on the way": ((2, 150, 7, 7), 141, (3, 3), 1, 1),
    "filters too large to pack": ((5, 368, 13, 11), 368, (3, 3), 1, 1),
    "stacked samples": ((23, 64, 5, 6), 80, (3, 3), 1, 1),
    "slabs": ((3, 16, 61, 50), 11, (3, 1), 1, (1, 0)),
    "spans of rows": ((2, 33, 5, 1301), 16, (3, 3), 1, (0, 2)),
    "more than one depth": ((2, 290, 20, 19), 9, (1, 3), 1, (0, 1)),
    "outputs that read only padding": ((2, 16, 3, 2), 16, (3, 3), 1, 5),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def noting(name, run):
        return lambda *arguments: calls.append(name) or run(*arguments)

    for name in WINOGRAD:
        monkeypatch.setattr(DenseKernels, name, noting(name, getattr(DenseKernels, name)))
    return calls


def passes(convolve, tensors, grad, geometry):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = convolve(*leaves, *geometry, 1)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def assert_matches_float64(tensors, geometry, at_end=True):
    """Winograd's rounding errors follow the whole patch and filter, and not each product."""
    grad = torch.randn_like(torch.conv2d(*tensors, *geometry))
    given = [fenced(tensor, at_end) for tensor in (grad, *tensors)]
    found = passes(dense.conv2d, given[1:], given[0], geometry)
    wide = [tensor.double() for tensor in tensors]
    expected = passes(torch.conv2d, wide, grad.double(), geometry)
    scales = passes(torch.conv2d, [t.abs() for t in wide], grad.double().abs(), geometry)
    for ours, truth, scale in zip(found, expected, scales, strict=True):
        assert (ours - truth).abs().max() <= 1e-6 * scale.max()
    assert (found[0].stride(), found[2].stride()) == (grad.stride(), tensors[1].stride())
    return given, found


@layouts
@pytest.mark.parametrize(
    ("layer", "runs"),
    [
        pytest.param(layer, runs, id=f"{kind}: {name}")
        for kind, cuts, runs in (("direct", CUTS, DIRECT), ("winograd", WINOGRAD_CUTS, WINOGRAD))
        for name, layer in cuts.items()
    ],
)
def test_cuts_are_right_and_the_same_on_any_number_of_threads(
    cpu_build, kernel_calls, layer, runs, layout
):
    shape, outputs, kernel, *geometry = *layer, 1
    images = torch.randn(shape), torch.randn(outputs, shape[1], *kernel)
    tensors = [*(image.contiguous(memory_format=layout) for image in images), torch.randn(outputs)]
    given, alone = assert_matches_float64(tensors, geometry)
    ours = slice(3 - len(runs), 3)
    for threads in (2, 7):
        torch.set_num_threads(threads)
        found = passes(dense.conv2d, given[1:], given[0], geometry)
        assert all(map(torch.equal, found[ours], alone[ours]))
    assert kernel_calls == runs * 3


@pytest.mark.parametrize("is_winograd", [False, True])
def test_random_layers_stay_inside_their_tensors(cpu_build, kernel_calls, monkeypatch, is_winograd):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # It crashes on some paddings.
    draw, count = random.Random(0), int(os.environ.get("FASTDW_DRAWS", 100))
    for _ in range(count):
        kernel, stride, dilation = ([draw.choice([1, 1, 2, 3, 5]) for _ in "hw"] for _ in range(3))
        if is_winograd:
            kernel, stride, dilation = draw.choice([(3, 3), (3, 1), (1, 3)]), (1, 1), (1, 1)
        spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
        padding = [draw.randint(0, span + 1) for span in spans]
        size = [max(draw.randint(1, 24), s - 2 * p) for s, p in zip(spans, padding, strict=True)]
        channels, outputs = (draw.choice([16, 32, *[draw.randint(2, 70)] * 3]) for _ in "io")
        batch = draw.randint(1, 4)
        images = torch.randn(batch, channels, *size), torch.randn(outputs, channels, *kernel)
        formats = [draw.choice([torch.contiguous_format, torch.channels_last]) for _ in images]
        tensors = [t.contiguous(memory_format=f) for t, f in zip(images, formats, strict=True)]
        geometry = [*map(tuple, (stride, padding, dilation))]
        assert_matches_float64([*tensors, torch.randn(outputs)], geometry, draw.random() < 0.5)
    assert kernel_calls.count("weight_gradient") == count
    assert not is_winograd or kernel_calls == WINOGRAD * count


def test_winograd_is_as_accurate_as_the_direct_sum(cpu_build):
    tensors = [torch.randn(4, 128, 14, 14).relu(), torch.randn(128, 128, 3, 3), torch.randn(128)]
    grad = torch.randn(4, 128, 14, 14)
    exact = passes(torch.conv2d, [t.double() for t in tensors], grad.double(), (1, 1, 1))
    for ours, truth in zip(passes(dense.conv2d, tensors, grad, (1, 1, 1)), exact, strict=True):
        assert (ours - truth).norm() < 5e-7 * truth.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("holder", ["input", "weight", "grad"])
def test_values_that_are_not_finite_go_where_torchs_do(cpu_build, kernel_calls, holder, value):
    shapes = {"input": (2, 4, 5, 6), "weight": (5, 4, 3, 3), "grad": (2, 5, 5, 6)}
    places = range(shapes[holder][2] * shapes[holder][3])
    for place in places:
        given = {name: torch.rand(shape) / 4 for name, shape in shapes.items()}
        given[holder][1, 2].view(-1)[place] = value
        tensors = [given["input"], given["weight"], torch.ones(5)]
        found, expected = (
            passes(f, tensors, given["grad"], (1, 1, 1)) for f in (dense.conv2d, torch.conv2d)
        )
        for ours, theirs in zip(found, expected, strict=True):
            scale = theirs.nan_to_num(0, 0, 0).max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * scale, equal_nan=True)
    assert kernel_calls == WINOGRAD * len(places)


def test_a_function_mode_sees_the_convolution(cpu_build):
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, layer, input = [], DOConv2d(4, 4, 3), torch.randn(1, 4, 5, 5)
    layer(input)
    with Noting():
        layer(input)
    assert seen.count(torch.conv2d) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"weight": torch.zeros(4, 2, 3, 3)},
        {"weight": torch.zeros(4, 3, 3, 3, dtype=torch.float64)},
        {"bias": torch.zeros(3)},
        {"bias": torch.zeros(4, dtype=torch.float16)},
        {"input": torch.zeros(2, 3, 2, 5), "padding": 0},
        {"stride": 0},
        {"stride": 1.0},
        {"padding": (1, -1)},
        {"padding": (1, 1, 1)},
        {"padding": "full"},
        {"padding": "same", "stride": 2},
    ],
    ids=lambda change: " ".join(change),
)
def test_bad_arguments_get_torchs_error(kernel_calls, change):
    tensors = {"input": torch.zeros(2, 3, 5, 5), "weight": torch.zeros(4, 3, 3, 3), "bias": None}
    arguments = tensors | {"stride": 1, "padding": 1, "dilation": 1, "groups": 1} | change
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.conv2d(*arguments.values())
    with fastdw.backend("cpu"), pytest.raises(expected.type) as found:
        dense.conv2d(*arguments.values())
    assert (str(found.value), kernel_calls) == (str(expected.value), [])


def test_a_sliced_input_and_an_expanded_gradient(cpu_build, kernel_calls):
    input, weight = torch.randn(2, 12, 9, 20)[:, 2:9, :, ::2], torch.randn(5, 7, 3, 3)
    tensors, grad = [input, weight, torch.randn(10)[::2]], torch.ones(()).expand(2, 5, 9, 10)
    found, expected = (passes(f, tensors, grad, (1, 1, 1)) for f in (dense.conv2d, torch.conv2d))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert kernel_calls == WINOGRAD


@pytest.mark.parametrize(
    ("stride", "runs", "masks"),
    [(1, [*WINOGRAD[:2], *WINOGRAD[1:]], []), (2, DIRECT, [[True, False, False]] * 2)],
)
def test_no_gradient_is_computed_twice_or_unasked(
    cpu_build, kernel_calls, monkeypatch, stride, runs, masks
):
    asked, backward = [], dense._torch_backward
    monkeypatch.setattr(dense, "_torch_backward", lambda *a: asked.append(a[-1]) or backward(*a))
    shapes = (2, 3, 5, 5), (4, 3, 3, 3), (4,)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    loss = dense.conv2d(*leaves, stride, 1, 1, 1).sum()
    torch.autograd.grad(loss, leaves[0], retain_graph=True)
    loss.backward()
    assert (kernel_calls, asked) == (runs, masks)


def test_second_derivatives_are_torchs(cpu_build):
    def penalty(convolve):
        input, weight = (tensor.clone().requires_grad_() for tensor in tensors)
        output = convolve(input, weight, None, 1, 1, 1, 1).relu_()
        grads = torch.autograd.grad(output.square().sum(), (input, weight), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (input, weight))

    tensors = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)
    torch.testing.assert_close(penalty(dense.conv2d), penalty(torch.conv2d), rtol=1e-3, atol=1e-1)


def test_a_saved_tensor_that_a_hook_resized_is_an_error(cpu_build):
    input, weight = torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t[:1].clone()):
        output = dense.conv2d(input, weight, None, 1, 1, 1, 1)
    with pytest.raises(RuntimeError):
        output.sum().backward()


def accelerated(*arguments):
    conv = torch.nn.Conv2d(*arguments, bias=False)
    return fastdw.accelerate(torch.nn.Sequential(conv, torch.nn.BatchNorm2d(conv.out_channels)))


@pytest.fixture
def on_avx2(monkeypatch):
    if "avx2" not in cpu.instruction_sets():
        pytest.skip("this processor has no avx2")
    monkeypatch.delenv("FASTDW_CPU_ISA", raising=False)
    monkeypatch.setattr(cpu, "instruction_sets", lambda: ["avx2"])
    monkeypatch.setattr(cpu_dense, "MOST_THREADS", torch.get_num_threads())
    cpu_dense.kernels_for.cache_clear()
    yield
    cpu_dense.kernels_for.cache_clear()


@pytest.mark.parametrize(
    ("make", "runs"),
    [
        (lambda: ACBlock(64, 64, 3, padding=1), WINOGRAD * 3),
        (lambda: DOConv2d(64, 64, 3, padding=1), WINOGRAD),
        (lambda: DOConv2d(64, 64, 3, padding="same"), WINOGRAD),
        (lambda: DOConv2d(64, 64, 3, padding=1, padding_mode="reflect"), WINOGRAD),
        (lambda: accelerated(64, 64, 3), WINOGRAD),
        (lambda: accelerated(64, 64, (3, 1)), WINOGRAD),
        (lambda: accelerated(64, 128, 3, 2), DIRECT),
        (lambda: DOConv2d(64, 8, 3, padding=1), []),
        (lambda: DOConv2d(64, 64, 3, groups=2), []),
    ],
)
def test_layers_choose_the_kernels(on_avx2, fresh_plans, kernel_calls, make, runs):
    layer, input = make(), torch.randn(3, 64, 56, 56, requires_grad=True)
    twin, output = copy.deepcopy(layer), layer(input)
    grad = torch.randn_like(output) / 100
    found = output, *torch.autograd.grad(output, [input, *layer.parameters()], grad)
    with fastdw.backend("torch"):
        output = twin(input)
        expected = output, *torch.autograd.grad(output, [input, *twin.parameters()], grad)
    assert sorted(kernel_calls) == sorted(runs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", [DOConv2d, ACBlock, accelerated])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_takes_winograd_too(on_avx2, fresh_plans, kernel_calls, kind, mode):
    layer, input = kind(64, 64, 3).eval(), torch.randn(1, 64, 28, 28)
    with mode():
        found = layer(input)
        with fastdw.backend("torch"):
            torch.testing.assert_close(found, layer(input))
    assert kernel_calls == ["forward"]


@pytest.mark.parametrize("kind", [fastdw.nn.DOConv2d, fastdw.nn.ACBlock, accelerated])
def test_dilated_groups_in_bf16_have_the_right_weight_gradient(kind):
    layer = kind(32, 32, 3, 1, 2, 2, 4).to(memory_format=torch.channels_last)
    input, grad = torch.randn(2, 2, 24, 51, 32).movedim(-1, 2)
    exact = torch.autograd.grad(layer(input), [*layer.parameters()], grad)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(input)
    assert output.is_contiguous(memory_format=torch.channels_last)
    found = torch.autograd.grad(output, [*layer.parameters()], grad.bfloat16())
    for ours, truth in zip(found, exact, strict=True):
        assert (ours - truth).norm() < 0.05 * truth.norm()
