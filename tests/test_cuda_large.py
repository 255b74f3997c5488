"""The large-filter kernels, on every kind of tile that their planner offers."""

import os
import random

import pytest
import torch
from support import DTYPES, assert_matches_oracle

from fastdw import dispatch, oracle
from fastdw.backends.cuda import large, planner, tiles
from fastdw.bench.samples import forward_backward, make_problem, public_function, random_sample
from fastdw.problem import Options

SEED = int(os.environ.get("FASTDW_SEED", 0))


@pytest.fixture
def where(cuda_device, monkeypatch):
    monkeypatch.setattr(planner, "_families", lambda _: (large,))
    return cuda_device


@pytest.mark.parametrize("seed", range(SEED, SEED + int(os.environ.get("FASTDW_DRAWS", 14))))
def test_any_tile(where, monkeypatch, seed):
    draw = random.Random(seed)
    if draw.random() < 0.2:
        size, taps = [draw.randint(1, 600)], [draw.choice([2, 31, 64, 127])]
    else:
        size = [draw.choice([draw.randint(1, 20), draw.randint(1, 75)]) for _ in range(2)]
        size = draw.choice([size, size[:1] * 2])
        taps = [draw.choice([1, 3, 6, 7, 9, 13, 21]) for _ in range(2)]
    dilation = [draw.choice([1, 1, 1, 2, 3]) if n < 10 else 1 for n in taps]
    padding = []
    for length, count, apart in zip(size, taps, dilation, strict=True):
        reach = (count - 1) * apart
        before = draw.choice([reach // 2, draw.randint(0, reach)])
        after = draw.choice([reach - before, draw.randint(0, reach)])
        padding.append((before, max(after, reach + 1 - length - before)))
    problem = make_problem(
        (draw.choice([1, 2, 5]), draw.choice([1, 3, 4, 6, 8, 18]), *size),
        taps,
        1,
        padding,
        dilation,
        dtype=DTYPES[draw.choice(list(DTYPES))],
        channels_last=draw.random() < 0.5,
        device=where,
        options=Options(activation=draw.choice([None, None, "relu", "silu"])),
    )
    monkeypatch.setattr(tiles, "ranked", lambda found, _: draw.choice([*found] or [(0, None)])[1])
    assert_matches_oracle(problem, random_sample(problem, bias=draw.random() < 0.6))
    assert dispatch.plan(problem).name == "cuda:large"


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_nan_or_inf_reaches_only_its_own_windows(where, dtype, channels_last):
    problem = make_problem(
        (2, 4, 19, 70), 9, 1, 3, dtype=DTYPES[dtype], channels_last=channels_last, device=where
    )
    sample = random_sample(problem)
    with torch.no_grad():
        sample.input[0, 0, 0, 1], sample.input[1, 2, 17, 40] = torch.nan, torch.inf
        sample.grad_output[1, 3, 5, 66] = -torch.inf
    results = forward_backward(public_function(problem, sample), sample)
    expected = oracle.exact(problem, *sample)
    # The Inf in the output gradient also meets the padding, where 0 x Inf is up to the backend.
    for result, truth in zip(results[:2], expected, strict=False):
        torch.testing.assert_close(result.double(), truth, equal_nan=True, rtol=2e-3, atol=2e-3)
    assert not results[2][:3].isfinite().all()
    torch.testing.assert_close(
        results[2][:3].double(), expected[2][:3], equal_nan=True, rtol=2e-3, atol=1e-2
    )


@pytest.mark.parametrize("needed", [0, 1, 2], ids=["input", "weight", "bias"])
def test_each_gradient_alone(where, needed):
    problem = make_problem((3, 8, 12, 11), 9, 1, 4, dtype=torch.float16, device=where)
    sample = random_sample(problem)
    for index, leaf in enumerate(sample.leaves):
        leaf.requires_grad_(index == needed)
    public_function(problem, sample)(sample.input).backward(sample.grad_output)
    results = [None, *(leaf.grad for leaf in sample.leaves)]
    (ratio,) = oracle.error_ratios(problem, results, *sample).values()
    assert ratio <= 1
