"""What a benchmark found, and the figures derived from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

from fastdw.bench.contenders import CUDNN, OURS, TORCH
from fastdw.bench.samples import DTYPES, LAYOUTS
from fastdw.bench.suite import PASSES, Case, all_layers


@dataclass(frozen=True)
class Timing:
    """One contender on one case, in seconds per call."""

    rounds: list[float]
    eager_seconds: float
    kernels: list[str]
    saved_bytes: int = 0  # What a block keeps for its backward pass, parameters aside.

    @property
    def seconds(self) -> float:
        return median(self.rounds)


@dataclass(frozen=True)
class Row:
    case: Case
    plan: str
    bytes: int
    floor_seconds: float
    timings: dict[str, Timing]
    note: str | None = None

    @property
    def seconds(self) -> float:
        return self.timings[OURS].seconds

    @property
    def baseline(self) -> str:
        return min(self._peers, key=lambda name: self.timings[name].seconds)

    @property
    def speedup(self) -> float:
        return self.speedup_over(self.baseline)

    def speedup_over(self, name: str) -> float:
        return self.timings[name].seconds / self.seconds

    @property
    def eager_speedup(self) -> float:
        best = min(self.timings[name].eager_seconds for name in self._peers)
        return best / self.timings[OURS].eager_seconds

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds

    @property
    def floor_share(self) -> float:
        return self.floor_seconds / self.seconds

    @property
    def _peers(self) -> list[str]:
        """A block's baseline is eager PyTorch; its other contenders have their own columns."""
        return [name for name in self.timings if name in (TORCH, CUDNN)]


@dataclass
class Results:
    """Rows and failures are keyed by the name of their case."""

    machine: dict[str, Any]
    versions: dict[str, Any]
    settings: dict[str, Any]
    runs: list[dict[str, Any]] = field(default_factory=list)
    rows: dict[str, Row] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        backend = self.settings["backend"]
        return (
            f"fastdw {self.versions['fastdw']} against torch {self.versions['torch']} "
            f"on {self.machine['device']}, {self.settings['interface']} interface"
            + (f", {backend} backend forced" if backend else "")
        )

    def by_group(self) -> dict[tuple[str, str], list[Row]]:
        """The rows of each (group, dtype), in the order of the suite."""
        places = list(dict.fromkeys((layer.group, layer.model) for layer in all_layers()))

        def position(row: Row) -> tuple:
            case, layer = row.case, row.case.layer
            place = (layer.group, layer.model)
            return (
                list(DTYPES).index(case.dtype),
                places.index(place) if place in places else len(places),
                place,
                (-layer.size[0], layer.c, layer.label),
                LAYOUTS.index(case.layout),
                PASSES.index(case.mode),
            )

        groups: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(self.rows.values(), key=position):
            groups.setdefault((row.case.layer.group, row.case.dtype), []).append(row)
        return groups


def select(rows: Iterable[Row], layout: str, mode: str) -> list[Row]:
    return [row for row in rows if (row.case.layout, row.case.mode) == (layout, mode)]


def mean(rows: Iterable[Row], figure: str) -> float:
    return geometric_mean(getattr(row, figure) for row in rows)
