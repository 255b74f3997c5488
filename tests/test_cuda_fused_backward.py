"""The fused separable backward, on every kind of tile that its planner offers."""

import os
import random
from functools import partial

import pytest
import torch
from support import SMALL_GPU, assert_matches_oracle

from fastdw import oracle
from fastdw.backends import cuda
from fastdw.backends.cuda import fused_backward, fusing, tiles, transpose
from fastdw.backends.cuda.depthwise import Depthwise
from fastdw.bench.samples import forward_backward, make_problem, public_function, random_sample
from fastdw.problem import Options

SEED = int(os.environ.get("FASTDW_SEED", 0))


@pytest.fixture
def where(cuda_device, monkeypatch):
    monkeypatch.setattr(Depthwise, "backward", None)  # Two steps must not pass for one.
    monkeypatch.setattr(fusing, "BACKWARD_LIMIT", {False: 256, True: 256})
    return cuda_device


@pytest.mark.parametrize("seed", range(SEED, SEED + int(os.environ.get("FASTDW_DRAWS", 10))))
def test_any_tile(where, monkeypatch, seed):
    draw = random.Random(seed)
    options = partial(fused_backward.options, overlaps=seed % 3 == 2)
    problem = None
    while not (problem and any(options(problem, True, SMALL_GPU))):
        taps = draw.choice([1, 2, 3, 3, 3, 5])
        size = [draw.randint(taps, 30) for _ in range(draw.choice([1, 2, 2, 2]))]
        problem = make_problem(
            (draw.randint(1, 4), draw.choice([3, 16, 30, 46, 64, 100]), *size),
            taps,
            draw.choice([1, 1, 2]),
            [(draw.choice([taps // 2, 0]), draw.randint(0, taps)) for _ in size],
            draw.choice([1, 1, 1, 2]) if min(size) >= 2 * taps else 1,
            pointwise=draw.choice([2, 24, 38, 64, 100, 128, 256]),
            dtype=draw.choice([torch.float16, torch.bfloat16]),
            channels_last=draw.random() < 0.5,
            device=where,
            options=Options(draw.choice([None, None, "relu", "gelu"])),
        )
    monkeypatch.setattr(fused_backward, "options", options)
    monkeypatch.setattr(tiles, "ranked", lambda found, _=0: draw.choice([*found] or [(0, None)])[1])
    assert_matches_oracle(problem)


def test_an_input_that_no_output_reads_may_be_a_nan(where):
    problem = make_problem(
        (2, 16, 10, 12), 3, 2, 0, pointwise=24, dtype=torch.float16, device=where
    )
    sample = random_sample(problem)
    with torch.no_grad():
        sample.input[:, :, -1] = sample.input[..., -1] = torch.nan
    results = forward_backward(public_function(problem, sample), sample)
    clean = sample._replace(input=sample.input.nan_to_num())
    assert max(oracle.error_ratios(problem, results, *clean).values()) <= 1


@pytest.mark.parametrize(
    "shape", [(3, 24, 361), (2, 361, 24), (1, 130, 257), (5, 1, 7), (2, 64, 256)]
)
def test_transpose(where, shape):
    source = torch.randn(shape, device=where).half()
    result = torch.empty_like(source)
    run = cuda.runtime_for(source.device).load(transpose.launch(source.dtype, *shape))
    run((source,), (result,))
    assert torch.equal(result.flatten(), source.mT.flatten())
