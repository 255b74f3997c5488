"""What the planner picks, without compiling or running it."""

from itertools import product

import pytest
import torch
from support import DTYPES

from fastdw.backends.cuda import fused, fused_backward, general, planner, structs, tiled, tiles
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.runtime import unspilled
from fastdw.bench.samples import make_problem
from fastdw.bench.suite import all_layers

BOTH = tiled.Needs(True, True, True)
HALVES = tiled.Needs(True, False, False), tiled.Needs(False, True, True)
layouts = pytest.mark.parametrize("channels_last", [False, True])


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_suite_gets_the_tuned_kernels(dtype, channels_last):
    for layer in all_layers():
        problem = layer.problem()._replace(dtype=DTYPES[dtype], channels_last=channels_last)
        passes = [None, BOTH] if problem.multiplier == 1 else [None, *HALVES]
        launches = [planner.choose(problem.depthwise, needs, H100) for needs in passes]
        if layer.group == "separable-narrow":
            launches.append(tiles.ranked(fused.options(problem, H100)))
            assert dtype == "fp32" or any(fused_backward.options(problem, True, H100)), layer
        assert all(launches), layer
        assert min(launch.blocks for launch in launches) >= 0.7 * H100.processors, layer


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_filter_size_falls_to_the_general_kernels(dtype, channels_last):
    squares = [((8, 24, side, side), taps) for side in (14, 56, 200) for taps in range(9, 52, 6)]
    lines = [((batch, 24, 1000), taps) for batch in (1, 8) for taps in (2, 31, 50, 64, 127)]
    for shape, taps in [*squares, *lines]:
        problem = make_problem(
            shape, taps, 1, taps // 2, dtype=DTYPES[dtype], channels_last=channels_last
        )
        assert planner.choose(problem, None, H100), problem
        assert planner.choose(problem, BOTH, H100), problem


@layouts
@pytest.mark.parametrize("shared_kib", [100, 228])
def test_every_filter_up_to_7x7_is_tiled(channels_last, shared_kib):
    gpu = H100._replace(shared_bytes=shared_kib * 1024)
    for height, width, stride, dtype in product(range(1, 8), range(1, 8), (1, 2), ("bf16", "fp32")):
        problem = make_problem(
            (32, 46, 33, 40),
            (height, width),
            stride,
            (height // 2, width // 2),
            dtype=DTYPES[dtype],
            channels_last=channels_last,
        )
        assert any(tiled.options(problem, None, gpu)), problem
        assert any(tiled.options(problem, BOTH, gpu)), problem


@layouts
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 256, length) for length in range(4096, 100, -80)],
        [(4, 512, length) for length in range(1, 51)],
        [(batch, 96, 56, 56) for batch in range(1, 51)],
        [(2, 64, 100 + 3 * i, 300 - 2 * i) for i in range(50)],
    ],
    ids=["long", "short", "batch", "image"],
)
def test_fifty_sizes_need_a_handful_of_kernels(shapes, channels_last):
    problems = [
        make_problem(shape, 3, padding=1, dtype=torch.bfloat16, channels_last=channels_last)
        for shape in shapes
    ]
    for needs in (None, BOTH):
        kernels = {planner.choose(problem, needs, H100).kernel for problem in problems}
        assert len(kernels) <= 6


@layouts
@pytest.mark.parametrize(("taps", "most"), [(7, 5), (13, 20)])
def test_images_of_changing_size_share_their_kernels(taps, most, channels_last):
    problems = [
        make_problem(
            (2, 192, 90 + i, 190 - i * 7 % 50), taps, 1, taps // 2,
            dtype=torch.bfloat16, channels_last=channels_last,
        )
        for i in range(40)
    ]  # fmt: skip
    for needs in (None, BOTH):
        assert len({planner.choose(problem, needs, H100).kernel for problem in problems}) <= most


@layouts
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (13, 1), (13, 2)])
def test_workspace_grows_no_faster_than_the_data(kernel, stride, channels_last):
    def parts(shape):
        problem = make_problem(shape, kernel, stride, 1, channels_last=channels_last)
        return (planner.choose(problem, BOTH, H100) or general.weight_gradient(problem, H100)).parts

    usual = parts((128, 96, 56, 56))
    assert max(parts((1280, 96, 56, 56)), parts((128, 96, 177, 177))) <= 10 * usual


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype"),
    [
        ((16, 64, 512, 512), 3, "fp32"),
        ((64, 8, 512, 512), (3, 1), "fp32"),
        ((4, 32, 300, 640), 3, "bf16"),
        ((8, 1536, 2048), 4, "bf16"),
    ],
)
def test_a_channels_first_forward_takes_whole_rows(shape, kernel, dtype):
    launch = planner.choose(make_problem(shape, kernel, dtype=DTYPES[dtype]), None, H100)
    assert launch.params.tiling.tiles_across.value == 1


def test_a_kernel_that_spills_is_planned_again():
    problem = make_problem((128, 96, 56, 56), 3, padding=1, dtype=torch.bfloat16)
    first = planner.choose(problem, None, H100).kernel

    class Runtime:
        device = H100

        def spills(self, kernel):
            return kernel == first

    assert unspilled(lambda gpu: planner.choose(problem, None, gpu), Runtime()).kernel != first
    Runtime.spills = lambda self, kernel: True
    assert unspilled(lambda gpu: planner.choose(problem, None, gpu), Runtime()) is None


@pytest.mark.parametrize("value", [1, 2, 3, 7, 64, 641, 65537, 2**26 - 1, 2**30 + 1])
def test_divisors(value):
    _, magic, shift = structs.divisor(value)
    assert magic < 2**32
    last = (2**31 - 1) // value * value
    for number in (0, 1, value - 1, value, last - 1, last, 2**31 - 1):
        assert ((number * magic >> 32) + number) % 2**32 >> shift == number // value
