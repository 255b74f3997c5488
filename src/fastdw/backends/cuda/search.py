"""Times a problem's candidate plans on its first tensors, and remembers the winners on disk."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdw.backends.cuda import ahead, compiler
from fastdw.backends.cuda import cache as disk
from fastdw.backends.cuda.source import fingerprint
from fastdw.backends.matmul import convolution_uses_tf32
from fastdw.backends.measuring import request
from fastdw.backends.plan import Gradients, LinkedBackward, Plan
from fastdw.errors import BackendError
from fastdw.problem import Problem

MARGIN = 1.03  # A rival must beat the planner's choice by more than the noise.
AGREEMENT = 0.05  # Well above the rounding of any dtype.
ROUNDS = 5
HEAD_START_CYCLES = 2_000_000  # The GPU idles this long, so that it never waits for the host.
# `cudnn.benchmark` asks for a search in passing, so it gets a bounded one. A pass is searched only
# if it takes this many times as long as a copy of its bytes, and this many seconds longer.
LEAST_RATIO, LEAST_GAIN = 1.25, 10e-6
SEARCH_SECONDS = 20.0  # Of one process: half for forward passes, and half for backward ones.
SLOW_TO_COMPILE = ("triton",)
MOST_COPY_BYTES = 2**28

# By name; the first is the planner's own choice. Another may refuse with a BackendError.
Candidates = Mapping[str, Callable[[], Plan]]
Step = tuple[bool, ...]  # The gradients that a backward pass needs; empty for the forward.


class Finding(NamedTuple):
    step: str  # "forward" or "backward"
    seconds: dict[str, float]
    winner: str


_findings: list[Finding] | None = None
_spent = {"forward": 0.0, "backward": 0.0}


@contextmanager
def searching_afresh() -> Iterator[list[Finding]]:
    """Makes new plans search, whatever the flags and the table say, and collects the results."""
    global _findings
    _findings = []
    try:
        yield _findings
    finally:
        _findings = None


def best(problem: Problem, candidates: Candidates) -> Plan:
    """The planner's choice, unless there is a search to run or one to recall."""
    default = next(iter(candidates.values()))()
    return Searched(problem, candidates, default) if problem.device.type == "cuda" else default


class Searched(Plan):
    """Each pass goes to its own winner. Deterministic modes always get the planner's choice."""

    def __init__(self, problem: Problem, candidates: Candidates, default: Plan) -> None:
        super().__init__(problem)
        self._default, self._first = default, next(iter(candidates))
        self._makers = {**candidates, self._first: lambda: default}
        self._winners: dict[Step, Plan] = {}
        self._measures = True  # Whether the planner's forward may give BatchNorm's statistics.
        self.name, self.allocates_output = default.name, default.allocates_output

    def prepare(self) -> None:
        self._default.prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if request.is_open and self._measures:
            # They spare a pass over the output, which is more than a rival could gain.
            output = self._default.forward(input, weights, bias)
            self._measures = request.answer is not None
            return output
        return self._run((), "forward", input, weights, bias)

    def forward_keeping(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._run((), "forward_keeping", *arguments)

    def backward(self, *arguments: Any) -> Gradients:
        return self._run(tuple(arguments[-1]), "backward", *arguments)

    def reading(self, input: Tensor) -> Plan | None:
        return self._default.reading(input)

    def normalising(self, activation: str | None) -> Plan | None:
        return self._default.normalising(activation)

    def linked_backward(self, needs: Step, pulled: str | None) -> LinkedBackward | None:
        return self._default.linked_backward(needs, pulled)

    def _run(self, step: Step, method: str, *arguments: Any) -> Any:
        plan = self._winners.get(step)
        if plan is not self._default and _is_deterministic():
            plan = self._default
        elif plan is None:
            plan = self._decide(step, lambda each: getattr(each, method)(*arguments))
            if not step and plan is self._default and arguments[0].requires_grad:
                output = getattr(plan, method)(*arguments)
                ahead.start(plan.prepare)
                return output
        return getattr(plan, method)(*arguments)

    def _decide(self, step: Step, call: Callable[[Plan], object]) -> Plan:
        tf32 = self.problem.dtype == torch.float32 and convolution_uses_tf32()
        key = repr((_setting(self.problem.device), self.problem[1:], tf32, [*self._makers], step))
        if _findings is None and (recalled := disk.read(key)):
            plan = self._made(recalled.decode()) or self._default
        elif _findings is None and not torch.backends.cudnn.benchmark:
            plan = self._default
        elif _is_capturing(self.problem.device):
            return self._default
        elif _findings is None:
            plan = self._search_briefly(step, call, key)
        else:
            plan = self._search(step, call, key)
        if not step:
            self.name = plan.name
            self.allocates_output &= plan.allocates_output
        self._winners[step] = plan
        return plan

    def _made(self, name: str) -> Plan | None:
        with suppress(BackendError):
            return self._makers[name]()
        return None

    def _search_briefly(self, step: Step, call: Callable[[Plan], object], key: str) -> Plan:
        """Leaves no entry for a pass that it skips, so that a later process may search it."""
        if _spent[_kind(step)] >= _search_seconds() / 2 or not self._could_gain(step, call):
            return self._default
        start = monotonic()
        plan = self._search(step, call, key, SLOW_TO_COMPILE)
        _spent[_kind(step)] += monotonic() - start
        return plan

    def _could_gain(self, step: Step, call: Callable[[Plan], object]) -> bool:
        problem = self.problem
        inputs = step[0] + any(step[1:-1]) if step else 1
        elements = inputs * math.prod(problem.input_shape) + math.prod(problem.output_shape)
        try:
            planned = gpu_seconds(problem.device, partial(call, self._default))
            floor = _copy_seconds(problem.device, elements * problem.dtype.itemsize)
        except torch.OutOfMemoryError:
            return False
        return planned >= max(floor * LEAST_RATIO, floor + LEAST_GAIN)

    def _search(
        self, step: Step, call: Callable[[Plan], object], key: str, without: Sequence[str] = ()
    ) -> Plan:
        names = (name for name in self._makers if name not in without)
        plans = {name: plan for name in names if (plan := self._made(name))}
        with ThreadPoolExecutor() as pool:
            for plan in plans.values():
                pool.submit(plan.prepare)

        def time(name: str) -> float:
            try:
                return gpu_seconds(self.problem.device, partial(call, plans[name]))
            except torch.OutOfMemoryError:
                return math.inf
            except RuntimeError as error:
                if name == self._first:
                    raise
                warnings.warn(f"fastdw's search leaves out {name}: {error}", stacklevel=2)
                return math.inf

        seconds = {name: time(name) for name in plans}
        # The least of many times is a lucky one, so the last two meet again.
        winner = min(seconds, key=lambda name: seconds[name])
        if winner != self._first and time(winner) * MARGIN >= time(self._first):
            winner = self._first
        if winner != self._first and not _agree(call(plans[winner]), call(self._default)):
            warnings.warn(f"fastdw's search leaves out {winner}: its results differ", stacklevel=2)
            winner = self._first
        if math.inf not in seconds.values():  # Another process may have more memory.
            disk.write(key, winner.encode())
        if _findings is not None:
            _findings.append(Finding(_kind(step), seconds, winner))
        return plans[winner]


def _kind(step: Step) -> str:
    return "backward" if step else "forward"


def _search_seconds() -> float:
    text = os.environ.get("FASTDW_SEARCH_SECONDS") or SEARCH_SECONDS
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ValueError(f"FASTDW_SEARCH_SECONDS is {text!r}, but must be a number from 0 to inf")


def _copy_seconds(device: torch.device, moved: int) -> float:
    """For a plain kernel to read half of these bytes and write the other half."""
    timed = min(moved, MOST_COPY_BYTES)
    return gpu_seconds(device, torch.empty(timed // 8 + 1, device=device).neg_) * moved / timed


@cache
def _setting(device: torch.device) -> tuple[object, ...]:
    """Everything besides the problem that decides what a candidate's name means, and its time."""
    planner = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    gpu = torch.cuda.get_device_properties(device)
    software = torch.__version__, compiler.version(), fingerprint("cuda")
    return gpu.name, gpu.multi_processor_count, software, hashlib.sha256(planner).hexdigest()


def _agree(first: Any, second: Any) -> bool:
    """Whether two plans' results are the same but for rounding, wherever both are finite."""
    if isinstance(first, tuple):
        return all(map(_agree, first, second))
    if first is None or second is None:
        return first is second
    gap, size = (
        torch.linalg.vector_norm(each.nan_to_num(0, 0, 0), dtype=torch.float32)
        for each in (first - second, second)
    )
    return bool(gap <= AGREEMENT * size)


def _is_deterministic() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def gpu_seconds(device: torch.device, call: Callable[[], object]) -> float:
    """The least time of a call that finds none of its tensors in L2."""
    ahead.wait()
    with torch.cuda.device(device):
        other = torch.empty(
            torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device
        )
        rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)]
        call()
        for start, end in rounds:
            other.sum()
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
            call()
            end.record()
        end.synchronize()
    return min(start.elapsed_time(end) for start, end in rounds) / 1000
