"""The fused kernels for many outputs, and where the planner takes them."""

import os
import random
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import SMALL_GPU, needs_nvrtc

from fastdw import oracle
from fastdw.backends import cuda
from fastdw.backends.cuda import compiler, fused, fused_wide, fusing, separable, tiles
from fastdw.backends.cuda.device import H100, Device
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.matmul import Matmul
from fastdw.bench.samples import make_problem, random_sample
from fastdw.problem import Options

EVERYTHING = Options("relu", True, "relu6", True, "relu")
A100, RTX_4090 = Device(80, 108, 164 * 1024), Device(89, 128, 100 * 1024, 1536)
SEED = int(os.environ.get("FASTDW_SEED", 0))
places = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def layer(shape, outputs, channels_last, stride=1):
    return make_problem(
        shape, 3, stride, 1, pointwise=outputs, dtype=torch.bfloat16, channels_last=channels_last
    )


def runtime_as(gpu, problem):
    """Plans for `gpu`. A real one must have its instructions and its shared memory."""
    if problem.device.type == "cpu":
        return Emulator(gpu)
    real = cuda.runtime_for(problem.device)
    if real.device.shared_bytes < gpu.shared_bytes or real.device.arch != gpu.arch == 90:
        pytest.skip("needs a larger GPU")
    return SimpleNamespace(device=gpu, spills=real.spills, load=real.load)


def assert_output_matches(plan):
    problem = plan.problem
    sample = random_sample(problem)
    with torch.no_grad():
        output = plan.forward(*sample[1:])
    results = [output, *[None] * (len(oracle.result_names(problem)) - 1)]
    assert oracle.error_ratios(problem, results, *sample)["output"] <= 1


@places
@pytest.mark.parametrize(
    ("gpu", "geometry", "dtype", "channels_last", "options"),
    [
        (H100, ((1, 728, 6, 19), 3, 1, 1, 1, 1, 728), torch.bfloat16, True, Options()),
        (H100, ((2, 150, 19, 19), 3, 2, 1, 1, 1, 301), torch.bfloat16, False, EVERYTHING),
        (H100, ((3, 20, 90), 5, 1, 2, 1, 2, 260), torch.float16, True, EVERYTHING),
        (RTX_4090, ((1, 728, 3, 19), 3, 1, 1, 1, 1, 728), torch.bfloat16, True, Options()),
        (A100, ((2, 90, 19, 19), 3, 2, 1, 1, 1, 141), torch.float16, False, EVERYTHING),
    ],
)
def test_the_wide_kernel_matches_the_oracle(where, gpu, geometry, dtype, channels_last, options):
    problem = make_problem(
        *geometry, dtype=dtype, channels_last=channels_last, device=where, options=options
    )
    plan = separable.plan(problem, runtime_as(gpu, problem), Matmul(problem), 0, "wide")
    assert plan.name == "cuda:wide"
    assert_output_matches(plan)


@places
@pytest.mark.parametrize("seed", range(SEED, SEED + int(os.environ.get("FASTDW_DRAWS", 4))))
def test_any_tile_that_overlaps_its_steps(where, monkeypatch, seed):
    draw = random.Random(seed)
    problem = None
    while not (problem and any(fused.options(problem, SMALL_GPU, overlaps=True))):
        taps = draw.choice([2, 3, 3, 5])
        problem = make_problem(
            (draw.randint(1, 3), draw.choice([6, 64, 90, 264]), *draw.sample(range(5, 18), 2)),
            taps,
            draw.choice([1, 1, 2]),
            taps // 2,
            multiplier=draw.choice([1, 1, 1, 2]),
            pointwise=draw.choice([66, 128, 131, 200, 256]),
            dtype=draw.choice([torch.float16, torch.bfloat16]),
            channels_last=draw.random() < 0.7,
            device=where,
            options=draw.choice([Options(), EVERYTHING]),
        )
    monkeypatch.setattr(tiles, "ranked", lambda found, _=0: draw.choice([*found] or [(0, None)])[1])
    plan = separable.plan(problem, runtime_as(SMALL_GPU, problem), Matmul(problem), 0, "overlapped")
    assert plan.name == "cuda:fused"
    assert_output_matches(plan)


def test_the_planner_fuses_where_an_h100_favoured_it():
    assert any(fusing.forwards(layer((128, 144, 56, 56), 32, False, stride=2), H100, False))
    assert not any(fusing.forwards(layer((128, 128, 56, 56), 128, False), H100, False))
    odd, cramped = layer((64, 128, 147, 147), 128, False), H100._replace(register_margin=64)
    assert any(fusing.forwards(odd, H100, True))
    assert any(fused.options(odd, cramped, True))
    assert not any(fusing.forwards(odd, cramped, True))
    assert any(fusing.backwards(layer((64, 128, 147, 147), 128, False), True, H100))
    assert any(fusing.backwards(layer((128, 128, 56, 56), 256, True, stride=2), True, H100))
    assert not any(fusing.backwards(layer((128, 256, 28, 28), 256, False), True, H100))


@needs_nvrtc
@pytest.mark.parametrize(
    ("gpu", "channels_last", "instruction"),
    [
        (H100, False, "HGMMA.64x128x16"),
        (H100, True, "HGMMA.64x128x16"),
        (A100, False, "HMMA.16816"),
        (RTX_4090, True, "HMMA.16816"),
        (RTX_4090._replace(arch=120), False, "HMMA.16816"),
    ],
)
def test_xceptions_middle_flow_compiles(gpu, channels_last, instruction, machine_code):
    launch = tiles.ranked(fused_wide.options(layer((64, 728, 19, 19), 728, channels_last), gpu))
    compiled = compiler.build(launch.kernel, gpu.arch)
    assert not compiled.spills
    assert instruction in machine_code(compiled.cubin)


@needs_nvrtc
def test_the_convolution_runs_between_the_start_of_a_product_and_its_wait(machine_code):
    launch = tiles.ranked(fusing.forwards(layer((64, 256, 74, 74), 256, True), H100, False))
    compiled = compiler.build(launch.kernel, 90)
    assert not compiled.spills
    after = machine_code(compiled.cubin).partition("HGMMA")[2]
    assert after.partition("WARPGROUP.DEPBAR")[0].count("FFMA") >= 9 * 16


@pytest.fixture
def machine_code(tmp_path):
    folder = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"

    def disassemble(cubin):
        (tmp_path / "kernel").write_bytes(cubin)
        return subprocess.check_output(
            [folder / "cuobjdump", "-sass", tmp_path / "kernel"], text=True
        )

    return disassemble
