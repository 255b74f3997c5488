"""Times a problem's candidate plans on its first tensors, and remembers the winners on disk."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdw.backends.cuda import cache as disk
from fastdw.backends.cuda.source import fingerprint
from fastdw.backends.plan import Gradients, Plan
from fastdw.problem import Problem

MARGIN = 1.03  # A rival must beat the planner's choice by more than the noise.
REPEATS, ROUNDS = 4, 3
HEAD_START_CYCLES = 1_500_000  # The GPU idles this long, so that it never waits for the host.

# By name; the first is the planner's own choice.
Candidates = Mapping[str, Callable[[], Plan]]


class Finding(NamedTuple):
    step: str  # "forward" or "backward"
    seconds: dict[str, float]
    winner: str


_findings: list[Finding] | None = None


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
    """Each pass goes to its own winner, and after its first call with no detour."""

    def __init__(self, problem: Problem, candidates: Candidates, default: Plan) -> None:
        super().__init__(problem)
        self._default, self._first = default, next(iter(candidates))
        self._plans = {**candidates, self._first: lambda: default}
        self._winners = {step: self._recall(step) for step in ("forward", "backward")}
        self._adopt(self._winners["forward"] or default)

    def prepare(self) -> None:
        for plan in self._winners.values():
            (plan or self._default).prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return self._run("forward", "forward", input, weights, bias)

    def forward_keeping(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._run("forward", "forward_keeping", *arguments)

    def backward(self, *arguments: Any) -> Gradients:
        return self._run("backward", "backward", *arguments)

    def backward_activated(self, *arguments: Any) -> Gradients:
        return self._run("backward", "backward_activated", *arguments)

    def reading(self, input: Tensor) -> Plan | None:
        return self._default.reading(input)

    def _run(self, step: str, method: str, *arguments: Any) -> Any:
        plan = self._winners[step]
        if plan is None and _should_search():
            if _is_capturing(self.problem.device):
                return getattr(self._default, method)(*arguments)
            plan = self._search(step, lambda each: getattr(each, method)(*arguments))
        plan = self._winners[step] = plan or self._default
        if step == "forward":
            self._adopt(plan)
        setattr(self, method, getattr(plan, method))
        return getattr(plan, method)(*arguments)

    def _adopt(self, plan: Plan) -> None:
        self.name, self.allocates_output = plan.name, plan.allocates_output

    def _key(self, step: str) -> str:
        gpu = torch.cuda.get_device_name(self.problem.device)
        software = version("fastdw"), torch.__version__, fingerprint("cuda")
        return repr((gpu, software, self.problem[1:], [*self._plans], step))

    def _recall(self, step: str) -> Plan | None:
        name = None if _findings is not None or _is_deterministic() else disk.read(self._key(step))
        return None if name is None else self._plans[name.decode()]()

    def _search(self, step: str, call: Callable[[Plan], object]) -> Plan:
        plans = {name: make() for name, make in self._plans.items()}
        with ThreadPoolExecutor() as pool:
            for plan in plans.values():
                pool.submit(plan.prepare)
        seconds = {
            name: gpu_seconds(self.problem.device, partial(call, plan))
            for name, plan in plans.items()
        }
        winner = min(seconds, key=lambda name: seconds[name] * MARGIN ** (name != self._first))
        disk.write(self._key(step), winner.encode())
        if _findings is not None:
            _findings.append(Finding(step, seconds, winner))
        return plans[winner]


def _is_deterministic() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _should_search() -> bool:
    return _findings is not None or (torch.backends.cudnn.benchmark and not _is_deterministic())


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def gpu_seconds(device: torch.device, call: Callable[[], object]) -> float:
    """Infinite for a plan whose temporaries do not fit in memory."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    least = math.inf
    try:
        call()
        for _ in range(ROUNDS):
            with torch.cuda.device(device):
                torch.cuda._sleep(HEAD_START_CYCLES)
                start.record()
                for _ in range(REPEATS):
                    call()
                end.record()
            end.synchronize()
            least = min(least, start.elapsed_time(end) / 1000 / REPEATS)
    except torch.OutOfMemoryError:
        return math.inf
    return least
