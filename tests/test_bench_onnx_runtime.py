"""ONNX Runtime as a column of the benchmark."""

import io

import pytest
import torch
from rich.console import Console

from fastdw import oracle
from fastdw.bench import measure, onnx_runtime, table
from fastdw.bench.floor import Ceilings
from fastdw.bench.results import Results
from fastdw.bench.samples import make_problem, random_sample
from fastdw.bench.suite import Case, Layer

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

CEILINGS = Ceilings([(1, 1e10)], 1e10, {"fp32": 1e10, "bf16": 1e10}, 1e-6)
LAYER = Layer("custom", "tiny", 1, 8, [9, 9], [3, 3], [1, 1], [1, 1], [1, 1], 1, False)


def measured(dtype, mode):
    case = Case(LAYER, dtype, "contiguous", mode)
    return measure.measure(case, torch.device("cpu"), CEILINGS, "function", 1e-3)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        ((2, 16, 9, 11), (3, 5), (2, 1), ((1, 0), (2, 3)), (1, 2), 2),
        ((1, 24, 30), 4, 1, "causal"),
        ((1, 16, 8, 8), 3, 1, 1, 1, 1, 24),
    ],
)
def test_it_computes_the_same_layer_in_the_same_layout(layer, channels_last):
    problem = make_problem(*layer, channels_last=channels_last)
    sample = random_sample(problem)
    output = torch.from_numpy(onnx_runtime.step(problem, sample)()[0])
    expected = oracle.exact(problem, *sample)[0].float()
    in_memory = expected.movedim(1, -1) if channels_last else expected
    torch.testing.assert_close(output.flatten(), in_memory.flatten())


def test_it_is_a_column_and_never_the_baseline():
    row = measured("fp32", "forward")
    assert (list(row.timings), row.baseline) == (["torch", "fastdw", "ort"], "torch")
    settings = {"device": "cpu", "backend": None, "interface": "function"}
    results = Results({"device": "a CPU"}, {"fastdw": "1", "torch": "2"}, settings)
    results.rows[row.case.name] = row
    console = Console(file=io.StringIO(), width=120)
    console.print(*table.report(results))
    text = console.file.getvalue()
    assert "over ort" in text
    assert f"{row.speedup_over('ort'):.2f}x" in text


def test_it_is_left_out_where_it_cannot_run(monkeypatch):
    assert "ort" not in measured("fp32", "train").timings
    assert "ort" not in measured("bf16", "forward").timings
    monkeypatch.setattr(onnx_runtime, "find_spec", lambda name: None)
    assert "ort" not in measured("fp32", "forward").timings
