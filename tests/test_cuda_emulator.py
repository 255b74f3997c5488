"""The emulator finds the faults that it is there for, and the kernels pass it under sanitizers."""

import os
import random
import subprocess

import pytest
import torch
from programs import faults
from support import COMPILER, SMALL_GPU, TESTS, assert_matches_oracle, emulating, run_python

from fastdw import check
from fastdw.backends.cuda import tiles
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.emulator import Emulator, EmulatorFault
from fastdw.bench.samples import make_problem


def test_a_right_kernel_passes():
    assert torch.equal(faults.rotate("kNone"), torch.arange(64.0).roll(-1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kMissingBarrier", "depends on the threads' order"),
        ("kMissingReuseBarrier", "depends on the threads' order"),
        ("kReadPastTensor", "a read out of bounds in thread 63"),
        ("kWritePastTensor", "a write out of bounds in thread 63"),
        ("kWriteToInput", "a write out of bounds"),
        ("kPastSharedMemory", "a shared-memory access out of bounds"),
        ("kMisaligned", "a misaligned access"),
        ("kDivergentBarrier", "some threads miss a barrier"),
        ("kDivergentMatrixLoad", "some lanes miss a warp instruction"),
        ("kMissingWait", "depends on the threads' order"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    with pytest.raises(EmulatorFault, match=message):
        faults.rotate(fault)


def test_a_warpgroups_sums_are_nans_until_its_last_product_is_waited_for():
    assert torch.equal(faults.square("kNone"), torch.full((128,), 64.0))
    assert faults.square("kEarlySums").isnan().all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kMissingShow", "a panel was not shown"),
        ("kShownBeforeLanding", "a panel was not shown"),
        ("kShownAfterBarrier", "a panel was not shown"),
        ("kChangedPanel", "a panel changed during its product"),
    ],
)
def test_a_misused_panel_is_caught(fault, message):
    with pytest.raises(EmulatorFault, match=message):
        faults.square(fault)


@pytest.mark.parametrize(
    "change", [{"shared_bytes": 228 * 1024}, {"threads": 1024}, {"threads": 48}, {"blocks": 2**31}]
)
def test_a_launch_over_the_limits_is_refused(change):
    with pytest.raises(EmulatorFault, match="over the hardware's limits"):
        Emulator().load(faults.launch_of("kNone")._replace(**change))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FASTDW_DRAWS", 24))))
def test_any_tile_of_a_usual_layer(monkeypatch, seed):
    """The cheapest tile depends on the GPU and on the batch, so the others must be right too."""
    draw = random.Random(seed)
    taps = draw.choice([3, 3, 5, 7])
    problem = make_problem(
        (draw.randint(2, 4), draw.choice([24, 46, 72]), draw.randint(7, 21), draw.randint(7, 40)),
        taps,
        draw.choice([1, 2]),
        draw.choice([taps // 2, taps // 2, 0]),
        pointwise=draw.choice([0, 0, 0, 24, 70]),
        dtype=draw.choice([torch.float16, torch.float32]),
        channels_last=draw.random() < 0.4,
    )
    monkeypatch.setattr(
        tiles, "ranked", lambda options, _=0: draw.choice([*options] or [(0, None)])[1]
    )
    with emulating():
        assert_matches_oracle(problem)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("geometry", ["ragged, odd channels", "large filter", "separable, narrow"])
@pytest.mark.parametrize("gpu", [H100, SMALL_GPU._replace(shared_bytes=100 * 1024)])
def test_other_gpus(gpu, geometry, channels_last):
    with emulating(gpu):
        arguments = check.GEOMETRIES[geometry]
        assert_matches_oracle(make_problem(*arguments, channels_last=channels_last))


@pytest.mark.parametrize(
    ("geometry", "dtype"),
    [
        (((1, 67, 1, 9), (5, 7), (1, 3), 6, 2), torch.bfloat16),
        (((4, 40, 15, 18), 3, 2, 1), torch.float32),
    ],
)
def test_padding_rows_of_a_patch_that_is_wider_than_its_window(geometry, dtype):
    """With a stride, the backward reads more input columns than gradient columns."""
    with emulating():
        assert_matches_oracle(make_problem(*geometry, dtype=dtype))


@pytest.mark.parametrize("channels_last", [False, True])
def test_general_kernels_with_wide_offsets(monkeypatch, channels_last):
    monkeypatch.setattr("fastdw.backends.cuda.general.needs_wide_index", lambda _: True)
    with emulating():
        arguments = check.GEOMETRIES["multiplier"]
        assert_matches_oracle(make_problem(*arguments, channels_last=channels_last))


@pytest.fixture(scope="module")
def sanitized():
    """The environment of a Python that runs under AddressSanitizer."""
    libraries = [
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("the C++ compiler has no libasan.so")
    return {"LD_PRELOAD": ":".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def test_the_sanitizer_sees_a_read_that_bypasses_the_checks(sanitized):
    with pytest.raises(AssertionError, match="AddressSanitizer: heap-buffer-overflow"):
        run_python(TESTS / "programs" / "faults.py", "kUncheckedRead", **sanitized)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_every_kernel_passes_under_the_sanitizers(sanitized, layout):
    command = ["-m", "fastdw", "check", "--backend=cuda", "--dtype=bf16", f"--layout={layout}"]
    printed = run_python(*command, FASTDW_CUDA_EMULATE=1, **sanitized)
    cases = len(check.GEOMETRIES) + 1
    assert f"{cases} of {cases} cases match" in printed
    assert all(
        name in printed for name in ("cuda:tiled", "cuda:large", "cuda:general", "cuda:fused")
    )


def test_a_copy_of_part_of_a_piece_counts_as_reading_all_of_it():
    """As compute-sanitizer counts it. Here the last thread's float is half outside the tensor."""
    run = Emulator().load(faults.launch_of("kPartialCopy"))
    with pytest.raises(EmulatorFault, match="a read out of bounds in thread 63"):
        run((torch.zeros(127, dtype=torch.float16),), (torch.empty(64),))
