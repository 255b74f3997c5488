"""The benchmark's block rows compare like with like."""

import pytest
import torch
from test_cli import command, saved  # noqa: F401

from fastdw.bench import blocks, suite
from fastdw.bench.contenders import OURS, TORCH
from fastdw.bench.samples import LAYOUTS, random_sample

CPU = torch.device("cpu")
TINY = "bench --device cpu --shape 2x8x6x6 --row-seconds 0.001"


def small_case(name, mode="train", dtype="fp32", layout="channels_last"):
    pointwise = 0 if blocks.KINDS[name].convolution == blocks.DEPTHWISE else 12
    layer = suite.Layer(
        name, "", 4, 8, (17, 16), (3, 3), (1, 1), (1, 1), (1, 1), 1, False, pointwise
    )
    return suite.Case(layer, dtype, layout, mode)


@pytest.mark.parametrize("mode", suite.PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", blocks.KINDS)
def test_the_contenders_compute_the_same(name, layout, mode):
    case = small_case(name, mode, layout=layout)
    sample, results = random_sample(case.problem(CPU), False), {}
    for contender, module in blocks.contenders(case, case.problem(CPU), False, False).items():
        assert module.training == (mode == "train")
        output = module(sample.input)
        leaves = [sample.input, *module.parameters()]
        results[contender] = [output, *torch.autograd.grad(output, leaves, sample.grad_output)]
    for contender, found in results.items():
        shared = len(found) if contender == OURS else 2  # The plain layer has other parameters.
        torch.testing.assert_close(found[:shared], results[TORCH][:shared], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [("bn-act", 2, 3), ("xception-unit", 2.5, 3.5), ("mobilenet-pair", 1, 3), ("acnet", 1, 4)],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_saved_memory_in_inputs(name, ours, theirs, dtype):
    case = small_case(name, dtype=dtype)
    problem = case.problem(CPU)
    input = random_sample(problem, False).input
    found = {
        contender: blocks.saved_bytes(blocks.under_autocast(module, problem), module, input)
        / input.nbytes
        for contender, module in blocks.contenders(case, problem, False, False).items()
    }
    assert found == pytest.approx({OURS: ours, TORCH: theirs}, abs=0.1)


def test_each_kind_has_its_usual_layers():
    layers = suite.layers_for(CPU)
    counts = [len(blocks.layers_of(name, layers, CPU, False, False)) for name in blocks.KINDS]
    assert counts == [19, 10, 6, 19, 2, 19, 2]


def test_blocks_are_timed_saved_and_resumed(command):  # noqa: F811
    line = f"{TINY} --block --layout channels_last --skip-compiled --resume"
    assert command(f"{line} --pass train")[0] == 0
    status, out, err = command(line)
    assert status == 0 and "[3/3]" in err
    assert all(word in out for word in ("bn-act, fp32", "acnet, fp32", "plain", "saved"))
    for row in saved()["rows"]:
        timings = row["timings"]
        assert row["baseline"] == TORCH
        assert ("plain" in timings) == (row["case"]["layer"]["group"] == "do-conv")
        assert (timings[OURS]["saved_bytes"] > 0) == (row["case"]["mode"] == "train")


def test_a_block_is_timed_against_torch_compile(command):  # noqa: F811
    status, out, _ = command(f"{TINY} --block bn-act --layout channels_last --pass forward")
    assert status == 0
    (row,) = saved()["rows"]
    timings = row["timings"]
    assert f"{timings['compiled']['seconds'] / timings[OURS]['seconds']:.2f}x" in out


def test_a_block_that_does_not_fit_the_layer_is_refused(command):  # noqa: F811
    status, _, err = command(f"{TINY} --block xception-unit")
    assert status == 2
    assert "--block xception-unit needs a 2-D layer with --pointwise" in err
