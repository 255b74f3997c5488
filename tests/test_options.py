"""Activations, the depthwise bias and the residual, on the kernels and with the rest of torch."""

import itertools
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, assert_matches_oracle, torch_depthwise
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastdw
from fastdw import activations, dispatch, oracle, schema
from fastdw.backends import reference
from fastdw.backends.composed import composed
from fastdw.bench.samples import make_problem, public_function, random_sample
from fastdw.problem import PLAIN, Options

OPS = torch.ops.fastdw
NAMES = (None, *activations.FUNCTIONS)
FLAGS = (False, True)
EVERY = {
    0: [Options(a, activation=b) for a, b in itertools.product(NAMES, NAMES)],
    5: [Options(*each) for each in itertools.product(NAMES, FLAGS, NAMES, FLAGS, NAMES)],
}
# By name: the pointwise outputs and the options. Each activation comes first, between and last.
CASES = {
    "relu, silu": (0, Options("relu", activation="silu")),
    "gelu, relu6": (0, Options("gelu", activation="relu6")),
    "xception": (8, Options("relu", residual=True)),
    "mobilenet": (8, Options(None, True, "relu6", True)),
    "clamped": (8, Options("hardswish", True, "silu", True, "relu")),
    "smooth": (8, Options("silu", False, "gelu", False, "hardswish")),
}
close = partial(assert_close, rtol=1e-4, atol=1e-4)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def unfused(
    input,
    depthwise,
    pointwise,
    bias,
    *window,
    input_activation=None,
    depthwise_bias=None,
    depthwise_activation=None,
    residual=None,
    activation=None,
):
    def act(name, tensor):
        return getattr(F, name)(tensor) if name else tensor

    input = act(input_activation, input)
    if pointwise is None:
        return act(activation, torch_depthwise(input, depthwise, bias, *window))
    middle = act(depthwise_activation, torch_depthwise(input, depthwise, depthwise_bias, *window))
    output = F.conv2d(middle, pointwise, bias)
    return act(activation, output if residual is None else output + residual)


class Case:
    """One problem as functions of its leaves."""

    def __init__(self, pointwise, options, **form):
        self.problem = make_problem(
            (2, 3, 6, 5), (3, 2), (2, 1), 1, 1, 2, pointwise, options, **form
        )
        self.sample = random_sample(self.problem)
        self.leaves = self.sample.leaves

    def call(self, source, input, *rest):
        name, weights, options = schema.arguments(rest[:-1], self.problem.options)
        if source is None:
            weights = (*weights, None)[:2]
            return unfused(input, *weights, rest[-1], (2, 1), 1, **options)
        return getattr(source, name)(input, *weights, rest[-1], (2, 1), (1, 1), **options)

    def ours(self, *leaves):
        return self.call(fastdw, *leaves)

    def operator(self, *leaves):
        return self.call(OPS, *leaves)

    def theirs(self, *leaves):
        return self.call(None, *leaves)

    def results(self, function):
        output = function(*self.leaves)
        return output, *torch.autograd.grad(output, self.leaves, self.sample.grad_output)


@pytest.fixture(params=CASES)
def case(request):
    return Case(*CASES[request.param])


@pytest.fixture(params=["relu, silu", "clamped", "smooth"])
def some(request):
    return Case(*CASES[request.param])


@pytest.mark.parametrize("pointwise", EVERY)
def test_every_combination_on_the_cpu(pointwise):
    draw = random.Random(0)
    with fastdw.backend("cpu"):
        for options in EVERY[pointwise]:
            shape = draw.choice([(2, 3, 11), (1, 9, 5, 4)])
            dtype = draw.choice([torch.float32, *DTYPES.values()])
            form = {"dtype": dtype, "channels_last": draw.random() < 0.5}
            stride = draw.choice([1, 2])
            assert_matches_oracle(
                make_problem(shape, 3, stride, 1, 1, 1, pointwise, options, **form)
            )


@pytest.mark.parametrize(("dtype", "channels_last"), [("bf16", True), ("fp32", False)])
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_oracle(device, name, dtype, channels_last):
    form = {"dtype": DTYPES[dtype], "channels_last": channels_last, "device": device}
    problem = make_problem((2, 16, 8, 8), 3, 1, 1, 1, 1, *CASES[name], **form)
    sample = random_sample(problem)
    assert_matches_oracle(problem, sample)
    function = public_function(problem, sample)
    with torch.no_grad():
        inferred = function(sample.input)
    assert inferred.stride() == problem.strides(problem.output_shape)
    results = [inferred, *[None] * len(sample.leaves)]
    assert oracle.error_ratios(problem, results, *sample, tf32=True)["output"] <= 1


def test_drawn_combinations_and_geometries(device):
    draw = random.Random(int(os.environ.get("FASTDW_SEED", 0)))
    for _ in range(int(os.environ.get("FASTDW_DRAWS", 3))):
        pointwise = draw.choice([0, 5, 5])
        problem = make_problem(
            draw.choice([(2, 6, 21), (2, 8, 9, 10)]),
            *(draw.choice(values) for values in ([2, 3, 5], [1, 2], [1, 2], [1, 2], [1, 2])),
            pointwise,
            draw.choice(EVERY[pointwise]),
            dtype=draw.choice([*DTYPES.values()]),
            channels_last=draw.random() < 0.5,
            device=device,
        )
        assert_matches_oracle(problem)


def test_the_oracle_is_the_unfused_composition(case):
    wide = Case(case.problem.pointwise, case.problem.options, dtype=torch.float64)
    assert_close(oracle.exact(wide.problem, *wide.sample), list(wide.results(wide.theirs)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_oracle_notices_small_errors(case, dtype):
    case = Case(case.problem.pointwise, case.problem.options, dtype=DTYPES[dtype])
    scale = 1.5 if dtype == "bf16" else 1.1 if dtype == "fp16" else 1.001
    wrong = [scale * result for result in oracle.exact(case.problem, *case.sample)]
    assert min(oracle.error_ratios(case.problem, wrong, *case.sample).values()) > 1


def test_every_set_of_gradients(case):
    expected = case.results(case.ours)[1:]
    for mask in itertools.product(FLAGS, repeat=len(case.leaves)):
        leaves = [
            leaf.detach().requires_grad_(on) for leaf, on in zip(case.leaves, mask, strict=True)
        ]
        if wanted := [*itertools.compress(leaves, mask)]:
            grads = torch.autograd.grad(case.ours(*leaves), wanted, case.sample.grad_output)
            close(grads, tuple(itertools.compress(expected, mask)))


def test_a_backend_may_fuse_any_of_the_options():
    outer = ("input_activation", "residual", "activation", "preactivation")
    subsets = [set(itertools.compress(outer, on)) for on in itertools.product(FLAGS, repeat=4)]
    case = Case(8, Options("relu", True, "relu6", True, "silu"))
    grad, input, weights, bias = case.sample
    expected = case.results(case.theirs)
    for forward, backward in zip(subsets, reversed(subsets), strict=True):
        plan = composed(case.problem, reference.plan, forward, backward)
        output, kept = plan.forward_keeping(input, weights, bias)
        close([output, plan.forward(input, weights, bias)], [expected[0]] * 2)
        grads = plan.backward_activated(grad, kept, input, weights[:-1], [True] * 5)
        close(grads, (*expected[1:-2], expected[-1]))


def test_only_inputs_and_one_output_are_saved(case):
    options, saved = case.problem.options, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = case.ours(*case.leaves)
    inputs = {leaf.data_ptr() for leaf in case.leaves[: -1 - options.residual]}
    others = [tensor for tensor in saved if tensor.data_ptr() not in inputs]
    assert [tensor.shape for tensor in others] == [output.shape] * bool(options.activation)
    if options.activation in activations.CLAMPS:
        assert others[0].data_ptr() == output.data_ptr()


@pytest.mark.parametrize("batch", [(), (0,), (2,)], ids=["unbatched", "empty", "batched"])
def test_the_input_as_its_own_residual(batch, fresh_plans, monkeypatch):
    shapes = [(*batch, 4, 5, 6), (4, 1, 3, 3), (4, 4, 1, 1)]
    x, *weights = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = []
    for function in (fastdw.separable_conv, fastdw.separable_conv, unfused):
        output = function(x, *weights, None, 1, 1, residual=x, activation="gelu")
        results.append((output, *torch.autograd.grad(output.sum(), leaves)))
        monkeypatch.setattr(dispatch, "describe", lambda *_: pytest.fail("validated again"))
    close(results[:2], [results[2]] * 2)


def test_a_residual_in_another_layout_or_expanded():
    case = Case(8, Options(residual=True, activation="relu"))
    *first, residual, bias = case.leaves
    for other in (residual.to(memory_format=torch.channels_last), residual[:1].expand_as(residual)):
        output = case.ours(*first, other, bias)
        assert output.is_contiguous()
        close(output, case.theirs(*first, other, bias))


def test_gradcheck_of_our_derivatives(case, monkeypatch, fresh_plans):
    # float64 goes to torch; this keeps it on fastdw's derivatives all the same.
    monkeypatch.setattr(reference.Convolution, "differentiable", False)
    case = Case(case.problem.pointwise, case.problem.options, dtype=torch.float64)
    assert case.ours(*case.leaves).grad_fn.name() == "FastdwFusedConvolutionBackward"
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(case.ours, case.leaves, check_forward_ad=True, **options)
    assert gradgradcheck(case.ours, case.leaves, fast_mode=True)


def test_second_and_third_derivatives_on_kernels(case):
    results = []
    for function in (case.ours, case.theirs):
        with fastdw.backend("cpu"):
            value = function(*case.leaves).sin().sum()
            for _ in range(3):
                grads = torch.autograd.grad(value, case.leaves, create_graph=True)
                value = sum((grad / 10).square().sum() for grad in grads)
        results.append(grads)
    for result, expected in zip(*results, strict=True):
        assert_close(result, expected, rtol=1e-3, atol=1e-3 * float(expected.detach().abs().max()))


@pytest.mark.parametrize("name", ["relu, silu", "clamped"])
def test_opcheck(name):
    case = Case(*CASES[name], channels_last=True)
    options, (grad, input, weights, bias) = case.problem.options, case.sample
    operator, main, tail = schema.arguments(weights, options)
    window = ([2, 1], [1], [1], [])
    checks = {operator: ((input, *main, bias, *window), tail)}
    if options.keeps_preactivation:
        checks[f"{operator}_keeping"] = checks[operator]
    weights = weights[: len(weights) - options.residual]
    tail = schema.arguments(weights, options.without("residual"))[2]
    mask = [True, False, *[True] * len(weights)]
    arguments = (grad, torch.randn_like(grad), input, *main, mask, *window), tail
    checks[f"{operator}_fused_backward"] = arguments
    for operator, arguments in checks.items():
        results = torch.library.opcheck(getattr(OPS, operator).default, *arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_autocast(case):
    for function in (case.ours, case.ours, case.operator):
        with torch.autocast("cpu", torch.bfloat16):
            results = case.results(function)
        expected = case.results(lambda *leaves: case.ours(*[t.bfloat16() for t in leaves]))
        assert results[0].dtype == torch.bfloat16
        assert_close(results, expected, rtol=0, atol=0)


def _tangent(function, leaves):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(leaf, leaf.detach().cos()) for leaf in leaves]
        return forward_ad.unpack_dual(function(*duals)).tangent


TRANSFORMS = {
    "grad": lambda f, t: func.grad(lambda *a: f(*a).sin().sum(), tuple(range(len(t))))(*t),
    "vmap over the last weight": lambda f, t: func.vmap(lambda w: f(*t[:-2], w, t[-1]))(
        torch.stack([t[-2], -2 * t[-2]])
    ),
    "jvp": lambda f, t: func.jvp(f, t, t),
    "forward mode": _tangent,
    "vmap over backward": lambda f, t: func.vmap(
        partial(torch.autograd.grad, output := f(*t), t, retain_graph=True)
    )(torch.stack([output, output.cos()]).detach()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(some, transform):
    expected = TRANSFORMS[transform](some.theirs, some.leaves)
    for function in (some.ours, some.operator):
        function(*some.leaves)
        close(TRANSFORMS[transform](function, some.leaves), expected)


def test_flop_counter(case):
    totals = []
    for each in (case, Case(case.problem.pointwise, PLAIN)):
        with FlopCounterMode(display=False) as counter:
            each.ours(*each.leaves).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Parameter(torch.randn(4, 1, 3, 3) / 3)
        self.pointwise = nn.Parameter(torch.randn(4, 4, 1, 1) / 2)
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, input):
        image = fastdw.depthwise_conv(input, self.depthwise, padding=1, activation="silu")
        return fastdw.separable_conv(
            image,
            self.depthwise,
            self.pointwise,
            padding=1,
            input_activation="gelu",
            depthwise_bias=self.bias,
            depthwise_activation="relu6",
            residual=image,
            activation="relu",
        )


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", False), ("inductor", True)])
def test_compile(backend, dynamic):
    torch.compiler.reset()
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    leaves = (torch.randn(2, 4, 9, 11, requires_grad=True), *block.parameters())
    outputs = [module(leaves[0]) for module in (compiled, block)]
    close(*[(y, *torch.autograd.grad(y, leaves, y.detach())) for y in outputs])


def test_export_and_tracing():
    block, x, other = Block(), torch.randn(2, 4, 9, 9), torch.randn(3, 4, 9, 9)
    program = torch.export.export(block, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert OPS.separable_conv.default in {node.target for node in program.graph.nodes}
    for traced in (program.module(), torch.fx.symbolic_trace(block), torch.jit.trace(block, x)):
        assert torch.equal(traced(other), block(other))


@pytest.mark.filterwarnings("ignore")
def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    block, x, path = Block().eval(), torch.randn(2, 4, 9, 9), str(tmp_path / "model.onnx")
    torch.onnx.export(block, (x,), path, input_names=["x"], dynamo=True)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    close(torch.from_numpy(output), block(x))


@pytest.mark.parametrize("source", [fastdw, OPS], ids=["function", "operator"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh', but must be None or one of relu, "),
        ({"input_activation": ""}, "input_activation is ''"),
        ({"depthwise_activation": "ReLU"}, "depthwise_activation is 'ReLU'"),
        ({"depthwise_bias": torch.ones(5)}, r"depthwise_bias has shape \(5,\), but must be \(8,\)"),
        ({"depthwise_bias": torch.ones(8).half()}, "depthwise_bias has dtype torch.float16"),
        ({"residual": torch.ones(2, 5, 8, 8)}, r"residual has shape .* must be \(2, 5, 6, 6\)"),
        ({"residual": torch.ones(5, 1, 1)}, r"residual has shape \(5, 1, 1\)"),
    ],
)
def test_mistakes_are_named(source, options, message):
    tensors = torch.randn(2, 4, 8, 8), torch.randn(8, 1, 3, 3), torch.randn(5, 8, 1, 1)
    with pytest.raises(fastdw.ArgumentError, match=message):
        source.separable_conv(*tensors, **options)


def test_mistaken_types_are_named():
    x, w = torch.randn(2, 4, 8, 8), torch.randn(4, 1, 3, 3)
    for activation in (nn.ReLU(), F.relu, ["relu"], False):
        with pytest.raises(fastdw.ArgumentError, match="activation is"):
            fastdw.depthwise_conv(x, w, activation=activation)
    with pytest.raises(TypeError, match="residual is a float"):
        fastdw.separable_conv(x, w, torch.randn(4, 4, 1, 1), residual=1.0)
