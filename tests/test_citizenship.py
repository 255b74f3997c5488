"""The operators and functions under autograd, autocast, torch.func, compilers and exporters."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import TESTS, run_python, torch_depthwise, torch_separable
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdw

OPS = torch.ops.fastdw
WINDOW = ([2, 1], [1, 1], [1, 2])
close = partial(assert_close, rtol=1e-4, atol=1e-4)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def tensors(separable, dtype=torch.float32, device="cpu", size=(2, 3, 6, 5)):
    shapes = [size, (6, 1, 3, 2), *([(4, 6, 1, 1), (4,)] if separable else [(6,)])]
    return tuple(torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes)


@pytest.fixture(params=[False, True], ids=["depthwise", "separable"])
def separable(request):
    return request.param


@pytest.fixture(params=[fastdw, OPS], ids=["function", "operator"])
def ours(request, separable):
    call = request.param.separable_conv if separable else request.param.depthwise_conv
    window = WINDOW if request.param is OPS else tuple(map(tuple, WINDOW))
    return lambda *tensors: call(*tensors, *window)


@pytest.fixture
def theirs(separable):
    return lambda *tensors: (torch_separable if separable else torch_depthwise)(*tensors, *WINDOW)


@pytest.fixture
def true_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def model():
    return nn.Sequential(
        fastdw.nn.DepthwiseConv2d(4, 8, 3, padding=1),
        nn.ReLU(inplace=True),
        fastdw.nn.SeparableConv2d(8, 6, (2, 3), padding="same"),
    )


def with_grads(function, leaves):
    output = function(*leaves)
    return output, torch.autograd.grad(output.square().sum(), leaves)


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(device, true_fp32, separable, channels_last):
    x, *parameters = tensors(separable, device=device)
    if channels_last:
        x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    name = "separable_conv" if separable else "depthwise_conv"
    forward, backward = getattr(OPS, name).default, getattr(OPS, f"{name}_backward").default
    results = [torch.library.opcheck(forward, (x, *parameters, *WINDOW, [0, 2]))]
    grad = torch.randn_like(forward(x, *parameters, *WINDOW), requires_grad=True)
    mask = [True] * (len(parameters) + 1)
    results.append(torch.library.opcheck(backward, (grad, x, *parameters[:-1], mask, *WINDOW)))
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_gradcheck_of_our_derivatives(ours, separable, monkeypatch):
    # float64 goes to torch; this keeps it on fastdw's derivatives all the same.
    monkeypatch.setattr(fastdw.backends.reference.Convolution, "differentiable", False)
    fastdw.dispatch.clear_caches()
    leaves = tensors(separable, torch.float64)
    assert ours(*leaves).grad_fn.name() == "FastdwConvolutionBackward"
    assert gradcheck(ours, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(ours, leaves, check_fwd_over_rev=True, fast_mode=True)
    fastdw.dispatch.clear_caches()


def test_second_and_third_derivatives_on_kernels(device, true_fp32, ours, theirs, separable):
    leaves = tensors(separable, device=device)
    results = []
    for function in (ours, theirs):
        value = function(*leaves).sin().sum()
        for _ in range(3):
            grads = torch.autograd.grad(value, leaves, create_graph=True)
            value = sum((grad / 100).square().sum() for grad in grads)
        results.append(grads)
    for result, expected in zip(*results, strict=True):
        assert_close(result, expected, rtol=1e-3, atol=1e-3 * float(expected.detach().abs().max()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, ours, theirs, separable, dtype):
    leaves = tensors(separable, device=device)
    for _ in range(2):
        with torch.autocast(device, dtype):
            output, grads = with_grads(ours, leaves)
        assert output.dtype == dtype
        assert torch.equal(output, ours(*[leaf.to(dtype) for leaf in leaves]))
        for grad, expected in zip(grads, with_grads(theirs, leaves)[1], strict=True):
            assert_close(grad, expected, rtol=0, atol=0.03 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 4, 6, 6), (8, 4, 3, 3), {}),
        ((4, 6, 6), (4, 1, 3, 3), {"groups": 4}),
        ((2, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "stride": [1, 1]}),
        ((2, 4, 6, 6), (4, 1, 3, 3), {"groups": 4}),
    ],
    ids=["dense", "unbatched", "list", "repeated"],
)
def test_autocast_casts_each_tensor_once(input, weight, options):
    x, w = torch.randn(input), torch.randn(weight)
    with torch.autocast("cpu", torch.bfloat16):
        fastdw.conv2d(x, w, **options)
        with torch.profiler.profile() as profile:
            fastdw.conv2d(x, w, **options)
    assert [event.name for event in profile.events()].count("aten::_to_copy") == 2


def test_autocast_leaves_float64_and_a_backward_pass_alone(device, true_fp32, ours, separable):
    leaves = tensors(separable, device=device)
    expected, loss = with_grads(ours, leaves)[1], ours(*leaves).square().sum()
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.autograd.grad(loss, leaves), expected)
        with fastdw.backend(None):
            assert ours(*[leaf.double() for leaf in leaves]).dtype == torch.float64


TRANSFORMS = {
    "grad": lambda f, t: func.grad(lambda *a: f(*a).sin().sum(), tuple(range(len(t))))(*t),
    "per-sample grad": lambda f, t: func.vmap(
        lambda x: func.grad(lambda w: f(x[None], w, *t[2:]).sin().sum())(t[1])
    )(t[0]),
    "vmap over weights": lambda f, t: func.vmap(lambda w: f(t[0], w, *t[2:]))(
        torch.stack([t[1], -2 * t[1]])
    ),
    "vmap beside it": lambda f, t: func.vmap(lambda s: s * f(*t))(torch.arange(3.0)),
    "jvp": lambda f, t: func.jvp(f, t, t),
    "jacfwd": lambda f, t: func.jacfwd(f, 1)(*t),
    "hessian": lambda f, t: func.hessian(lambda *a: f(*a).square().mean(), 1)(*t),
    "functionalize": lambda f, t: func.functionalize(f)(*t),
    "vectorised jacobian": lambda f, t: torch.autograd.functional.jacobian(f, t, vectorize=True),
    "vmap over backward": lambda f, t: func.vmap(
        partial(torch.autograd.grad, output := f(*t), t, retain_graph=True)
    )(torch.stack([output, output.cos()]).detach()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(ours, theirs, separable, transform):
    leaves = tensors(separable)
    ours(*leaves)
    close(TRANSFORMS[transform](ours, leaves), TRANSFORMS[transform](theirs, leaves))


def test_forward_mode(ours, theirs, separable):
    leaves = tensors(separable)
    ours(*leaves)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(leaf, leaf.detach().cos()) for leaf in leaves]
        close(*[forward_ad.unpack_dual(f(*duals)).tangent for f in (ours, theirs)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ours, separable, reentrant):
    leaves = tensors(separable)
    checkpoint(ours, *leaves, use_reentrant=reentrant).square().sum().backward()
    assert_close([leaf.grad for leaf in leaves], list(with_grads(ours, leaves)[1]))


def test_inference_mode(ours, theirs, separable):
    leaves = tensors(separable)
    with torch.inference_mode():
        output = ours(leaves[0] * 1, *leaves[1:])
    assert output.is_inference()
    close(output, theirs(*leaves))


def test_only_inputs_are_saved(ours, separable):
    leaves, saved = tensors(separable), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(*leaves)
    assert [t.data_ptr() for t in saved] == [leaf.data_ptr() for leaf in leaves[:-1]]


def test_flop_counter(ours, separable):
    leaves = tensors(separable)
    with FlopCounterMode(display=False) as counter:
        output = ours(*leaves)
        forward = counter.get_total_flops()
        output.sum().backward()
    pixels = output.numel() // output.shape[1]
    assert forward == 2 * pixels * (6 * 3 * 2 + separable * 4 * 6)
    assert counter.get_total_flops() == 3 * forward


def test_calls_from_several_threads(device, ours, separable):
    samples = [tensors(separable, device=device, size=(1 + i % 3, 3, 9, 9)) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(with_grads, ours), samples))
    assert_close(results, [with_grads(ours, leaves) for leaves in samples], rtol=0, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_inductor_with_dynamic_shapes(model, memory_format):
    torch.compiler.reset()
    model.to(memory_format=memory_format)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for step, size in enumerate([(2, 4, 9, 11), (3, 4, 12, 7)]):
        leaves = (torch.randn(size, requires_grad=True), *model.parameters())
        stance = torch.compiler.set_stance("fail_on_recompile" if step else "default")
        with stance, torch.profiler.profile() as profile:
            result = with_grads(lambda x, *_: compiled(x), leaves)
        expected = with_grads(lambda x, *_: model(x), leaves)
        close(result, expected)
        assert result[0].stride() == expected[0].stride()
        assert "fastdw::separable_conv_backward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_function_compiles_whole(dynamic):
    def run(x, dw, pw):
        image = fastdw.conv2d(x, dw, padding="same", groups=4)
        image = fastdw.conv2d(image, pw)
        rows = fastdw.depthwise_conv(image[:, :, 0], dw[:, :, 0], padding="causal")
        rows = fastdw.conv1d(rows[0], dw[:, :, 0], stride=[2], groups=4)
        return rows, fastdw.separable_conv(image, dw, pw, None, 2, ((0, 1), (1, 1)))

    torch.compiler.reset()
    arguments = [torch.randn(shape) for shape in [(2, 4, 9, 11), (4, 1, 2, 3), (4, 4, 1, 1)]]
    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(compiled(*arguments), run(*arguments))


def test_compile_under_autocast(model):
    torch.compiler.reset()
    x = torch.randn(2, 4, 9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        output = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        assert torch.equal(output, model(x))
    assert output.dtype == torch.bfloat16


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, strict, tmp_path):
    shapes = [{0: torch.export.Dim("batch"), 3: torch.export.Dim("width", min=4)}]
    program = torch.export.export(
        model, (torch.randn(2, 4, 9, 9),), dynamic_shapes=shapes, strict=strict
    )
    targets = {node.target for node in program.graph.nodes}
    assert {OPS.depthwise_conv.default, OPS.separable_conv.default} <= targets
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(5, 4, 9, 13)
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_fx_and_jit_tracing(model):
    x, other = torch.randn(2, 4, 9, 9), torch.randn(3, 4, 8, 10)
    expected = model(other)
    traced = torch.fx.symbolic_trace(model)
    assert {fastdw.conv2d, fastdw.separable_conv} <= {node.target for node in traced.graph.nodes}
    assert torch.equal(traced(other), expected)
    assert torch.equal(torch.jit.trace(model, x)(other), expected)


@pytest.mark.parametrize("source", ["module", "exported program", "torchscript"])
@pytest.mark.filterwarnings("ignore")
def test_onnx(model, source, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    x, path = torch.randn(2, 4, 9, 9), str(tmp_path / "model.onnx")
    exported = torch.export.export(model.eval(), (x,)) if source == "exported program" else model
    torch.onnx.export(exported, (x,), path, input_names=["x"], dynamo=source != "torchscript")
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    close(torch.from_numpy(output), model(x))


def test_tensor_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    x, w, _ = tensors(False)
    for output in (
        fastdw.conv2d(x.as_subclass(Tagged), w, groups=3),
        fastdw.depthwise_conv(x.as_subclass(Tagged), w),
    ):
        assert type(output) is Tagged
        close(output.as_subclass(torch.Tensor), torch_depthwise(x, w))


def test_ddp_and_fsdp_in_two_processes():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    program = TESTS / "programs" / "distributed.py"
    printed = run_python(*launcher, *meeting, program, GLOO_SOCKET_IFNAME="lo")
    assert printed.count("agrees") == 2


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(fastdw.nn.DepthwiseConv2d, 4, 4, 3),
        partial(fastdw.nn.SeparableConv2d, 4, 6, 3),
        partial(fastdw.nn.ConvBNAct2d, 4, 4, 3, track_running_stats=False),
        partial(fastdw.nn.ACBlock, 4, 4, 3, groups=4),
        partial(fastdw.nn.DOConv2d, 4, 6, 3),
    ],
    ids=lambda make: make.func.__name__,
)
def test_a_tracer_sees_a_call_that_has_already_run_eagerly(make, pre_dispatch):
    layer = make()
    traced, later = (torch.randn(2, 4, 6, 6, requires_grad=True) for _ in range(2))

    def step(input):
        output = layer(input)
        return output if pre_dispatch else torch.autograd.grad(output.sin().sum(), input)[0]

    step(traced), step(traced)
    graph = make_fx(step, pre_dispatch=pre_dispatch)(traced)
    close(graph(later), step(later))
