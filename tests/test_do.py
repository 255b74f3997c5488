"""DO-Conv: the composition's kernels, `do_conv`, D inside the convolutions, and the layers."""

import json
import os
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, TESTS, assert_matches_oracle, emulating, needs_nvrtc
from torch import func, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastdw
from fastdw import dispatch
from fastdw.backends import cpu, reference
from fastdw.backends.composer import TorchComposer
from fastdw.backends.cuda import compiler, compose
from fastdw.backends.cuda.device import H100
from fastdw.bench.samples import make_problem
from fastdw.bounds import Bounded, ComposeStep
from fastdw.composition import describe_composition
from fastdw.nn import DOConv1d, DOConv2d
from fastdw.problem import Factors, Options

OPS = torch.ops.fastdw
GOLDEN = Path(os.environ.get("FASTDW_GOLDEN") or TESTS.parents[1] / "shared" / "data" / "golden")
close = partial(assert_close, rtol=1e-4, atol=1e-4)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

# groups, outputs and inputs of one group, kernel, D_mul
SHAPES = {
    "dense": (1, 70, 21, (3, 3), 9),
    "grouped": (3, 5, 4, (3, 2), 14),
    "depthwise": (37, 1, 1, (3, 3), 9),
    "multiplier, 7x7": (5, 2, 1, (7, 7), 49),
    "dense 5x5": (1, 18, 3, (5, 5), 25),
    "long": (1, 4, 1, (130,), 135),
}


def factors(groups, copies, channels, kernel, depth, dtype=torch.float32, device="cpu"):
    taps = torch.Size(kernel).numel()
    W = torch.randn(groups * copies, channels, depth, device=device)
    D = torch.randn(groups * channels, taps, depth, device=device) / depth
    return W.to(dtype).requires_grad_(), D.to(dtype).requires_grad_()


def feature_composition(input, W, D, kernel, bias, stride, padding, dilation, groups):
    """The paper's other form: D acts on each patch, and W on the result."""
    channels, taps, depth = D.shape
    eye = torch.cat([*[torch.eye(taps)] * (depth // taps), torch.zeros(taps, depth % taps)], 1)
    filters = (D + eye).mT.reshape(channels * depth, 1, *kernel)
    features = F.conv2d(input, filters, None, stride, padding, dilation, channels)
    return F.conv2d(features, W.flatten(1)[..., None, None], bias, groups=groups)


def assert_composes(shape, dtype, parameter_dtype, channels_last, device="cpu"):
    W, D = factors(*shape, parameter_dtype, device)
    form = (shape[0], shape[3], dtype, channels_last)
    weight = OPS.do_compose(W, D, *form)
    grad = torch.randn_like(weight)
    results = weight, *torch.autograd.grad(weight, (W, D), grad)
    composition = describe_composition(W, D, *form)
    assert (weight.dtype, weight.stride()) == (dtype, composition.strides)
    wide = [Bounded.exactly(tensor.detach().double()) for tensor in (W, D, grad)]
    step = ComposeStep(composition, *wide[:2])
    for result, (truth, error) in zip(
        results, [step.forward(), *step.backward(wide[2])], strict=True
    ):
        assert ((result - truth).abs() <= error).all(), composition
    for i, leaf in enumerate((W, D)):
        pair = [tensor if tensor is leaf else tensor.detach() for tensor in (W, D)]
        (alone,) = torch.autograd.grad(OPS.do_compose(*pair, *form), leaf, grad)
        assert torch.equal(alone, results[1 + i])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_composition_kernels(device, name, channels_last):
    dtype, parameters = {"grouped": ("fp16", "fp16"), "dense": ("bf16", "fp32")}.get(
        name, ("fp32", "fp32")
    )
    assert_composes(SHAPES[name], DTYPES[dtype], DTYPES[parameters], channels_last, device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 512, 512, (3, 3), 9), (768, 1, 1, (7, 7), 49)])
def test_large_compositions_on_a_gpu(shape):
    with fastdw.backend("cuda"):
        assert_composes(shape, torch.bfloat16, torch.float32, True, "cuda")


def test_composition_with_threads_that_share_the_copies():
    with emulating(H100):
        for name in ("dense", "dense 5x5", "long"):
            dtype = torch.bfloat16 if name == "dense" else torch.float32
            assert_composes(SHAPES[name], dtype, torch.float32, False)


@needs_nvrtc
def test_composition_compiles_without_spills():
    for shape in [(1, 512, 512, (3, 3), 9), (1, 64, 64, (5, 5), 25), (96, 1, 1, (7, 7), 49)]:
        W, D = factors(*shape, device="meta")
        composition = describe_composition(W, D, shape[0], dtype=torch.bfloat16)
        for plan in (compose.forward, compose.backward):
            assert not compiler.build(plan(composition, H100).kernel, 90).spills


def test_random_compositions_on_each_build_and_any_threads(monkeypatch, fresh_plans):
    draw, threads = random.Random(0), torch.get_num_threads()
    for build in cpu.instruction_sets():
        monkeypatch.setenv("FASTDW_CPU_ISA", build)
        dispatch.clear_caches()
        for _ in range(60):
            kernel = draw.choice([(1,), (2,), (3, 3), (3, 2), (5, 5)])
            taps = torch.Size(kernel).numel()
            sizes = [draw.choice([1, draw.randint(1, 30)]) for _ in range(3)]
            dtypes = [draw.choice([*DTYPES.values()]) for _ in range(2)]
            shape = (*sizes, kernel, draw.randint(taps, 2 * taps + 1))
            assert_composes(shape, *dtypes, draw.random() < 0.5)
        for channels in (1, 7, 1500):  # The usual depthwise layer has a kernel of its own.
            assert_composes((channels, 1, 1, (3, 3), 9), torch.float32, torch.float32, False)
        W, D = factors(1, 50, 300, (3, 3), 9)
        results = []
        for count in (1, 5):
            torch.set_num_threads(count)
            weight = OPS.do_compose(W, D)
            results.append((weight, *torch.autograd.grad(weight, (W, D), weight.detach())))
        torch.set_num_threads(threads)
        assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "long"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_kernel_composition_equals_feature_composition(name, memory_format):
    groups, copies, channels, kernel, _ = SHAPES[name]
    W, D = factors(*SHAPES[name])
    x = torch.randn(2, groups * channels, 9, 8).to(memory_format=memory_format).requires_grad_()
    bias = torch.randn(groups * copies, requires_grad=True)
    results = []
    for function in (fastdw.do_conv, fastdw.do_conv, feature_composition):
        output = function(x, W, D, kernel, bias, (2, 1), 2, 1, groups)
        assert output.is_contiguous(memory_format=memory_format)
        results.append((output, *torch.autograd.grad(output.sin().sum(), (x, W, D, bias))))
    assert_close(results[:2], [results[2]] * 2, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("pointwise", "options", "dtype", "channels_last"),
    [
        (0, Options(D=Factors((3, 3), 9)), "fp32", False),
        (0, Options("relu", activation="silu", D=Factors((3, 3), 20, True)), "bf16", True),
        (8, Options(None, True, "relu6", True, D=Factors((), 9)), "bf16", True),
        (8, Options("relu", residual=True, D=Factors((3, 3), 9)), "fp32", False),
    ],
)
def test_D_inside_the_convolutions(device, pointwise, options, dtype, channels_last):
    form = {"dtype": DTYPES[dtype], "channels_last": channels_last, "device": device}
    assert_matches_oracle(make_problem((2, 16, 8, 8), 3, 1, 1, 1, 1, pointwise, options, **form))


def test_a_small_depthwise_layer_is_one_native_call_and_saves_only_its_inputs():
    layer, x, saved = DOConv2d(8, 8, 3, groups=8, bias=False), torch.randn(2, 8, 9, 9), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        output = layer(x)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (x, layer.W, layer.D)]
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == output.nbytes


@pytest.mark.parametrize("shape", [(8, 9, 9), (8, 1, 3, 3), (8, 1, 9)], ids=str)
def test_forms_of_the_separable_weight(shape):
    W, D = factors(4, 2, 1, (3, 3), 9)
    x, pointwise = torch.randn(2, 4, 7, 7), torch.randn(5, 8, 1, 1)
    expected = F.conv2d(feature_composition(x, W, D, (3, 3), None, 1, 1, 1, 4), pointwise)
    separable = partial(fastdw.separable_conv, pointwise_weight=pointwise, padding="same", D=D)
    if shape == (8, 9, 9):
        close(separable(x[0], W, kernel_size=3), expected[0])
    else:
        close(separable(x, W.view(shape)), expected)


@pytest.mark.parametrize("groups", [1, 4])
def test_forms_of_padding_and_rank(groups):
    W, D = factors(groups, 4 // groups, 4 // groups, (3,), 7)
    weight, x = OPS.do_compose(W, D, groups), torch.randn(2, 4, 11)
    conv = partial(F.conv1d, weight=weight, groups=groups)
    ours = partial(fastdw.do_conv, W=W, D=D, kernel_size=3, groups=groups)
    close(ours(x, padding="causal"), conv(F.pad(x, (2, 0))))
    close(ours(x[0], padding="same"), conv(x[0], padding=1))
    assert ours(x.mT.contiguous().mT).is_contiguous()
    assert ours(x[:0]).shape == (0, 4, 9)
    image = torch.randn(4, 6, 5)
    expected = F.conv2d(F.pad(image, (0, 1, 2, 0)), weight[..., None], groups=groups)
    close(ours(image, kernel_size=(3, 1), padding=((2, 0), (0, 1))), expected)


@pytest.mark.parametrize("groups", [1, 4])
def test_autocast_keeps_a_small_D(groups):
    layer = DOConv2d(4, 4, 3, groups=groups, bias=False)
    with torch.no_grad():  # The two blocks of ones cancel, but for D.
        layer.W.fill_(1)[..., 0] = -1
        layer.D[:, 0, 0] = 0.003
        layer.D[:, 0, 1] = 1
    x = torch.zeros(1, 4, 3, 3)
    x[..., 0, 0] = 1
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x)
            assert OPS.do_compose(layer.W, layer.D, groups).dtype == output.dtype == torch.bfloat16
            assert layer.weight.dtype == torch.float32
        assert_close(output.float(), layer(x), rtol=0.01, atol=0)
        grads = [torch.autograd.grad(y.sum(), (layer.W, layer.D)) for y in (output, layer(x))]
        assert_close(*grads, rtol=0.01, atol=1e-6)


def test_a_repeated_dense_call_follows_autocast_the_backend_and_new_parameters():
    layer, x = DOConv2d(4, 4, 3), torch.randn(2, 4, 5, 5)
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert layer(x).dtype == dtype
    for _ in range(2):
        layer(x).sum().backward()
    with fastdw.backend("cuda"), pytest.raises(fastdw.BackendError, match="on cpu"):
        layer(x)
    loss = layer(x).sum()
    layer.D.data = layer.D.data[:2]
    with pytest.raises(RuntimeError, match="D has shape"):
        loss.backward()


@pytest.mark.parametrize("groups", [2, 4])
def test_gradcheck_of_our_derivatives(groups, monkeypatch, fresh_plans):
    monkeypatch.setattr(reference.Convolution, "differentiable", False)
    monkeypatch.setattr(TorchComposer, "differentiable", False)
    x = torch.randn(2, 4, 5, 4, dtype=torch.float64, requires_grad=True)
    leaves = (x, *factors(groups, 2, 4 // groups, (2, 2), 9, torch.float64))
    function = partial(fastdw.do_conv, kernel_size=2, groups=groups)
    options = {"check_forward_ad": True, "check_batched_grad": True}
    assert gradcheck(function, leaves, fast_mode=True, **options)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("groups", [2, 4])
def test_func_and_flops(groups):
    x, (W, D) = torch.randn(2, 4, 5, 4), factors(groups, 2, 4 // groups, (2, 2), 5)
    results = []
    for function in (fastdw.do_conv, feature_composition):

        def loss(W, D, function=function):
            return function(x, W, D, (2, 2), None, 1, 0, 1, groups).sin().sum()

        batched = func.vmap(func.grad(loss, (0, 1)), (None, 0))(W, torch.stack([D, -D]))
        results.append((batched, func.jvp(loss, (W, D), (W, D))))
    close(*results)
    with FlopCounterMode(display=False) as counter:
        output = fastdw.do_conv(x, W, D, 2, groups=groups)
    assert counter.get_total_flops() == 2 * 4 * (W.numel() + output.numel() * 4 // groups)


def test_opcheck():
    W, D = factors(2, 3, 2, (3, 2), 7)
    form = (2, [3, 2], torch.bfloat16, True)
    grad = torch.randn(6, 2, 3, 2).bfloat16()
    depthwise = factors(4, 1, 1, (3, 2), 7)
    tail = ([1], [1], [1], [], None, None, depthwise[1], [3, 2])
    for operator, arguments in (
        (OPS.do_compose, (W, D, *form)),
        (OPS.do_compose_backward, (grad, [True, True], W, D, *form)),
        (OPS.depthwise_conv, (torch.randn(2, 4, 5, 5).bfloat16(), depthwise[0], None, *tail)),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.fixture
def model():
    layers = nn.Sequential(
        DOConv2d(3, 4, 3, padding="same", D_mul=12),
        DOConv2d(4, 8, (3, 2), padding=1, groups=4, padding_mode="reflect"),
        DOConv2d(8, 4, 1),
    )
    for layer in layers[:2]:
        nn.init.normal_(layer.D, std=0.1)
    return layers


@pytest.mark.parametrize(("dynamic", "autocast"), [(False, True), (True, False)])
def test_compile(model, dynamic, autocast):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    x = torch.randn(2, 3, 9, 8).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = compiled(x), model(x)
    close(*[(y, *torch.autograd.grad(y.sum(), [*model.parameters()])) for y in outputs])


@pytest.mark.filterwarnings("ignore")
def test_export_tracing_and_onnx(model, tmp_path):
    x = torch.randn(2, 3, 9, 8)
    program = torch.export.export(model.eval(), (x,))
    assert OPS.do_compose.default in {node.target for node in program.graph.nodes}
    for traced in (program.module(), torch.fx.symbolic_trace(model), torch.jit.trace(model, x)):
        close(traced(x), model(x))
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(
        model, (x,), path := str(tmp_path / "do.onnx"), input_names=["x"], dynamo=True
    )
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    close(torch.from_numpy(output), model(x))


LAYERS = [
    (DOConv2d, nn.Conv2d, (4, 6, 3, 2, 1), None),
    (DOConv2d, nn.Conv2d, (4, 6, (2, 3), 1, "same", 2, 2, False, "circular"), 15),
    (DOConv2d, nn.Conv2d, (4, 8, 3, 1, 1, 1, 4), 18),
    (DOConv2d, nn.Conv2d, (4, 6, 1), 5),
    (DOConv1d, nn.Conv1d, (4, 4, 5, 2, 1, 1, 4), 7),
]


@pytest.mark.parametrize(("ours", "theirs", "arguments", "depth"), LAYERS)
def test_a_layer_starts_as_torchs_learns_and_fuses(ours, theirs, arguments, depth):
    made = []
    for make in (partial(ours, D_mul=depth), theirs):
        torch.manual_seed(1)
        made.append((make(*arguments), torch.rand(1)))
    (layer, after), (conv, expected_after) = made
    x = torch.randn(2, 4, *[9] * len(conv.kernel_size))
    assert after == expected_after
    for twin in (layer, ours.from_conv(conv, D_mul=depth)):
        assert torch.equal(twin.weight, conv.weight)
        close(twin(x), conv(x))
    assert repr(layer).startswith(f"{ours.__name__}({conv.extra_repr()}, D_mul=")

    start = [parameter.detach().clone() for parameter in layer.parameters()]
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()
    assert all((a != b).all() for a, b in zip(start, layer.parameters(), strict=True))
    with torch.no_grad():
        layer.eval()(x)
        layer.W.data.mul_(2)  # No version counter sees this.
        fused = layer.fuse()
        assert type(fused) is theirs
        assert not fused.training
        close(fused(x), layer(x))
    torch.manual_seed(1)
    layer.reset_parameters()
    assert_close([*layer.parameters()], start, rtol=0, atol=0)


def test_our_own_checkpoints_load_unchanged(model):
    twin = DOConv2d(4, 8, (3, 2), groups=4)
    twin.load_state_dict(model[1].state_dict())
    assert [*twin.state_dict()] == ["W", "D", "bias"]
    assert torch.equal(twin.D, model[1].D)


@pytest.mark.parametrize("key", ["d_diag", "D_diag"])
def test_the_authors_group_indexing_is_folded_in(key):
    W, D = (tensor.detach() for tensor in factors(4, 2, 1, (3, 3), 9))
    diagonal = torch.eye(9).expand(4, 9, 9)
    state = {"0.W": W, "0.D": D, f"0.{key}": diagonal}
    model = nn.Sequential(DOConv2d(4, 8, 3, groups=4, bias=False))
    model.load_state_dict(state)
    theirs = torch.einsum("ims,ois->oim", D + diagonal, W.reshape(2, 4, 9))
    close(model[0].weight, theirs.reshape(8, 1, 3, 3))
    assert len(state) == 3


def golden_cases():
    index = GOLDEN / "index.json"
    cases = json.loads(index.read_text())["cases"] if index.exists() else []
    return [pytest.param(case, id=case["name"]) for case in cases if case["layer"] == "DOConv2d"]


def read_safetensors(path):
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    body = torch.frombuffer(data[start:], dtype=torch.uint8)
    return {
        name: body[slice(*entry["data_offsets"])].view(torch.float64).view(entry["shape"])
        for name, entry in header.items()
    }


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("case", golden_cases())
def test_the_authors_results(case, dtype):
    if case["name"] == "doconv_dmul4":
        with pytest.raises(ValueError, match="D_mul is 4"):
            DOConv2d(**case["kwargs"])
        return
    golden = {name: t.to(dtype) for name, t in read_safetensors(GOLDEN / case["file"]).items()}
    layer = DOConv2d(**case["kwargs"], dtype=dtype)
    layer.load_state_dict({k[6:]: t for k, t in golden.items() if k.startswith("state.")})
    x = golden["input"].requires_grad_()
    output = layer(x)
    output.backward(golden["grad_output"])
    results = {"output": output, "grad_input": x.grad, "folded_weight": layer.fuse().weight.data}
    if not case["group_indexing_differs_from_paper"]:
        results |= {f"grad.{name}": each.grad for name, each in layer.named_parameters()}
    tolerance = 1e-12 if dtype == torch.float64 else 3e-5
    assert_close(results, {name: golden[name] for name in results}, rtol=tolerance, atol=tolerance)


X, W, D = torch.randn(2, 4, 6, 6), torch.randn(6, 2, 9), torch.randn(4, 9, 9)
DEPTHWISE = torch.randn(4, 1, 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OPS.do_compose(W, D), r"D has shape \(4, 9, 9\), .* here \(2, taps, 9\)"),
        (lambda: OPS.do_compose(W, D, 4), "groups is 4, but must divide the 6 outputs"),
        (lambda: OPS.do_compose(W[0], D, 2), r"W has shape \(2, 9\)"),
        (lambda: OPS.do_compose(W, D.half(), 2), "D is torch.float16 on cpu, but W is"),
        (lambda: OPS.do_compose(W[..., :4], D[..., :4], 2), "D_mul is 4, but must be at least"),
        (lambda: OPS.do_compose(W, D, 2, [], torch.int32), "dtype is torch.int32"),
        (lambda: fastdw.do_conv(X, W, D, 2, groups=2), r"here \(4, 4, 9\)"),
        (lambda: fastdw.do_conv(X, W, D, (3, 3, 1), groups=2), "input has shape"),
        (lambda: fastdw.do_conv(X[:, :3], W, D, 3, groups=2), "must have 4 channels"),
        (lambda: fastdw.do_conv(X, W, None, 2, groups=2), "W has 9 taps and no D"),
        (lambda: fastdw.do_conv(X, DEPTHWISE, D[:3], 3, groups=4), r"D has shape \(3, 9, 9\)"),
        (lambda: fastdw.do_conv(X, DEPTHWISE, D, 3.0, groups=4), "kernel_size holds 3.0"),
        (lambda: fastdw.depthwise_conv(X, DEPTHWISE, D=D[:, :6]), "kernel_size is needed"),
        (lambda: fastdw.depthwise_conv(X, DEPTHWISE, D=D.half()), "D has dtype .* but W has"),
        (lambda: fastdw.depthwise_conv(X, DEPTHWISE, kernel_size=3), "only for a weight that"),
        (lambda: DOConv2d(4, 4, 3, D_mul=8), "D_mul is 8, but must be at least .* 9 taps"),
        (lambda: DOConv2d(4, 4, 3, D_mul=9.5), "D_mul holds 9.5"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(fastdw.ArgumentError, match=message):
        call()


def test_a_forced_backend_raises_for_what_it_cannot_compose():
    with fastdw.backend("cpu"), pytest.raises(fastdw.BackendError, match="float64"):
        OPS.do_compose(W.double(), D.double(), 2)
    with pytest.raises(TypeError, match="conv is a Conv1d, but must be a Conv2d"):
        DOConv2d.from_conv(nn.Conv1d(2, 2, 3))


@pytest.mark.parametrize("groups", [1, 4])
def test_vmap_takes_a_layer(groups):
    layer, inputs = fastdw.nn.DOConv2d(4, 4, 3, groups=groups), torch.randn(3, 2, 4, 5, 5)
    torch.testing.assert_close(torch.vmap(layer)(inputs), torch.stack([*map(layer, inputs)]))
