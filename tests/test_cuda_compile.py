"""The kernels compile with NVRTC, into the code that their designs intend."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import TESTS, needs_nvrtc, run_python

from fastdw.backends.cuda import compiler, general, planner, structs
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.runtime import unspilled
from fastdw.bench.samples import make_problem
from fastdw.errors import BackendError

pytestmark = needs_nvrtc
# Fused with stride 2; then 7x7, a large filter, small planes and 1-D.
LAYERS = [
    "128x144x56x56 k3 s2 >32",
    "128x96x56x56 k7",
    "64x160x28x28",
    "128x960x7x7",
    "8x1536x2048",
]


def compiled_code(layers, *options):
    pytest.importorskip("triton")
    script = TESTS.parent / "benchmarks" / "compiled_code.py"
    return run_python(script, *[f"--layer={layer}" for layer in layers], *options)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_sm_90_has_no_spills_wide_copies_and_matrix_instructions(dtype):
    printed = compiled_code(LAYERS if dtype == "bf16" else LAYERS[::2], f"--dtype={dtype}")
    kernels = re.findall(r"^  (\w+) .* (\d+) B spilled(.*)$", printed, re.MULTILINE)
    assert {"separable_forward", "large_forward", "large_backward"} <= {k[0] for k in kernels}
    for name, spilled, rest in kernels:
        assert spilled == "0"
        assert "16 B loads" in rest or not name.startswith(("tiled", "separable"))
        banded = name.startswith("large") and dtype != "fp32"
        assert ("MMA" in rest) == (banded or name.startswith("separable"))


@pytest.mark.parametrize(("arch", "dtype"), [(80, "bf16"), (89, "fp16"), (120, "fp32")])
def test_other_architectures(arch, dtype):
    printed = compiled_code(LAYERS[:3:2], f"--arch={arch}", f"--dtype={dtype}")
    assert "large_backward" in printed
    assert "HMMA" in printed


def test_16_bit_forwards_fit_the_slots_of_the_memory_limit():
    printed = compiled_code(["128x576x14x14 k3 s2", "128x960x7x7", "128x240x28x28 k5"])
    slots = re.findall(r"_forward.* ([\d.]+) slots", printed)
    assert len(slots) == 6
    assert max(map(float, slots)) < 45


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(7, 2, 1), (7, 4, 1), (3, 1, 5)])
def test_wide_windows_are_unrolled_into_registers(taps, stride, dilation, channels_last):
    problem = make_problem(
        (64, 64, 56, 56),
        taps,
        stride,
        3,
        dilation,
        dtype=torch.bfloat16,
        channels_last=channels_last,
    )
    runtime = SimpleNamespace(device=H100, spills=lambda kernel: compiler.build(kernel, 90).spills)
    assert unspilled(partial(planner.choose, problem, None), runtime)


def test_spills_are_reported():
    kernel = general.convolution(make_problem((1, 4, 20, 20), 15), False).kernel
    assert not compiler.build(kernel, 90).spills
    assert compiler.build(kernel._replace(registers=24), 90).spills


def test_a_struct_that_differs_from_pythons_does_not_compile(monkeypatch):
    kernel = general.finish(make_problem((1, 4, 9, 9), 3), 1).kernel
    fields = dict(reversed(structs.FinishParams.__annotations__.items()))
    monkeypatch.setattr(structs.FinishParams, "__annotations__", fields)
    with pytest.raises(BackendError, match="could not compile fastdw_finish_gradients"):
        compiler.build(kernel, 90)
