"""The timed search: when it runs, what it picks, and what it remembers."""

import threading
from functools import partial

import pytest
import torch
from support import HAS_GPU, assert_matches_oracle, run_python

import fastdw
from fastdw import cli, dispatch
from fastdw.backends import measuring, reference
from fastdw.backends.cuda import ahead, large, planner, search, tiled, tiles
from fastdw.backends.cuda.candidates import candidates
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.emulator import Emulator
from fastdw.bench.samples import make_problem, random_sample

PROBLEM = make_problem((2, 4, 6, 6), 3)


class Clock:
    """Stands in for a GPU. Each plan says how long it takes."""

    def __init__(self, monkeypatch, tmp_path):
        self.ran, self.capturing, self.timed = [], False, 0
        self.byte_seconds = 0
        monkeypatch.setenv("FASTDW_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(search, "_setting", lambda _: "a GPU")
        monkeypatch.setattr(search, "_is_capturing", lambda _: self.capturing)
        monkeypatch.setattr(search, "gpu_seconds", self.seconds)
        monkeypatch.setattr(search, "_copy_seconds", lambda _, moved: moved * self.byte_seconds)
        monkeypatch.setattr(search, "monotonic", lambda: self.timed)
        monkeypatch.setattr(search, "_spent", dict.fromkeys(search._spent, 0.0))

    def seconds(self, device, call):
        call()
        self.timed += 1
        if isinstance(outcome := self.ran[-1][1], Exception):
            raise outcome
        return outcome

    def run(self, name, seconds, *_):
        self.ran.append((name, seconds))
        return torch.tensor([torch.nan, 2.0 if name == "wrong" else 1.0])

    def plan(self, **times):
        def make(name):
            plan = reference.Convolution(PROBLEM, groups=4)
            plan.name = name
            for step, seconds in zip(("forward", "backward"), times[name], strict=True):
                setattr(plan, step, partial(self.run, name, seconds))
            return plan

        makers = {name: lambda name=name: make(name) for name in times}
        return search.Searched(PROBLEM, makers, make(next(iter(times))))

    def winners(self, plan):
        _, input, weights, bias = random_sample(PROBLEM)
        plan.forward(input, weights, bias)
        first = self.ran[-1][0]
        plan.backward(input, input, weights, (True, True, True))
        return first, self.ran[-1][0]


TIMES = {"planned": (100, 100), "close": (99, 150), "torch": (120, 60)}


@pytest.fixture
def clock(monkeypatch, tmp_path):
    return Clock(monkeypatch, tmp_path)


def benchmarking(**flags):
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, **flags)


def test_nothing_is_timed_by_default(clock):
    assert clock.winners(clock.plan(**TIMES)) == ("planned", "planned")
    assert clock.timed == 0


@pytest.mark.parametrize("trains", [False, True])
def test_a_training_forward_starts_compiling_the_backward_once(clock, trains):
    plan, threads = clock.plan(**TIMES), []
    plan._default.prepare = lambda: threads.append(threading.current_thread()) or 1 / 0
    _, input, weights, bias = random_sample(PROBLEM)
    for _ in range(2):
        plan.forward(input.detach().requires_grad_(trains), weights, bias)
    ahead.wait()
    assert len(threads) == trains
    assert threading.current_thread() not in threads


def test_each_pass_gets_its_clear_winner_and_later_processes_recall_it(clock):
    with benchmarking():
        plan = clock.plan(**TIMES)
        assert clock.winners(plan) == clock.winners(plan) == ("planned", "torch")
    assert clock.winners(clock.plan(**TIMES)) == ("planned", "torch")
    assert clock.timed == 12


def test_a_pass_near_the_speed_of_a_copy_is_not_searched(clock):
    clock.byte_seconds = 100 / 2400  # The forward moves 1,664 bytes, and the backward 2,816.
    with benchmarking():
        assert clock.winners(clock.plan(planned=(100, 140), rival=(80, 120))) == (
            "rival",
            "planned",
        )


def test_a_pass_with_only_microseconds_to_gain_is_not_searched(clock):
    with benchmarking():
        plan = clock.plan(planned=(8e-6, 30e-6), rival=(4e-6, 15e-6))
        assert clock.winners(plan) == ("planned", "rival")


def test_a_process_searches_for_a_bounded_time_and_the_next_goes_on(clock, monkeypatch):
    def layers():
        return [clock.plan(**{"planned": (9, 9), f"rival {i}": (5, 5)}) for i in range(5)]

    with benchmarking():  # Each search takes four seconds.
        won = [clock.winners(plan) for plan in layers()]
        assert won[2:4] == [("rival 2", "rival 2"), ("planned", "planned")]
        monkeypatch.setenv("FASTDW_SEARCH_SECONDS", "inf")
        assert clock.winners(layers()[4]) == ("rival 4", "rival 4")
        monkeypatch.setenv("FASTDW_SEARCH_SECONDS", "soon")
        with pytest.raises(ValueError, match="FASTDW_SEARCH_SECONDS is 'soon'"):
            clock.winners(layers()[3])


def test_only_tuning_compiles_triton(clock):
    times = {"planned": (9, 9), "triton": (5, 5)}
    with benchmarking():
        assert clock.winners(clock.plan(**times)) == ("planned", "planned")
    with search.searching_afresh():
        assert clock.winners(clock.plan(**times)) == ("triton", "triton")


@pytest.mark.parametrize("answers", [False, True])
def test_a_forward_that_gives_statistics_keeps_its_kernel(clock, monkeypatch, answers):
    monkeypatch.setattr(measuring.request, "is_open", True)
    monkeypatch.setattr(measuring.request, "answer", () if answers else None)
    with benchmarking():
        plan = clock.plan(planned=(9, 9), rival=(5, 5))
        clock.winners(plan)
        assert clock.winners(plan) == ("planned" if answers else "rival", "rival")


def test_tuning_overrules_the_table(clock):
    with benchmarking():
        clock.winners(clock.plan(**TIMES))
    with search.searching_afresh() as findings:
        clock.winners(clock.plan(**TIMES | {"close": (50, 50)}))
    assert [finding.winner for finding in findings] == ["close", "close"]
    assert clock.winners(clock.plan(**TIMES)) == ("close", "close")


def test_a_graph_capture_puts_the_search_off(clock):
    with benchmarking():
        plan, clock.capturing = clock.plan(**TIMES), True
        assert clock.winners(plan) == ("planned", "planned")
        assert clock.timed == 0
        clock.capturing = False
        assert clock.winners(plan) == ("planned", "torch")


def test_deterministic_modes_ignore_the_search_and_the_table(clock):
    with benchmarking():
        clock.winners(earlier := clock.plan(**TIMES))
    with benchmarking(deterministic=True):
        for plan in (earlier, clock.plan(**TIMES)):
            assert clock.winners(plan) == ("planned", "planned")
    assert clock.timed == 12


def test_a_rival_that_fails_is_left_out_and_the_result_is_not_kept(clock):
    failing = TIMES | {"close": (RuntimeError("no engine"), torch.OutOfMemoryError())}
    with benchmarking(), pytest.warns(UserWarning, match="leaves out close: no engine"):
        assert clock.winners(clock.plan(**failing)) == ("planned", "torch")
    assert clock.winners(clock.plan(**TIMES)) == ("planned", "planned")


def test_a_winner_with_other_results_is_left_out(clock):
    with benchmarking(), pytest.warns(UserWarning, match="leaves out wrong: its results differ"):
        assert clock.winners(clock.plan(**TIMES, wrong=(1, 1))) == ("planned", "planned")


def test_the_best_launch_of_each_family_is_a_candidate():
    problem = make_problem((128, 240, 28, 28), 3, 1, 1, dtype=torch.bfloat16)
    for rank, family in enumerate((tiled, large)):
        best = tiles.ranked(family.options(problem, None, H100))
        assert planner.choose(problem, None, H100, rank) == best


@pytest.mark.parametrize("pointwise", [0, 8])
def test_a_forced_backend_is_never_left_for_torchs_convolution(pointwise):
    problem = make_problem((2, 8, 9, 9), 3, pointwise=pointwise)
    for forced in (False, True):
        found = dict(candidates(problem, Emulator(), forced))
        assert (found.pop("triton", None) is None) == forced
        assert any("torch" in make().name for make in found.values()) != forced


@pytest.mark.gpu
@pytest.mark.parametrize(
    "geometry", [((4, 24, 19, 19), 5, 1, 2), ((4, 64, 9, 9), 3, 1, 1, 1, 1, 80)]
)
def test_every_candidate_is_right_and_the_search_times_them(geometry, monkeypatch, fresh_plans):
    problem = make_problem(*geometry, dtype=torch.float16, channels_last=True, device="cuda")
    monkeypatch.setattr(search.disk, "write", lambda *_: None)
    with fastdw.backend("cuda"), search.searching_afresh() as findings:
        assert_matches_oracle(problem)
    assert [finding.step for finding in findings] == ["forward", "backward"]
    assert all(0 < time < 1e-2 for finding in findings for time in finding.seconds.values())
    for name in findings[0].seconds:
        dispatch.clear_caches()
        monkeypatch.setattr(search, "best", lambda _, found, name=name: found[name]())
        with fastdw.backend("cuda"):
            assert_matches_oracle(problem)


def test_the_tune_command(capsys, monkeypatch, fresh_plans):
    written = []
    monkeypatch.setattr(search.disk, "write", lambda key, _: written.append(key))
    status = cli.main(["tune", "--shape", "4x24x19x19", "--kernel", "5", "--layout", "contiguous"])
    printed = capsys.readouterr()
    if HAS_GPU:
        assert (status, printed.out.count("us as planned")) == (0, 2)
        assert sum("'cuda 0'" in key for key in written) == 2
    else:
        assert status == cli.REFUSED
        assert "tuning needs a GPU" in printed.err


EXITING = """
import os, threading, time
from fastdw.backends.cuda import ahead

started = threading.Semaphore(0)

def task():
    started.release()
    time.sleep(0.5)
    os.write(1, b"compiled ")

for _ in range(3 * ahead.THREADS):
    ahead.start(task)
for _ in range(ahead.THREADS):
    started.acquire()
"""


def test_an_exit_waits_only_for_the_kernels_that_are_being_compiled():
    assert run_python("-c", EXITING).split() == ["compiled"] * ahead.THREADS
