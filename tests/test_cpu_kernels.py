"""Each build of the CPU kernels, at the edges of its vectors, strips, tiles and threads."""

import os
import random

import pytest
import torch
from support import DTYPES, assert_matches_oracle, fenced

import fastdw
from fastdw import activations, dispatch, oracle
from fastdw.backends import cpu
from fastdw.bench.samples import forward_backward, make_problem, public_function, random_sample
from fastdw.problem import Factors, Options

pytestmark = pytest.mark.usefixtures("cpu_build")
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
in_place_dtypes = pytest.mark.parametrize("dtype", ["fp32", "bf16"])

# The arguments of `make_problem`. Each is large enough to be cut in the way that it names.
CUTS = {
    "bands of rows": ((2, 19, 70, 61), 3, 2, 1),
    "parts of a plane": ((2, 3, 131, 150), 3, 1, 1),
    "parts of a plane, tall dilated filter": ((1, 2, 150, 130), (9, 3), 1, (8, 1), (2, 3)),
    "parts of a plane at a stride": ((2, 3, 261, 150), 3, 2, 1),
    "parts of a row": ((2, 3, 16385), 4, 1, "causal"),
    "spans of a row": ((2, 20, 5003), 5, 2, 3, 3),
    "spans of rows": ((1, 40, 9, 700), 5, 1, 2),
    "one column": ((2, 3, 9001, 1), (3, 1), 1, (1, 0)),
    "rows narrower than a vector": ((5, 2, 29, 3), 3, 1, 1),
    "fewer channels than lanes": ((3, 3, 90, 200), (3, 5), 1, 2),
    "groups and a tail": ((3, 515, 9, 9), 3, 1, 1),
    "pixels a page apart": ((2, 1024, 6, 7), 3, 1, 1),
    "spans of upright bands": ((1, 264, 19, 140), 3, 1, 1),
    "upright phases": ((2, 37, 45, 23), (5, 3), (2, 3), (4, 2), (3, 2)),
    "rows a page apart": ((1, 64, 29, 32), 3, 1, 1),
    "wide pixels in a row": ((1, 5120, 45), 4, 1, "causal"),
    "runs of blocks": ((1, 330, 23, 31), 7, 1, 3),
    "runs of blocks at a stride": ((2, 600, 17, 15), 3, 2, 1),
    "joined pieces of a filter": ((2, 200, 700), 31, 1, 15),
    "joined pieces in phases": ((2, 18, 300), 29, 2, [(40, 3)], 3),
    "slabs": ((70, 9, 11, 11), 5, 1, 2),
    "copies": ((2, 35, 40, 41), 3, 2, 1, 1, 3),
    "separable tiles": ((2, 24, 70, 61), 3, 1, 1, 1, 1, 40),
    "separable, upright strips": ((2, 44, 45, 31), 3, 2, 1, 1, 1, 24),
    "separable spans of tall windows": ((1, 136, 30, 900), (9, 1), 1, (4, 0), 1, 1, 8),
    "separable spans": ((1, 20, 9000), 3, 2, 1, 1, 2, 48),
    "separable spans of rows": ((1, 130, 7, 1100), 3, (2, 1), (1, 4), (1, 2), 1, 24),
    "separable, strides past the filter": ((2, 9, 150, 140), 2, 5, 3, 1, 2, 200),
    "separable planes, deep": ((2, 256, 50, 17), 3, 1, 1, 1, 1, 50),
    "separable planes, very deep": ((1, 2100, 9, 7), 3, 1, 1, 1, 1, 520),
    "separable planes at a stride": ((2, 70, 67, 63), 3, 2, 1, 1, 1, 24),
    "separable planes, slabs inside a plane": ((1, 26, 131, 45), 3, 1, 1, 1, 1, 200),
    "separable planes, a row at a time": ((2, 3, 5, 700), 3, 1, 1, 1, 1, 100),
    "separable planes, a last part with no new row": ((2, 3, 8, 1500), 3, 2, 1, 1, 1, 100),
    "separable, several steps": ((1, 1060, 5, 7), 3, 1, 1, 1, 1, 32),
    "separable, a long backward sum": ((3, 34, 9, 9), 3, 1, 1, 1, 1, 1040),
    "separable, one tile": ((1, 530, 7, 7), 3, 1, 1, 1, 1, 300),
    "separable, one slab": ((2, 275, 15, 14), 3, 1, 1, 1, 1, 272),
    "separable, stacked samples": ((7, 21, 9, 5), 3, (2, 1), (2, 1), 1, 2, 130),
    "separable, stacked rows": ((67, 9, 3), 3, 2, 1, 1, 1, 10),
}


def run(problem, sample):
    return forward_backward(public_function(problem, sample), sample)


def random_problem(draw):
    def axis(longest):
        taps, dilation = draw.choice([1, 2, 3, 3, 5, 7, 12]), draw.choice([1, 1, 1, 2, 3, 37])
        span = (taps - 1) * dilation + 1
        padding = [draw.choice([0, span // 2, draw.randint(0, span + 5)]) for _ in range(2)]
        size = max(draw.randint(1, longest), span - sum(padding))
        return size, taps, draw.choice([1, 1, 1, 2, 3, 8]), tuple(padding), dilation

    axes = draw.choice([[axis(400)], [axis(6), axis(6)], [axis(20), axis(45)]])
    size, *window = zip(*axes, strict=True)
    return make_problem(
        (draw.randint(1, 3), draw.choice([1, 2, 3, 16, draw.randint(1, 50)]), *size),
        *window,
        multiplier=draw.choice([1, 1, 1, 2, 3]),
        pointwise=draw.choice([0, 0, 0, draw.randint(1, 70)]),
        dtype=draw.choice([torch.float32, *DTYPES.values()]),
        channels_last=draw.random() < 0.5,
    )


def random_planar_separable(draw):
    """Such problems have more pixels than `random_problem` often gives."""
    size = draw.choice([[draw.randint(1500, 2500)], [draw.randint(30, 50), draw.randint(16, 40)]])
    taps, dilation = ([draw.choice(some) for _ in size] for some in ([1, 2, 3, 5, 9], [1, 1, 2]))
    padding = [(draw.randint(0, 6), draw.randint(1, 6)) for _ in size]
    shape = (draw.randint(2, 3), draw.randint(1, 12), *size)
    return make_problem(shape, taps, 1, padding, dilation, pointwise=draw.randint(1, 20))


def random_3x3(draw):
    """In NCHW with a padding of one, which the streaming kernels take."""
    size = [draw.randint(1, draw.choice([4, 20, 150])) for _ in "hw"]
    shape = (draw.randint(1, 3), draw.randint(1, 20), *size)
    outputs = draw.choice([0, draw.randint(1, 70)])
    dtype = draw.choice([torch.float32] * 3 + [*DTYPES.values()])
    return make_problem(shape, 3, draw.randint(1, 2), 1, pointwise=outputs, dtype=dtype)


def random_bf16(draw):
    """With the even channels that a bf16 build reads in place and multiplies in pairs."""
    problem = random_problem(draw)
    outputs = draw.choice([0, 16, 64, 2 * draw.randint(1, 40)])
    channels = draw.choice([16, 32, 2 * draw.randint(1, 40)])
    form = {"dtype": torch.bfloat16, "channels_last": draw.random() < 0.8}
    return problem._replace(channels=channels, multiplier=1, pointwise=outputs, **form)


def random_problems(seed):
    draw = random.Random(seed)
    for index in range(int(os.environ.get("FASTDW_DRAWS", 200))):
        kinds = [random_planar_separable, *[random_bf16, random_3x3] * 2, *[random_problem] * 5]
        problem = kinds[index % len(kinds)](draw)
        if problem.height.out * problem.width.out * problem.taps < 50_000:
            yield problem


def random_options(problem, draw):
    first, middle, last = (draw.choice([None, None, *activations.FUNCTIONS]) for _ in range(3))
    bias, residual, composed, wide = (draw.random() < 0.4 for _ in range(4))
    kernel = tuple(axis.taps for axis in problem.axes)
    depth = draw.randint(problem.taps, 2 * problem.taps + 1)
    D = Factors(kernel, depth, wide and problem.dtype != torch.float32) if composed else None
    between = (bias, middle, residual) if problem.pointwise else (False, None, False)
    return Options(first, *between, last, D if problem.taps < 50 else None)


@in_place_dtypes
@pytest.mark.parametrize("taps", range(1, 9))
def test_every_strip_length(taps, dtype):
    form = {"stride": 1, "padding": "same", "dtype": DTYPES[dtype]}
    for length in range(1, 16):
        blocked = make_problem((1, 16, 3, length), (3, taps), **form, channels_last=True)
        planar = make_problem((1, 2, length + 1, 19), (taps, 3), **form)
        row = make_problem((1, 2, 16 * length + 5), taps, **form)
        upright = make_problem((1, 16, length, 3), (taps, 3), **form, channels_last=True)
        names = {blocked: "blocked", upright: "blocked", planar: "planar", row: "planar"}
        for problem, name in names.items():
            assert dispatch.plan(problem).name == f"cpu:{name}"
            assert_matches_oracle(problem)


@layouts
@in_place_dtypes
@pytest.mark.parametrize("padding", [0, 1, 2, 3])
def test_every_strip_length_at_a_stride_of_two(padding, dtype, channels_last):
    form = {"dtype": DTYPES[dtype], "channels_last": channels_last}
    for size in range(3, 29):
        assert_matches_oracle(make_problem((1, 16, size, 31 - size), 3, 2, padding, **form))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_small_plane_under_a_3x3_filter(dtype, stride):
    for height in (1, 2, 3, 4, 19):
        for width in (*range(1, 19), 31, 32, 33, 34, 47, 48, 49, 64, 65):
            problem = make_problem((2, 2, height, width), 3, stride, 1, dtype=DTYPES[dtype])
            assert_matches_oracle(problem)
            sample = random_sample(problem, bias=False)  # 16-bit planes are then read in place.
            results = (*run(problem, sample), None)
            assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(5, 7), (4, 34), (3, 33)])
def test_a_nan_at_any_pixel_reaches_only_its_3x3_windows(size, stride):
    problem = make_problem((1, size[0] * size[1], *size), 3, stride, 1)
    sample, bad = random_sample(problem), torch.eye(problem.channels).view(problem.input_shape)
    sample.input.detach()[bad > 0] = torch.nan
    ones = [torch.ones_like(weight) for weight in sample.weights]
    reach = oracle.exact(problem, torch.ones_like(sample.grad_output), bad, ones, None)
    output, _, grad_weight, *_ = run(problem, sample)
    assert torch.equal(output.isnan(), reach[0] > 0)
    assert torch.equal(grad_weight.isnan(), reach[2] > 0)


@in_place_dtypes
def test_long_filters_on_rows_about_as_long(dtype):
    for taps in (8, 15, 31):
        for size in (1, taps - 1, taps, taps + 1, 2 * taps + 3):
            for padding in ("same", "causal"):
                form = {"dtype": DTYPES[dtype], "channels_last": True}
                assert_matches_oracle(make_problem((2, 18, size), taps, 1, padding, **form))


@layouts
@pytest.mark.parametrize("taps", [3, 14])
def test_a_stride_may_skip_the_only_row(taps, channels_last):
    shape, padding = (2, 32, 1, 200), (1, 0)
    assert_matches_oracle(
        make_problem(shape, (1, taps), (3, 1), padding, channels_last=channels_last)
    )


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tail_of_channels_and_pixels(dtype, channels_last):
    form = {"dtype": DTYPES[dtype], "channels_last": channels_last}
    for count in range(1, 35):
        assert_matches_oracle(make_problem((2, count, 4, 7), 3, (2, 1), 1, **form))
        assert_matches_oracle(make_problem((2, 3, 2, count), 3, 1, 1, **form))


@layouts
@in_place_dtypes
def test_every_matrix_tile(dtype, channels_last):
    form = {"dtype": DTYPES[dtype], "channels_last": channels_last}
    for pixels in range(1, 15):
        for outputs in (3, 8, 12, 16, 21, 32, 41, 48, 64, 77):
            shape = (1, 80 - outputs, pixels)
            assert_matches_oracle(make_problem(shape, 3, 1, 1, pointwise=outputs, **form))


@layouts
@in_place_dtypes
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_cuts_are_right_and_the_same_on_any_number_of_threads(cut, dtype, fused, channels_last):
    problem = make_problem(*CUTS[cut], dtype=DTYPES[dtype], channels_last=channels_last)
    if fused:
        between = (True, "relu6", channels_last) if problem.pointwise else (False, None, False)
        problem = problem._replace(options=Options("hardswish", *between, "silu"))
    sample = random_sample(problem)
    alone = run(problem, sample)
    assert max(oracle.error_ratios(problem, alone, *sample).values()) <= 1
    for threads in (2, 7, 64):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, alone, run(problem, sample)))


@pytest.mark.parametrize("stride", [1, 2])
def test_each_gradient_of_separable_planes_is_the_same_alone(stride):
    problem = make_problem((2, 27, 81, 75), 3, stride, 1, pointwise=21)
    problem = problem._replace(options=Options("relu", True, "gelu", True, "silu"))
    sample = random_sample(problem)
    _, *grads = results = run(problem, sample)
    assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1
    leaves = sample.leaves
    for wanted, grad in zip(leaves, grads, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        public_function(problem, sample)(sample.input).backward(sample.grad_output)
        torch.testing.assert_close(wanted.grad, grad)


@layouts
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("image", [(44, 120, 125), (920, 26, 27)])
def test_tensors_that_outgrow_the_cache_match_their_samples(image, stride, channels_last):
    whole, single = (
        make_problem((batch, *image), 3, stride, 1, channels_last=channels_last) for batch in (6, 1)
    )
    sample = random_sample(whole)
    output, grad_input, *grads = run(whole, sample)
    totals = [torch.zeros_like(grad) for grad in grads]
    for index in range(whole.batch):
        one = slice(index, index + 1)
        part = run(
            single, sample._replace(input=sample.input[one], grad_output=sample.grad_output[one])
        )
        assert torch.equal(part[0], output[one])
        assert torch.equal(part[1], grad_input[one])
        totals = list(map(torch.add, totals, part[2:]))
    torch.testing.assert_close(grads, totals, rtol=0, atol=5e-3)


@pytest.mark.parametrize("at_end", [False, True])
def test_random_problems_stay_inside_their_tensors(at_end):
    for problem in random_problems(seed=int(at_end)):
        plan, sample = dispatch.plan(problem), random_sample(problem)
        leaves = [sample.input, *(weight.contiguous() for weight in sample.weights), sample.bias]
        given = [fenced(tensor, at_end) for tensor in (sample.grad_output, *leaves)]
        results = [fenced(torch.full_like(tensor, torch.nan), at_end) for tensor in given]
        plan._forward(*given[1:], results[0])
        plan._backward(*given[:-1], *results[1:])
        assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1, problem
        if problem.batch % 2:  # Without the bias's gradient, 16-bit planes are read in place.
            grads = [result.fill_(torch.nan) for result in results[1:-1]]
            plan._backward(*given[:-1], *grads, None)
            assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1, problem


def test_random_options_stay_inside_their_tensors():
    draw = random.Random(3)
    for problem in random_problems(seed=3):
        options, at_end = random_options(problem, draw), draw.random() < 0.7
        problem = problem._replace(options=options)
        plan, sample = dispatch.plan(problem), random_sample(problem)
        count = len(problem.parameter_shapes)
        weights = [weight.contiguous() for weight in sample.weights[:count]]
        leaves = [sample.input, *weights, *sample.weights[count:], sample.bias]
        grad, *given = (fenced(tensor, at_end) for tensor in (sample.grad_output, *leaves))
        saved = given[: 1 + count]
        output, before, *grads = (
            fenced(torch.full_like(tensor, torch.nan), at_end)
            for tensor in (grad, grad, *saved, sample.bias)
        )
        before = before if options.keeps_preactivation else None
        plan._forward(*given, output, before)
        kept = options.activation and (output if before is None else before)
        residual = fenced(output, at_end) if options.residual else None
        plan._backward(grad, *saved, *grads, kept, residual)
        results = [output, *grads[:-1], *[residual] * options.residual, grads[-1]]
        assert max(oracle.error_ratios(problem, results, *sample).values()) <= 1, problem


@pytest.mark.parametrize("name", activations.FUNCTIONS)
def test_activations_at_kinks_and_extremes(name):
    kinks = torch.tensor([-3.0, 0.0, 3.0, 6.0])
    far = torch.tensor([1e-30, 20.0, 87.5, 200.0, 1e18])
    near = [kinks.nextafter(kinks + side) for side in (-1, 0, 1)]
    x = torch.cat([torch.linspace(-12, 12, 4001), far, -far, *near])
    x, wide = x.view(1, 1, -1).requires_grad_(), x.double().requires_grad_()
    output = fastdw.depthwise_conv(x, torch.ones(1, 1, 1), activation=name)
    expected = activations.FUNCTIONS[name](wide)
    (output.sum() + expected.sum()).backward()
    assert ((output.flatten() - expected).abs() <= 2e-7 * wide.abs() + 1e-45).all()
    torch.testing.assert_close(x.grad.flatten().double(), wide.grad, rtol=0, atol=2e-6)
    special = torch.tensor([[[torch.nan, torch.inf]]])
    output = fastdw.depthwise_conv(special, torch.ones(1, 1, 1), activation=name).flatten()
    assert output[0].isnan()
    assert output[1] == (6 if name == "relu6" else torch.inf)


def test_a_nan_reaches_only_its_windows_in_random_problems():
    for problem in random_problems(seed=2):
        sample = random_sample(problem)
        bad = torch.rand(problem.input_shape) < 3 / sample.input.numel()
        sample.input.detach()[bad] = torch.nan
        ones = [torch.ones_like(weight) for weight in sample.weights]
        reach = oracle.exact(problem, torch.ones_like(sample.grad_output), bad, ones, None)
        output, grad_input, grad_weight, *_ = run(problem, sample)
        assert torch.equal(output.isnan(), reach[0] > 0), problem
        assert not grad_input.isnan().any(), problem
        assert torch.equal(grad_weight.isnan(), reach[2] > 0), problem


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("scale", [1.0, 1.5, 0.3, 2.0**-9, 3000.0])
def test_every_16_bit_value_converts_as_in_torch(dtype, scale):
    input = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(DTYPES[dtype]).view(1, 1, -1)
    weight = input.new_full((1, 1, 1), scale)
    expected = (input.float() * weight.float()).to(input.dtype)
    if dtype == "bf16" and cpu.instruction_set() == "avx512_bf16":
        expected[(input.float() * weight.float()).abs() < torch.finfo(input.dtype).tiny] = 0
    output = fastdw.depthwise_conv(input, weight)
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


@layouts
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("pointwise", [0, 2])
def test_long_sums_of_equal_terms_stay_accurate(pointwise, taps, channels_last):
    """Equal terms round the same way each time, so one running fp32 sum would be 1% off."""
    problem = make_problem(
        (8, 2, 400, 400), taps, 1, taps // 2, pointwise=pointwise, channels_last=channels_last
    )
    sample = random_sample(problem)
    sample.input.detach().fill_(1)
    sample.grad_output.fill_(0.1)
    exact = oracle.exact(problem, *sample)
    for result, truth in zip(run(problem, sample)[2:], exact[2:], strict=True):
        torch.testing.assert_close(result.double(), truth, rtol=1e-4, atol=0)


@layouts
@pytest.mark.parametrize("stride", [1, 10**9])
def test_a_vast_dilation_needs_no_vast_workspace(stride, channels_last):
    far = 10**9
    problem = make_problem((2, 3, 5, 40), 3, stride, far, far, channels_last=channels_last)
    sample = random_sample(problem, bias=False)
    output, *_ = run(problem, sample)
    centre = sample.weights[0][:, 0, 1:2, 1:2]
    assert torch.equal(output, (sample.input * centre)[..., ::stride, ::stride])
