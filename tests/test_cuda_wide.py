"""The fused forward for many outputs, which only a timed search picks."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import needs_nvrtc

from fastdw import oracle
from fastdw.backends import cuda
from fastdw.backends.cuda import compiler, fused_wide, separable, tiles
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.matmul import Matmul
from fastdw.bench.samples import make_problem, random_sample
from fastdw.problem import Options

EVERYTHING = Options("relu", True, "relu6", True, "relu")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("geometry", "dtype", "channels_last", "options"),
    [
        (((1, 728, 6, 19), 3, 1, 1, 1, 1, 728), torch.bfloat16, True, Options()),
        (((2, 150, 19, 19), 3, 2, 1, 1, 1, 301), torch.bfloat16, False, EVERYTHING),
        (((3, 20, 90), 5, 1, 2, 1, 2, 260), torch.float16, True, EVERYTHING),
    ],
)
def test_it_matches_the_oracle(where, geometry, dtype, channels_last, options):
    problem = make_problem(
        *geometry, dtype=dtype, channels_last=channels_last, device=where, options=options
    )
    runtime = Emulator() if where == "cpu" else cuda.runtime_for(problem.device)
    if runtime.device.arch != 90:
        pytest.skip("needs a Hopper GPU")
    plan, sample = (
        separable.plan(problem, runtime, Matmul(problem), 0, wide=True),
        random_sample(problem),
    )
    assert plan.name == "cuda:wide"
    with torch.no_grad():
        output = plan.forward(*sample[1:])
    results = [output, *[None] * (len(oracle.result_names(problem)) - 1)]
    assert oracle.error_ratios(problem, results, *sample)["output"] <= 1


@needs_nvrtc
@pytest.mark.parametrize("channels_last", [False, True])
def test_xceptions_middle_flow_compiles_to_wgmma(channels_last, machine_code):
    problem = make_problem(
        (64, 728, 19, 19), 3, 1, 1, pointwise=728, dtype=torch.bfloat16, channels_last=channels_last
    )
    compiled = compiler.build(tiles.ranked(fused_wide.options(problem, H100)).kernel, 90)
    assert not compiled.spills
    assert "HGMMA.64x128x16" in machine_code(compiled.cubin)


@pytest.fixture
def machine_code(tmp_path):
    folder = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"

    def disassemble(cubin):
        (tmp_path / "kernel").write_bytes(cubin)
        return subprocess.check_output(
            [folder / "cuobjdump", "-sass", tmp_path / "kernel"], text=True
        )

    return disassemble
