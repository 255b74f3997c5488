"""Random geometry, layout, dtype, views and gradient masks, against the oracle.

FASTDW_DRAWS sets the number of draws, for a longer run.
"""

import os

import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import DTYPES, is_emulated, is_interpreted

from fastdw import oracle
from fastdw.bench.samples import make_problem, public_function, random_sample
from fastdw.check import allows_tf32


def draw_problem(random, device):
    dims = random.choice([1, 2, 2, 2])
    kernel, stride, dilation, padding, size = [], [], [], [], []
    for _ in range(dims):
        taps = random.choice([1, 2, 3, 3, 3, 4, 5, 5, 7, 7, 9, 13] + [31, 70] * (dims == 1))
        step = random.choice([1, 1, 1, 1, 2, 3])
        span = (taps - 1) * step + 1
        sides = [random.randint(0, span + 1) for _ in range(2)]
        sides = random.choice([[span // 2] * 2, [span // 2] * 2, [0, 0], sides])
        extra = random.randint(0, random.choice([3, 12, 40] if dims == 2 else [9, 60, 900]))
        kernel.append(taps)
        dilation.append(step)
        stride.append(random.choice([1, 1, 1, 1, 2, 2, 2, 3, 4, 5]))
        padding.append(tuple(sides))
        size.append(max(span - sum(sides), 1) + extra)
    channels = random.choice([random.randint(1, 9), random.randint(10, 70), 8, 16, 48])
    return make_problem(
        (random.randint(1, 5), channels, *size),
        kernel,
        stride,
        padding,
        dilation,
        multiplier=random.choice([1, 1, 1, 1, 1, 2, 3, 4]),
        pointwise=random.choice([0, 0, 0, 0, random.randint(1, 40), random.randint(41, 270)]),
        dtype=random.choice(list(DTYPES.values())),
        channels_last=random.random() < 0.5,
        device=device,
    )


def draw_view(random, tensor):
    """The same values somewhere else in memory, with NaNs around them."""
    kind = random.choice(["same", "same", "same", "offset", "slice", "stepped", "permuted"])
    if kind == "same":
        return tensor.detach()
    shape = list(tensor.shape)
    if kind == "offset":
        storage = tensor.new_full([tensor.numel() + 2], torch.nan)
        view = storage.as_strided(shape, tensor.stride(), 1)
    elif kind == "permuted":
        order = random.sample(range(len(shape)), len(shape))
        view = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
    else:
        dim, step = random.randrange(len(shape)), 2 if kind == "stepped" else 1
        size, shape[dim] = shape[dim], shape[dim] * step + 3
        wider = tensor.new_full(shape, torch.nan)
        view = wider[(slice(None),) * dim + (slice(1, 1 + size * step, step),)]
    return view.copy_(tensor.detach())


def test_every_draw_matches_the_oracle(device):
    draws = 3 if is_interpreted(device) else 25 if is_emulated(device) else 300

    @seed(int(os.environ.get("FASTDW_SEED", 0)))
    @settings(max_examples=int(os.environ.get("FASTDW_DRAWS", draws)))
    @given(st.randoms(use_true_random=True))
    def check(random):
        problem = draw_problem(random, device)
        dense = random_sample(problem, bias=random.random() < 0.7, seed=random.randrange(1000))
        sample = dense._make(
            (
                draw_view(random, dense.grad_output),
                draw_view(random, dense.input),
                tuple(draw_view(random, weight) for weight in dense.weights),
                None if dense.bias is None else draw_view(random, dense.bias),
            )
        )
        wanted = [leaf for leaf in sample.leaves if random.random() < 0.8] or [sample.input]
        for leaf in wanted:
            leaf.requires_grad_()
        output = public_function(problem, sample)(sample.input)
        output.backward(sample.grad_output)

        bias_grad = None if sample.bias is None else sample.bias.grad
        results = [output, sample.input.grad, *(w.grad for w in sample.weights), bias_grad]
        ratios = oracle.error_ratios(problem, results, *dense, tf32=allows_tf32(problem))
        assert len(ratios) == 1 + len(wanted)
        assert max(ratios.values()) <= 1, (ratios, problem)

    check()
