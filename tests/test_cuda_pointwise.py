"""The pointwise step of a separable problem that is not fused."""

from types import SimpleNamespace

import pytest
import torch
from support import assert_matches_oracle

from fastdw.backends.cuda import pointwise
from fastdw.backends.matmul import RaggedMatmul, gpu_pointwise
from fastdw.bench.samples import make_problem, random_sample


def layer(shape, outputs, **more):
    return make_problem(shape, 3, 1, 1, pointwise=outputs, dtype=torch.bfloat16, **more)


@pytest.mark.parametrize("shape", [(2, 24, 7, 9), (3, 16, 45)])
def test_a_product_between_transposes(cuda_device, monkeypatch, shape):
    monkeypatch.setattr(pointwise, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(pointwise, "LEAST_PIXELS", 1)
    problem = layer(shape, 264, device=cuda_device)
    assert pointwise.plans(problem, SimpleNamespace(), True)[0].name == "transposed"
    assert_matches_oracle(problem)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((64, 728, 37, 37), "transposed"),
        ((64, 728, 36, 36), "torch"),
        ((64, 728, 19, 19), "torch"),
        ((64, 128, 147, 147), "torch"),
    ],
)
def test_only_large_odd_planes_of_many_channels_are_transposed(shape, name):
    names = [
        plan.name for plan in pointwise.plans(layer(shape, shape[1]), SimpleNamespace(), False)
    ]
    assert names[0] == name
    assert "transposed" in names


@pytest.mark.parametrize("has_bias", [False, True])
def test_ragged_rows_give_the_same_product(has_bias):
    problem = layer((2, 24, 5, 5), 40, channels_last=True)
    ragged, plain = (gpu_pointwise(problem, forced) for forced in (False, True))
    assert type(ragged) is RaggedMatmul
    _, input, weights, bias = random_sample(problem, has_bias)
    results = (plan.forward(input, weights[1:], bias) for plan in (ragged, plain))
    torch.testing.assert_close(*results)
