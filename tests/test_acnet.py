"""`ACBlock` equals three convolutions and three BatchNorms in float64."""

import copy
import json
import os
import struct
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import TESTS, needs_nvrtc, run_python
from test_conv_bn_act import true_fp32  # noqa: F401
from test_norm import LAYOUTS, assert_near, each_cpu_build, make_data, make_norm  # noqa: F401
from torch import nn

import fastdw
from fastdw import dispatch
from fastdw.backends.cuda import compiler
from fastdw.backends.cuda.device import H100
from fastdw.bench.samples import make_problem
from fastdw.nn.acnet import ACBlock
from fastdw.norm.branches import cuda, frozen, reference
from fastdw.norm.problem import Settings

GOLDEN = Path(os.environ.get("FASTDW_GOLDEN") or TESTS.parents[1] / "shared" / "data" / "golden")
INDEX = json.loads((GOLDEN / "index.json").read_text()) if GOLDEN.is_dir() else {"cases": []}


def make_block(channels=8, out=None, kernel=3, groups=None, **options):
    options.setdefault("padding", 1)
    block = ACBlock(channels, out or channels, kernel, groups=groups or channels, **options)
    for norm in block.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.load_state_dict(make_norm(norm.num_features, affine=norm.affine).state_dict())
    return block


def three_branches(block, input):
    """The definition: every branch is a full filter that is zero off its middle row or column."""
    square, values = block.square_conv, []
    high, wide = square.kernel_size
    for conv in square, block.ver_conv, block.hor_conv:
        down, across = (high - conv.kernel_size[0]) // 2, (wide - conv.kernel_size[1]) // 2
        weight = F.pad(conv.weight, (across, across, down, down))
        values.append(square._conv_forward(input, weight, None))
    if block.shared_bn:
        return block.bn(sum(values))
    return block.square_bn(values[0]) + block.ver_bn(values[1]) + block.hor_bn(values[2])


def assert_matches_branches(block, input, run=None, slack=10, needs_input=True):
    exact = copy.deepcopy(block).cpu().double()
    input = input.detach().requires_grad_(needs_input)
    wide = input.detach().cpu().double().requires_grad_()
    output, expected = (block if run is None else run)(input), three_branches(exact, wide)
    grad = torch.randn_like(output)
    assert output.stride() == expected.stride()
    leaves = [input] * needs_input + list(block.parameters())
    grads = torch.autograd.grad(output, leaves, grad)
    wanted = torch.autograd.grad(
        expected, [wide] * needs_input + [*exact.parameters()], grad.to(expected)
    )
    # A 16-bit block rounds its filter, and that filter's gradient, once.
    slack = max(slack, 3 * torch.finfo(output.dtype).eps / 4e-6)
    for i, pair in enumerate(zip([output, *grads], [expected, *wanted], strict=True)):
        assert_near(*pair, i, slack)
    for (name, buffer), expected in zip(block.named_buffers(), exact.buffers(), strict=True):
        assert_near(buffer, expected, name, slack)
    return dict(zip(leaves, grads, strict=True))


def read_safetensors(path):
    data = path.read_bytes()
    (size,) = struct.unpack("<Q", data[:8])
    tensors = {}
    for name, entry in json.loads(data[8 : 8 + size]).items():
        if name != "__metadata__":
            start, end = (8 + size + offset for offset in entry["data_offsets"])
            dtype = {"F64": torch.float64, "I64": torch.int64}[entry["dtype"]]
            flat = torch.frombuffer(bytearray(data[start:end]), dtype=dtype)
            tensors[name] = flat.view(entry["shape"])
    return tensors


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "case", [case for case in INDEX["cases"] if case["layer"] == "ACBlock"], ids=lambda c: c["name"]
)
def test_the_authors_layer(case, dtype):
    golden = read_safetensors(GOLDEN / case["file"])

    def under(prefix):
        return {k.removeprefix(prefix): v for k, v in golden.items() if k.startswith(prefix)}

    def assert_same(actual, expected):
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        torch.testing.assert_close(
            actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False
        )

    for mode in ("train", "eval"):
        block = ACBlock(**case["kwargs"], dtype=dtype).train(mode == "train")
        block.load_state_dict(under("state."))
        input = golden["input"].to(dtype, copy=True).requires_grad_()
        output = block(input)
        output.backward(golden["grad_output"].to(dtype))
        assert_same([output, input.grad], [golden[f"{mode}.output"], golden[f"{mode}.grad_input"]])
        assert_same({k: p.grad for k, p in block.named_parameters()}, under(f"{mode}.grad."))
        if mode == "train":
            assert_same(dict(block.named_buffers()), under("train.state_after."))
    assert_same(block.fuse()(input), golden["eval.output"])
    if case["has_deploy"]:
        block.switch_to_deploy()
        assert_same(dict(block.state_dict()), under("deploy."))
        deployed = ACBlock(**case["kwargs"], deploy=True, dtype=dtype)
        deployed.load_state_dict(under("deploy."))
        assert_same(deployed(input), golden["eval.output"])


@pytest.mark.parametrize(
    ("dtype", "layout", "options", "shapes"),
    [
        ("fp32", "nhwc", {}, [(3, 8, 9, 10), (2, 70, 7, 7), (2, 3, 30, 17), (9, 1, 1, 1)]),
        ("fp32", "nchw", {}, [(3, 8, 9, 12), (5, 19, 4, 4), (1, 2, 60, 40)]),
        ("bf16", "nhwc", {}, [(4, 16, 14, 14)]),
        ("fp16", "nchw", {"stride": 2}, [(4, 5, 14, 14), (4, 5, 9, 34)]),
        ("fp32", "nchw", {"kernel": (5, 3), "stride": (3, 1), "padding": (0, 3)}, [(3, 9, 40, 9)]),
        ("fp32", "nhwc", {"dilation": 2, "padding": "same"}, [(3, 8, 9, 10)]),
    ],
)
def test_a_depthwise_block_trains_on_its_own_kernels(
    device, dtype, layout, options, shapes, monkeypatch
):
    monkeypatch.delattr(reference, "Recomputed")
    monkeypatch.delattr(ACBlock, "_branches")
    for shape in shapes:
        input, block = make_data(shape, dtype, layout, device), make_block(shape[1], **options)
        with torch.autocast(device, input.dtype, enabled=dtype != "fp32"):
            assert_matches_branches(block.to(device), input, slack=100 if shape[2] == 1 else 10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_bands_and_groups_on_the_cpu(each_cpu_build, layout):  # noqa: F811
    for shape, stride in ((5, 3, 61, 63), 1), ((3, 5, 99, 50), 3), ((20, 133, 7, 7), 1):
        block = make_block(shape[1], stride=stride)
        assert_matches_branches(block, make_data(shape, "fp32", layout))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (7, 1)])
def test_layers_of_real_networks_on_a_gpu(kernel, stride, layout):
    for shape in (32, 144, 56, 56), (128, 960, 7, 7):
        block = make_block(shape[1], kernel=kernel, stride=stride, padding=kernel // 2).cuda()
        assert_matches_branches(block, make_data(shape, "fp32", layout, "cuda"), slack=30)


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"use_affine": False}, {"out": 16}, {"shared_bn": True}],
    ids=str,
)
def test_the_options_on_each_backend(device, options):
    block = make_block(**options).to(device)
    for training in (True, True, False):
        input = make_data((3, 8, 9, 10), "fp32", "nhwc", device)
        assert_matches_branches(block.train(training), input)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("groups", "use_affine"), [(8, True), (2, False), (1, True)])
def test_inference_is_never_stale(device, groups, use_affine, layout, monkeypatch):
    if dispatch.forced_backend() == "cuda":
        monkeypatch.delattr(frozen, "merged_filter")
    block = make_block(groups=groups, use_affine=use_affine, kernel=(3, 5 if groups == 2 else 3))
    block.to(device, memory_format=LAYOUTS[layout]).eval()
    input = make_data((3, 8, 9, 10), "fp32", "nhwc", device)
    with torch.no_grad():
        for tensor in block.ver_conv.weight, block.hor_bn.running_var:
            tensor.data.mul_(1.5)
            expected = three_branches(copy.deepcopy(block).double(), input.double())
            assert_near(block(input), expected)


def test_an_input_that_needs_no_gradient(device):
    input = make_data((3, 8, 9, 10), "fp32", "nhwc", device)
    assert_matches_branches(make_block().to(device), input, needs_input=False)


def test_a_large_mean(device):
    input = make_data((3, 8, 9, 10), "fp32", "nhwc", device, mean=1000)
    block = make_block(momentum=1.0, padding=0).to(device)
    exact = copy.deepcopy(block).double()
    assert_near(block(input), three_branches(exact, input.double()), slack=100)
    assert_near(block.square_bn.running_var, exact.square_bn.running_var, slack=20)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": 1, "padding": 0, "stride": 2},
        {"kernel": 7, "padding": 1, "stride": 2},
        {"kernel": (1, 5), "padding": "valid", "dilation": (1, 2)},
        {"padding": (4, 0), "dilation": 3},
        {"padding": 2, "padding_mode": "reflect"},
        {"padding": "same", "padding_mode": "circular", "kernel": 5},
        {"padding_mode": "replicate", "shared_bn": True},
    ],
    ids=str,
)
def test_any_geometry_trains_and_fuses(options, groups, backend):
    block, input = make_block(4, 8, groups=groups, **options), make_data((3, 4, 11, 12))
    with fastdw.backend(backend):
        for training in (True, False):
            assert_matches_branches(block.train(training), input, slack=100)
        fused, expected = block.fuse(), three_branches(block, input).double()
        assert type(fused) is nn.Conv2d
        for _ in range(2):
            block.switch_to_deploy()
            for layer in fused, block, block.fuse():
                assert_near(layer(input), expected)
    assert list(block.state_dict()) == ["fused_conv.weight", "fused_conv.bias"]


@pytest.mark.parametrize("wide_norms", [False, True])
def test_16_bit_weights_in_channels_last(wide_norms):
    block = make_block().to(torch.bfloat16, memory_format=torch.channels_last)
    for norm in (block.square_bn, block.ver_bn, block.hor_bn) * wide_norms:
        norm.float()
    input = make_data((4, 8, 9, 9), "bf16", "nhwc")
    for leaf, grad in assert_matches_branches(block, input).items():
        assert (grad.dtype, grad.stride()) == (leaf.dtype, leaf.stride())
    assert block(input.contiguous()).is_contiguous(memory_format=torch.channels_last)


def test_hooks_and_frozen_branches_are_honoured():
    block, input, calls = make_block(), make_data((3, 8, 9, 9)), []
    block.ver_bn.eval()
    assert_matches_branches(block, input)
    block.train().hor_conv.register_forward_hook(lambda *_: calls.append(1))
    assert_matches_branches(block, input)
    assert calls == [1]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_depthwise_block_saves_only_its_input(backend):
    block, input, kept = make_block(), make_data((8, 8, 9, 9)).requires_grad_(), {}
    with (
        fastdw.backend(backend),
        torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.setdefault(tensor.data_ptr(), tensor), lambda tensor: tensor
        ),
    ):
        block(input)
    assert [at for at, tensor in kept.items() if tensor.numel() > 500] == [input.data_ptr()]


def test_double_backward():
    block, input, results = make_block(4), make_data((3, 4, 5, 5)), []
    for run, dtype in (ACBlock.forward, torch.float32), (three_branches, torch.float64):
        layer, x = copy.deepcopy(block).to(dtype), input.detach().to(dtype).requires_grad_()
        leaves = [x, *layer.parameters()]
        first = torch.autograd.grad(run(layer, x).sin().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    for pair in zip(*results, strict=True):
        assert_near(*pair, slack=30)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("groups", "training"), [(8, True), (1, True), (8, False)])
def test_it_compiles_as_one_graph(where, groups, training):
    torch.compiler.reset()
    block = make_block(groups=groups).to(where).train(training)
    backend = "inductor" if where == "cuda" else "aot_eager"
    run = torch.compile(block, fullgraph=True, backend=backend)
    for batch in (3, 4):
        with torch.profiler.profile() as profile:
            assert_matches_branches(block, make_data((batch, 8, 6, 7), "fp32", "nhwc", where), run)
        ran = {event.name for event in profile.events()}
        assert ("fastdw::branch_filter_backward" in ran) == (groups == 8 and training)


@pytest.mark.parametrize("training", [True, False])
def test_it_exports_and_traces(training):
    block, input = make_block().train(training), make_data((3, 8, 6, 7))
    for run in torch.export.export(block, (input,)).module(), torch.fx.symbolic_trace(block):
        assert_near(run(input), three_branches(block, input).double())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"groups": 1}, {"shared_bn": True}], ids=str)
def test_the_tracing_onnx_exporter(options, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    block, input = make_block(**options).eval(), make_data((3, 8, 6, 7))
    path = str(tmp_path / "block.onnx")
    torch.onnx.export(block, (input,), path, input_names=["x"], dynamo=False)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": input.numpy()})
    assert_near(torch.from_numpy(output), block(input).double())


def test_the_operator_passes_opcheck():
    block, input = make_block(4), make_data((2, 4, 5, 5), "bf16", "nhwc").requires_grad_()
    norms = block.square_bn, block.ver_bn, block.hor_bn
    weights = block.square_conv.weight, block.ver_conv.weight, block.hor_conv.weight
    affine = [norm.weight for norm in norms] + [norm.bias for norm in norms]
    arguments = (input, *weights, *affine, 1e-5, [1, 1], [1, 1], [1, 1])
    torch.library.opcheck(torch.ops.fastdw.branch_filter.default, arguments)


def test_sync_batch_norm_sees_the_whole_batch(tmp_path):
    assert "equal" in run_python(TESTS / "programs" / "sync_norm.py", tmp_path / "store")


@pytest.mark.parametrize("shared_bn", [False, True])
@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("groups", [1, 4])
def test_from_conv_keeps_the_function_and_every_branch_learns(groups, with_norm, shared_bn):
    conv = nn.Conv2d(4, 8, (3, 5), 2, (1, 2), groups=groups, padding_mode="reflect")
    layers = nn.Sequential(conv, *[make_norm(8, eps=1e-3)] * with_norm).eval()
    block, input = ACBlock.from_conv(*layers, shared_bn=shared_bn), make_data((3, 4, 9, 9))
    assert not block.training
    assert_near(block(input), layers(input).double())
    assert_near(block.fuse()(input), layers(input).double())
    output = block.train()(input)
    if with_norm:
        assert_near(output, layers.train()(input).double())
    output.backward(torch.randn_like(output))
    assert (block.ver_conv if shared_bn else block.ver_bn).weight.grad.abs().min() > 0


def test_from_conv_keeps_a_frozen_norm_frozen():
    conv, norm = nn.Conv2d(4, 4, 3, groups=4), make_norm(4).eval().requires_grad_(False)
    block, input = ACBlock.from_conv(conv, norm), make_data((3, 4, 9, 9))
    assert_near(block(input), norm(conv(input)).double())
    assert block.training and block.ver_bn.weight.requires_grad
    assert not block.square_bn.weight.requires_grad


def test_from_conv_refuses_a_layer_that_computes_something_else():
    def negated(cls):
        return type("Negated", (cls,), {"forward": lambda self, x: -cls.forward(self, x)})

    for make in (ACBlock.from_conv, fastdw.nn.DOConv2d.from_conv):
        with pytest.raises(TypeError, match="conv is a Negated with its own forward"):
            make(negated(nn.Conv2d)(4, 4, 3))
    with pytest.raises(TypeError, match="norm is a Negated with its own forward"):
        ACBlock.from_conv(nn.Conv2d(4, 4, 3), negated(nn.BatchNorm2d)(4))
    with pytest.raises(TypeError, match="norm is a GroupNorm, but must be a BatchNorm2d"):
        ACBlock.from_conv(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4))


def test_gamma_init():
    block = ACBlock(2, 4, 3, gamma_init=0.25)
    for norm in block.square_bn, block.ver_bn, block.hor_bn:
        assert norm.weight.tolist() == [0.25] * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ACBlock(4, 4, 2), r"kernel_size is \(2, 2\), but must be odd"),
        (lambda: ACBlock(4, 4, (3, 4), deploy=True), "must be odd"),
        (lambda: ACBlock(4, 4, 3, use_affine=False, gamma_init=1), "needs use_affine"),
        (lambda: make_block()(torch.ones(8, 5, 5)), r"input has shape \(8, 5, 5\)"),
        (lambda: make_block()(torch.ones(2, 4, 5, 5)), "input has 4 channels"),
        (lambda: make_block()(torch.ones(1, 8, 1, 1)), "more than 1 value per channel"),
        (lambda: ACBlock.from_conv(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(2)), "4 channels"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(fastdw.ArgumentError, match=message):
        make()


@needs_nvrtc
@pytest.mark.parametrize("backward", [False, True])
def test_sm_90_has_no_spills(backward):
    problem = make_problem((64, 96, 56, 56), 3, 1, 1, dtype=torch.bfloat16, channels_last=True)
    norm = reference.Recomputed(problem, torch.float32, Settings(True, 0.1, 1e-5, None)).norm
    launch = cuda.choose(problem, norm, backward, backward, H100)
    assert not compiler.build(launch.kernel, 90).spills


def test_a_batch_of_one_stays_channels_last():
    assert_matches_branches(make_block(), make_data((1, 8, 6, 7), layout="nhwc"))


@pytest.mark.parametrize(
    ("layout", "shape"), [("nhwc", (3, 5, 7, 5)), ("nchw", (4, 5, 4, 6)), ("nchw", (2, 5, 33, 35))]
)
def test_a_dense_block_sums_its_normalisations_in_one_step(cuda_device, layout, shape):
    block = make_block(5, 7, groups=1).to(cuda_device)
    input = make_data(shape, "fp32", layout, cuda_device)
    assert "SummedNorms" in copy.deepcopy(block)(input).grad_fn.name()
    assert_matches_branches(block, input)


def test_a_dense_blocks_gradients_have_gradients(cuda_device):
    block, results = make_block(4, 8, groups=1).to(cuda_device), []
    exact, input = copy.deepcopy(block).double(), make_data((3, 4, 4, 4), device=cuda_device)
    for model, run, leaf in (
        (block, ACBlock.forward, input),
        (exact, three_branches, input.double()),
    ):
        output = run(model, leaf.requires_grad_())
        [grad] = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), [*model.parameters()]))
    for pair in zip(*results, strict=True):
        assert_near(*pair, slack=30)
