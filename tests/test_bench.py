"""The benchmark's parts: the suite, the contenders, the timing core, the floor and the report."""

import io
import math
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from fastdw import check, dispatch, oracle
from fastdw.bench import measure, spending, suite, table, timing
from fastdw.bench.chart import chart_png
from fastdw.bench.contenders import INTERFACES, forced_cudnn
from fastdw.bench.floor import Ceilings, Work, measure_ceilings, work
from fastdw.bench.results import Results, Row, Timing
from fastdw.bench.samples import forward_backward, make_problem, random_sample
from fastdw.problem import PLAIN

CPU, GPU = torch.device("cpu"), torch.device("cuda")
CEILINGS = Ceilings([(100, 50.0), (1000, 10.0)], 2.0, {"fp32": 4.0, "bf16": 8.0}, 0.5)
LAYERS = {
    "2-D": ((2, 4, 10, 12), (3, 2), (2, 3), (1, 0), (2, 1), 2),
    "1-D": ((2, 4, 12), 3, 2, 1),
    "2-D separable": ((2, 4, 8, 7), 3, 2, 1, 1, 2, 5),
    "1-D separable": ((2, 4, 11), 4, 1, 2, 1, 1, 6),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)
each_layout = pytest.mark.parametrize("channels_last", [False, True])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def tiny_case(mode):
    layer = suite.Layer("g", "m", 2, 8, [6, 6], [3, 3], [1, 1], [1, 1], [1, 1], 1, True)
    return suite.Case(layer, "fp32", "contiguous", mode)


def assert_computes_the_layer(contender, problem):
    sample = random_sample(problem)
    found = forward_backward(contender(problem, sample), sample)
    tolerance = 2e-2 if problem.device.type == "cuda" else 1e-4  # TF32
    for result, truth in zip(found, oracle.exact(problem, *sample), strict=True):
        torch.testing.assert_close(result.double(), truth, rtol=tolerance, atol=tolerance)


# The suite and its tensors.


def test_every_layer_gives_distinct_cases():
    cases = suite.expand(suite.layers_for(GPU), GPU, ["bf16", "fp16", "fp32"])
    assert len(cases) == 77 * 3 * 2 * 2 + 5 * 2
    fixed = {(c.dtype, c.layout) for c in cases if c.layer.group == "kernelbench"}
    assert fixed == {("fp32", "contiguous")}


def test_a_cpu_gets_small_batches_in_fp32():
    cases = suite.expand(suite.layers_for(CPU), CPU)
    assert {case.dtype for case in cases} == {"fp32"}
    assert {case.layer.n for case in cases} == {1, 2, 4, 8}
    assert "kernelbench" not in {case.layer.group for case in cases}


def test_a_short_run_reaches_every_group_layout_and_pass():
    first = suite.expand(suite.layers_for(CPU), CPU)[: 7 * 4]
    assert len({(case.layer.group, case.layout, case.mode) for case in first}) == 7 * 4


def test_quick_takes_one_layer_of_each_group():
    groups = Counter(layer.group for layer in suite.one_per_group(suite.all_layers()))
    assert list(groups.values()) == [1] * 8


@each_layout
@pytest.mark.parametrize("geometry", check.GEOMETRIES)
def test_a_sample_poses_its_problem(geometry, channels_last):
    problem = make_problem(*check.GEOMETRIES[geometry], channels_last=channels_last)
    _, *tensors = random_sample(problem)
    assert dispatch.call(*tensors, problem.window, problem.options).problem == problem


def test_samples_depend_on_their_seed_alone():
    problem = make_problem(*LAYERS["2-D"])
    first, again, other = (random_sample(problem, seed=seed) for seed in (1, 1, 2))
    assert all(map(torch.equal, first.leaves, again.leaves))
    assert not any(map(torch.equal, first.leaves, other.leaves))


# The contenders.


@each_layout
@each_layer
@pytest.mark.parametrize("interface", ["operator", "function", "module"])
def test_both_sides_compute_the_layer(interface, layer, channels_last):
    for contender in INTERFACES[interface]:
        problem = make_problem(*LAYERS[layer], channels_last=channels_last)
        assert_computes_the_layer(contender, problem)


def test_both_sides_compile_to_one_graph():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for contender in INTERFACES["compiled"]:
            assert_computes_the_layer(contender, make_problem(*LAYERS["2-D separable"]))
    torch.compiler.reset()


def test_the_1d_baseline_keeps_channels_last():
    problem = make_problem(*LAYERS["1-D"], channels_last=True)
    sample = random_sample(problem)
    output = INTERFACES["function"][1](problem, sample)(sample.input)
    assert output.stride() == sample.grad_output.stride()


@each_layout
@each_layer
def test_forced_cudnn_has_the_right_derivatives(layer, channels_last, monkeypatch):
    """Plain convolutions stand in for cuDNN's, with the argument order of their schemas."""

    def stand_in(name, transposed):
        names = [
            argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments
        ]

        def convolve(*values):
            given = {"output_padding": [0, 0], **dict(zip(names, values, strict=True))}
            keys = ("weight", "stride", "padding", "dilation", "output_padding", "groups")
            keywords = {key: given[key] for key in keys}
            return torch.convolution(given["self"], bias=None, transposed=transposed, **keywords)

        monkeypatch.setattr(torch, name, convolve)

    stand_in("cudnn_convolution", False)
    stand_in("cudnn_convolution_transpose", True)
    assert_computes_the_layer(
        forced_cudnn, make_problem(*LAYERS[layer], channels_last=channels_last)
    )


@pytest.mark.gpu
@needs_gpu
@each_layout
@each_layer
def test_forced_cudnn_on_a_gpu(layer, channels_last):
    problem = make_problem(*LAYERS[layer], channels_last=channels_last, device=GPU)
    assert_computes_the_layer(forced_cudnn, problem)


@pytest.mark.gpu
@needs_gpu
def test_a_gpu_row_names_the_kernels_of_both_baselines():
    case, device = tiny_case("train"), torch.device("cuda", 0)
    row = measure.measure(case, device, measure_ceilings(device, ["fp32"]), "function", 0.01)
    assert all(row.timings[name].kernels for name in ("fastdw", "torch", "cudnn"))
    assert not any("conv_depthwise2d" in name for name in row.timings["cudnn"].kernels)


# The timing core, on a clock that only the steps move.


@pytest.fixture
def costing(monkeypatch):
    """Makes steps that take a set time. `costing.log` lists the cost of each one that ran."""
    log = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(log))

    def costing(seconds):
        return lambda: log.append(seconds)

    costing.log = log
    return costing


def test_a_round_gives_the_time_of_one_call(costing):
    timer = timing.Timer([costing(1e-4), costing(3e-4)], CPU)
    assert [timer.round(), timer.round()] == pytest.approx([2e-4, 2e-4])


def test_timers_take_turns_and_each_goes_first(costing):
    timers = {cost: timing.Timer([costing(cost)], CPU) for cost in (1, 2)}
    costing.log.clear()
    assert timing.interleave(timers, 10) == {1: [1] * 5, 2: [2] * 5}
    assert costing.log == [1, 2, 2, 1, 1, 2, 2, 1, 1, 2]


def test_a_very_slow_call_is_timed_once(costing):
    assert timing.interleave({"slow": timing.Timer([costing(60)], CPU)}, 0.5) == {"slow": [60]}


def test_steps_run_only_inside_their_context(costing):
    @contextmanager
    def context():
        inside.append(True)
        yield
        inside.pop()

    inside, seen = [], set()
    timer = timing.Timer([costing(0.01), lambda: seen.add(len(inside))], CPU, context)
    timer.round()
    assert seen == {1}


def test_a_graph_gives_the_time_of_one_call(costing, monkeypatch):
    """A stand-in graph replays whatever ran during its capture, at half the cost."""

    @contextmanager
    def capture(graph, stream):
        start = len(costing.log)
        yield
        graph.replay = costing(sum(costing.log[start:]) / 2)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(timing, "_capture_stream", object)
    timer = timing.Timer([costing(1e-4)] * 7, GPU)
    assert [timer.without_host().round(), timer.round()] == pytest.approx([5e-5, 1e-4])


@pytest.mark.parametrize(
    ("name", "seconds", "sets"), [("torch", 1e-4, 3), ("torch", 1e-2, 1), ("fastdw", 1e-2, 3)]
)
def test_only_a_slow_baseline_stays_on_one_set_of_buffers(costing, name, seconds, sets):
    steps = [costing(seconds * scale) for scale in (1, 1.1, 1.2)]
    measure.timer_for(name, steps, CPU, False).round()
    assert len(set(costing.log)) == sets


def test_a_slow_gpu_profiler_names_the_kernels_of_some_rows(costing, monkeypatch):
    monkeypatch.setattr(spending, "monotonic", lambda: sum(costing.log))
    monkeypatch.setattr(spending, "seconds", Counter())
    timers = {"torch": SimpleNamespace(kernels=lambda: costing(5)() or ["kernel"])}
    named = 0
    for _ in range(100):
        with spending.on(spending.TIMING):
            costing(1)()
        named += measure.kernel_names(timers, GPU) == {"torch": ["kernel"]}
    assert (named, spending.seconds[spending.NAMING]) == (8, 40)
    assert measure.kernel_names(timers, CPU) == {"torch": ["kernel"]}


def test_a_layer_that_cudnn_refuses_keeps_its_other_baseline(monkeypatch):
    monkeypatch.setattr(timing, "MOST_PREEMPTIONS", math.inf)
    on_gpu = measure.contenders("function", GPU)
    monkeypatch.setattr(measure, "contenders", lambda interface, device: on_gpu)
    row = measure.measure(tiny_case("train"), CPU, CEILINGS, "function", 1e-3)
    assert (list(row.timings), row.baseline) == (["torch", "fastdw"], "torch")
    assert row.note.startswith("cuDNN cannot run this case")


def test_a_row_timed_on_busy_cores_is_marked(monkeypatch):
    usage = (SimpleNamespace(ru_nivcsw=count) for count in (0, 10**9))
    monkeypatch.setattr(
        timing, "resource", SimpleNamespace(RUSAGE_SELF=0, getrusage=lambda _: next(usage))
    )
    row = measure.measure(tiny_case("forward"), CPU, CEILINGS, "function", 1e-3)
    results = gpu_results([], [])
    results.rows[row.case.name] = row
    lines = printed(results)
    assert any(f"{row.plan}*" in line for line in lines)
    assert lines[-1].startswith("* In 1 of 1 rows, other programs were using the cores")


@pytest.mark.parametrize("mode", suite.PASSES)
def test_only_the_baseline_gets_the_cudnn_search(mode, monkeypatch):
    def spy(name):
        def forward(input):
            seen.add((name, torch.backends.cudnn.benchmark, torch.is_grad_enabled()))
            return real(*bound)(input)

        def contender(*arguments):
            bound[:] = arguments
            return forward

        return contender

    seen, bound, real = set(), [], INTERFACES["function"][1]
    monkeypatch.setitem(INTERFACES, "function", (spy("ours"), spy("theirs")))
    measure.measure(tiny_case(mode), CPU, CEILINGS, "function", 1e-3)
    assert seen == {("ours", False, mode == "train"), ("theirs", True, mode == "train")}
    assert not torch.backends.cudnn.benchmark


# The floor.


@pytest.mark.parametrize("geometry", [name for name in check.GEOMETRIES if "separable" not in name])
def test_multiply_adds_leave_out_the_padding(geometry):
    problem = make_problem(*check.GEOMETRIES[geometry])._replace(options=PLAIN)
    shapes = (problem.output_shape, problem.input_shape, *problem.parameter_shapes)
    grad, input, weight = map(torch.ones, shapes)
    counted = oracle.exact(problem, grad, input, [weight], None)[0].sum()
    assert work(problem, False, False)[0].depthwise == counted


def test_work_counts_each_tensor_once_a_pass():
    problem = make_problem((2, 3, 10), 3, pointwise=5, dtype=torch.float16)
    input, weights, bias, output = 60, 9 + 15, 5, 80
    assert work(problem, True, True) == [
        Work(2 * (input + weights + bias + output), 6 * 8 * 3, 6 * 8 * 5),
        Work(2 * (output + 2 * input + 2 * weights + bias), 2 * 6 * 8 * 3, 2 * 6 * 8 * 5),
    ]


@pytest.mark.parametrize(
    ("passes", "dtype", "seconds"),
    [
        ([Work(50, 1, 0)], "fp32", 0.5 + 50 / 50),
        ([Work(5000, 1, 0)], "fp32", 0.5 + 5000 / 10),
        ([Work(50, 16, 16)], "fp32", 0.5 + 16 / 2 + 16 / 4),
        ([Work(50, 16, 16)], "bf16", 0.5 + 32 / 8),
        ([Work(500, 1, 0), Work(50, 16, 0)], "fp32", 2 * 0.5 + 500 / 50 + 16 / 2),
    ],
)
def test_floor(passes, dtype, seconds):
    assert CEILINGS.floor(passes, dtype) == pytest.approx(seconds)


# The report, as for a GPU.


def gpu_results(cases, speedups):
    settings = {"device": "cuda", "interface": "function", "backend": None}
    results = Results({"device": r"[/b] $\no$ :smile:"}, {"fastdw": "1", "torch": "2"}, settings)
    for case, speedup in zip(cases, speedups, strict=True):
        seconds = {"fastdw": 1e-3, "torch": 0.5, "cudnn": speedup * 1e-3}
        timings = {name: Timing([time, time, 9.0], 2 * time, []) for name, time in seconds.items()}
        results.rows[case.name] = Row(case, "cuda:tiled+matmul", 2 * 10**9, 8e-4, timings)
    return results


def printed(results):
    console = Console(file=io.StringIO(), width=200)
    for part in table.report(results):
        console.print(part)
    return console.file.getvalue().splitlines()


def test_the_summary_includes_losses_against_the_faster_baseline():
    cases = suite.expand(suite.all_layers()[:2], GPU, ["bf16"], ["contiguous"], ["train"])
    lines = [" ".join(line.split()) for line in printed(gpu_results(cases, [8, 0.5]))]
    assert "3x3, bf16 NCHW - - - - - 2.00x 0.50x 1/2 2.00x 80%" in lines
    assert any(
        line.endswith("1,000 500,000 500 0.50x 0.50x 2,000 80% cuda:tiled+matmul") for line in lines
    )


def test_the_whole_suite_fits_120_columns_and_text_stays_text():
    cases = suite.expand(suite.all_layers(), GPU, ["fp32"])
    results = gpu_results(cases, [1 + index % 40 for index in range(len(cases))])
    lines = printed(results)
    assert max(map(len, lines)) <= 120
    assert results.machine["device"] in lines[0]
    assert chart_png(results).startswith(b"\x89PNG")
