"""BatchNorm + residual + activation equals torch's layers in float64."""

import copy

import pytest
import torch
from support import DTYPES, emulating, is_emulated, needs_nvrtc
from torch import nn

import fastdw
from fastdw.activations import FUNCTIONS
from fastdw.backends import cpu
from fastdw.backends.cuda import compiler
from fastdw.backends.cuda.device import H100
from fastdw.norm import apply_norm, batch_norm_act, launches
from fastdw.norm.problem import Operands, Settings, describe

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def make_norm(channels, kind=nn.BatchNorm2d, **options):
    norm = kind(channels, **options)
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if name in ("weight", "running_var") else tensor.normal_()
    return norm


def make_data(shape, dtype="fp32", layout="nchw", device="cpu", mean=0.5):
    data = (torch.randn(shape) + mean).to(device, DTYPES[dtype])
    return data.contiguous(memory_format=LAYOUTS[layout])


def torch_layers(norm, input, activation=None, residual=None):
    value = norm(input) if residual is None else norm(input) + residual
    return FUNCTIONS[activation](value) if activation else value


def assert_near(actual, expected, name="", slack=1):
    """One rounding of each value, and a few fp32 roundings of the largest."""
    assert actual.shape == expected.shape, name
    expected = expected.detach()
    bound = torch.finfo(actual.dtype).eps * expected.abs() if actual.is_floating_point() else 0
    bound = bound + 4e-6 * slack * (1 + expected.abs().max())
    error = (actual.detach().to(expected) - expected).abs()
    assert (error <= bound).all(), (name, (error / bound).max().item())


def assert_matches_torch(norm, input, activation=None, residual=None, slack=1, run=apply_norm):
    exact = copy.deepcopy(norm).cpu().double()
    given = [tensor.detach().requires_grad_() for tensor in (input, residual) if tensor is not None]
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in given]
    output = run(norm, given[0], activation, *given[1:])
    before = torch_layers(exact, wide[0], None, *wide[1:])
    expected = FUNCTIONS[activation](before) if activation else before
    # Next to a kink, rounding decides the derivative.
    smooth = torch.stack([(before - kink).abs() > 1e-5 * slack for kink in (-3, 0, 3, 6)]).all(0)
    grad = torch.randn_like(output) * smooth.to(output.device)
    assert (output.dtype, output.stride()) == (input.dtype, expected.stride())
    assert_near(output, expected, "output", slack)
    grads = torch.autograd.grad(output, [*given, *norm.parameters()], grad)
    wanted = torch.autograd.grad(expected, [*wide, *exact.parameters()], grad.to(expected))
    # The residual's gradient is rounded, and then read again for the input's.
    rounded = residual is not None and input.dtype != torch.float32
    for i, pair in enumerate(zip(grads, wanted, strict=True)):
        assert_near(*pair, f"gradient {i}", 1000 if rounded and i == 0 else slack)
    for (name, buffer), expected in zip(norm.named_buffers(), exact.buffers(), strict=True):
        assert_near(buffer, expected, name, slack)


@pytest.mark.parametrize(
    ("dtype", "activation", "layout", "shapes"),
    [
        # By columns: whole rows, slices, copies of odd channel counts, and small planes.
        ("bf16", "relu6", "nhwc", [(4, 32, 9, 7), (2, 296, 5, 6), (8, 58, 3, 3), (8, 1, 5, 5)]),
        ("bf16", "relu6", "nchw", [(9, 24, 7, 7), (8, 3, 7, 7), (3, 20, 14, 14), (2, 2600, 1, 1)]),
        # The same with a ragged end.
        ("fp16", "silu", "nhwc", [(3, 7, 5, 5), (1, 1, 1, 3), (1, 301, 3, 3)]),
        ("fp16", "silu", "nchw", [(3, 5, 7, 7), (1, 3, 9, 9)]),
        # By planes, aligned and not.
        ("fp32", "gelu", "nchw", [(3, 5, 16, 20), (1, 2, 100, 120)]),
        ("bf16", "hardswish", "nchw", [(3, 5, 19, 19), (1, 3, 99, 101)]),
    ],
)
def test_training_matches_torch(device, dtype, activation, layout, shapes):
    for shape in shapes:
        norm = make_norm(shape[1]).to(device)
        assert_matches_torch(norm, make_data(shape, dtype, layout, device), activation, slack=4)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layers_of_real_networks_on_a_gpu(dtype, layout):
    shapes = [(32, 32, 112, 112), (128, 960, 7, 7), (32, 728, 19, 19), (63, 58, 28, 28)]
    with fastdw.backend("cuda"):
        for shape in shapes:
            input, norm = make_data(shape, dtype, layout, "cuda"), make_norm(shape[1]).cuda()
            assert_matches_torch(norm, input, "relu6", slack=4)


@pytest.fixture(params=cpu.instruction_sets())
def each_cpu_build(request, monkeypatch, fresh_plans):
    """Forces one build of the CPU kernels, on three threads."""
    monkeypatch.setenv("FASTDW_CPU_ISA", request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with fastdw.backend("cpu"):
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_of_many_parts_on_the_cpu(each_cpu_build, layout):
    for shape in (5, 3, 101, 103), (70, 67, 7, 7), (301, 37, 3, 3), (2, 1031, 8, 9):
        input, residual = (make_data(shape, "fp32", layout) for _ in range(2))
        assert_matches_torch(make_norm(shape[1]), input, "relu6", slack=4)
        assert_matches_torch(make_norm(shape[1]), input, "silu", residual, slack=4)


def test_a_whole_h100_of_blocks():
    with emulating(H100):
        for shape, layout in ((16, 32, 24, 24), "nhwc"), ((48, 16, 7, 7), "nchw"):
            assert_matches_torch(make_norm(shape[1]), make_data(shape, "bf16", layout), "relu6")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "activation"), [("fp32", None), ("bf16", "relu")])
def test_a_residual(device, dtype, activation, training):
    input, residual = (make_data((4, 16, 5, 6), dtype, layout, device) for layout in LAYOUTS)
    norm = make_norm(16).to(device).train(training)
    assert_matches_torch(norm, input, activation, residual)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_activation_and_dtype_on_the_cpu(dtype, activation, layout):
    with fastdw.backend("cpu"):
        for shape, training in ((3, 19, 6, 7), True), ((2, 3, 1, 2), True), ((3, 5, 9, 9), False):
            norm = make_norm(shape[1]).train(training)
            assert_matches_torch(norm, 3 * make_data(shape, dtype, layout), activation)


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}],
    ids=str,
)
def test_the_options_of_batch_norm(device, options):
    norm = make_norm(16, **options).to(device)
    for training in (True, True, True, False):
        assert_matches_torch(norm.train(training), make_data((4, 16, 5, 6), device=device))


def test_statistics_that_are_no_longer_tracked_stay(device):
    norm = make_norm(16).to(device)
    norm.track_running_stats = False
    assert_matches_torch(norm, make_data((4, 16, 5, 6), device=device))
    assert norm.num_batches_tracked == 0


def test_parameters_in_the_dtype_of_the_data(device):
    norm = make_norm(32).to(device, torch.bfloat16)
    for training in (True, False):
        input = make_data((4, 32, 5, 6), "bf16", "nhwc", device)
        assert_matches_torch(norm.train(training), input, "relu6")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mean_1000_times_the_deviation(device, layout):
    input = make_data((64, 8, 6, 6), "fp32", layout, device, mean=1000)
    input[0, :, 0, 0] += 30  # What a single shift would start from.
    norm = make_norm(8, momentum=1.0).to(device)
    assert_matches_torch(norm, input, slack=50)
    assert_near(norm.running_var, input.double().var((0, 2, 3)), slack=5)


def test_a_nan_stays_in_its_channel_and_a_constant_gives_the_bias(device):
    input = make_data((3, 5, 7, 7), "fp16", device=device)
    input[2, 1, 6, 6], input[:, 3] = torch.nan, 1000.5
    norm = make_norm(5).to(device)
    output = apply_norm(norm, input, "silu")
    assert output.isnan().all(0).all(1).all(1).tolist() == [False, True, False, False, False]
    assert output[:, [0, 2, 3, 4]].isfinite().all()
    assert_near(output[:, 3], FUNCTIONS["silu"](norm.bias[3].double()).expand(3, 7, 7))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(nn.BatchNorm1d, (9, 16)), (nn.BatchNorm1d, (4, 16, 5)), (nn.BatchNorm3d, (2, 16, 2, 3, 4))],
)
def test_other_ranks(device, kind, shape):
    assert_matches_torch(make_norm(16, kind).to(device), make_data(shape, device=device))


def test_views_and_strided_statistics(device):
    norm = make_norm(16).to(device)
    norm.running_var = torch.rand(32, device=device)[::2]
    shifted = make_data((4 * 16 * 30 + 1,), device=device)[1:].view(4, 16, 5, 6)
    for input in shifted, make_data((4, 32, 5, 6), "fp32", "nhwc", device)[:, 8:24]:
        assert_matches_torch(norm, input)


def test_given_moments_replace_the_statistics_pass(device):
    def run(norm, input, activation):
        pieces = input.detach().transpose(0, 1).flatten(1).split([1, 50, 69], 1)
        parts = [
            torch.stack([torch.full_like(m, p.shape[1]), m, v * p.shape[1]], 1)
            for p in pieces
            for v, m in [torch.var_mean(p, 1, correction=0)]
        ]
        moments = torch.stack([torch.zeros_like(parts[0]), *parts], 1)
        moments[:, 1:, 1] += shift
        return apply_norm(norm, input, activation, moments=moments)

    shift, input = 0, make_data((4, 16, 5, 6), device=device)
    assert_matches_torch(make_norm(16).to(device), input, run=run)
    shift, norm = 1, make_norm(16, momentum=1.0).to(device)
    run(norm, input, None)
    assert_near(norm.running_mean, input.double().mean((0, 2, 3)) + 1)


def test_only_the_gradients_that_are_needed(device):
    norm, input = make_norm(16).to(device), make_data((4, 16, 5, 6), device=device)
    grad = torch.randn_like(input)
    for training in (True, False):
        tensors = [input, *norm.train(training).parameters()]
        for wanted in tensors:
            for tensor in tensors:
                tensor.requires_grad_(tensor is wanted)
            (actual,) = torch.autograd.grad(apply_norm(norm, input), wanted, grad)
            assert_near(actual, torch.autograd.grad(norm(input), wanted, grad)[0].double())


def test_results_repeat_bit_for_bit_on_any_number_of_threads(device):
    shape = (4, 32, 9, 7) if is_emulated(device) else (16, 32, 40, 40)
    threads, results = torch.get_num_threads(), []
    norm = make_norm(32).to(device)
    input = make_data(shape, "bf16", "nhwc", device).requires_grad_()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            output = apply_norm(norm, input, "relu6")
            results.append([output, *torch.autograd.grad(output, [input, norm.weight], input)])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "silu", "relu6"])
def test_double_backward(activation, training):
    norm, results = make_norm(4).train(training), []
    input, residual = make_data((3, 4, 5, 5)), make_data((3, 4, 5, 5))
    for run, dtype in (apply_norm, torch.float32), (torch_layers, torch.float64):
        layer = copy.deepcopy(norm).to(dtype)
        x, r = (tensor.detach().to(dtype).requires_grad_() for tensor in (input, residual))
        leaves = [x, r, *layer.parameters()]
        loss = run(layer, x, activation, r).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    for pair in zip(*results, strict=True):
        assert_near(*pair, slack=10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("training", "momentum"), [(True, 0.1), (True, None), (False, 0.1)])
def test_it_compiles_as_one_graph(device, training, momentum):
    torch.compiler.reset()
    run = torch.compile(apply_norm, fullgraph=True, backend="aot_eager")
    norm = make_norm(8, momentum=momentum).to(device).train(training)
    for batch in (2, 3):
        input, residual = (make_data((batch, 8, 5, 5), "fp32", name, device) for name in LAYOUTS)
        with torch.profiler.profile() as profile:
            assert_matches_torch(norm, input, "relu", residual, run=run)
        assert "fastdw::batch_norm_act_backward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_operator_passes_opcheck(layout, backend):
    input, residual = (make_data((2, 4, 3, 5), "bf16", layout).requires_grad_() for _ in range(2))
    norm = make_norm(4)
    frozen = (norm.running_mean, norm.running_var) if layout == "nchw" else (None, None)
    arguments = (input, residual, norm.weight, norm.bias, *frozen, None, 1e-5, "silu")
    with fastdw.backend(backend):
        torch.library.opcheck(torch.ops.fastdw.batch_norm_act.default, arguments)


def test_what_the_kernels_do_not_take_goes_to_torch():
    norm, input = make_norm(4), make_data((3, 4, 5, 5))
    assert_matches_torch(copy.deepcopy(norm).double(), input.double(), "relu")
    assert apply_norm(norm, input[:0], "relu").shape == (0, 4, 5, 5)
    promoted = apply_norm(norm.eval(), input.bfloat16(), "relu", input)
    assert promoted.dtype == torch.float32
    torch.testing.assert_close(promoted, (norm(input.bfloat16()) + input).relu(), atol=0.05, rtol=0)
    torch.testing.assert_close(
        torch.func.jvp(lambda x: apply_norm(norm, x, "gelu"), (input,), (input,)),
        torch.func.jvp(lambda x: torch_layers(norm, x, "gelu"), (input,), (input,)),
    )
    with fastdw.backend("cpu"), pytest.raises(fastdw.BackendError, match="float64"):
        apply_norm(norm.double(), input.double())


def test_a_hooked_module_is_called():
    norm, input = make_norm(4), make_data((3, 4, 5, 5))
    norm.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(apply_norm(norm, input, "relu"), norm(input).relu())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.ones(4)}, r"input has shape \(4,\)"),
        ({"input": torch.ones(1, 4, 1, 1)}, "more than 1 value per channel"),
        ({"input": torch.ones(2, 4, dtype=torch.int32)}, "input has dtype torch.int32"),
        ({"weight": torch.ones(5)}, r"weight has shape \(5,\)"),
        ({"bias": torch.ones(4).double()}, "bias has dtype torch.float64"),
        ({"bias": torch.ones(4, device="meta")}, "bias is on device meta"),
        ({"residual": torch.ones(2, 4, 3, 1)}, r"residual has shape \(2, 4, 3, 1\)"),
        ({"running_var": None}, "must be given together"),
        ({"running_mean": None, "running_var": None, "training": False}, "needs running_mean"),
        ({"momentum": None}, "needs num_batches_tracked"),
        ({"num_batches_tracked": torch.zeros(())}, "must have int64"),
        ({"moments": torch.ones(3, 2, 3)}, r"\(channels, parts, 3\)"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"eps": -1}, "eps is -1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"input": torch.ones(2, 4, 3, 3), "training": True}
    arguments |= {"running_mean": torch.zeros(4), "running_var": torch.ones(4)}
    with pytest.raises(fastdw.ArgumentError, match=message):
        batch_norm_act(**arguments | changes)


@pytest.mark.gpu
def test_a_captured_step_replays():
    norm = make_norm(32, momentum=None).cuda()
    twin = copy.deepcopy(norm)
    input = make_data((8, 32, 14, 14), "bf16", "nhwc", "cuda").requires_grad_()

    def step(layer):
        output = apply_norm(layer, input, "relu6")
        return output.detach(), *torch.autograd.grad(output, [input, layer.weight], input.detach())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(norm)
    for _ in range(2):
        input.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(twin)))
    assert all(map(torch.equal, norm.buffers(), twin.buffers()))


@needs_nvrtc
@pytest.mark.parametrize(("shape", "activation"), [((8, 32, 7, 7), "silu"), ((8, 3, 19, 19), None)])
def test_sm_90_has_no_spills(shape, activation):
    norm = describe(Operands(make_data(shape, "bf16")), Settings(True, 0.1, 1e-5, activation))
    summed = launches.SUMMED_FORWARD, launches.SUMMED_SUMS, launches.SUMMED_BACKWARD
    for step in launches.MOMENTS, launches.FORWARD, launches.SUMS, launches.BACKWARD, *summed:
        assert not compiler.build(launches.walk(step, norm, H100, activation).kernel, 90).spills
