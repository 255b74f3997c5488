"""The small launches that the plans share, and the base of those plans."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdw.backends.integers import ceil_div
from fastdw.backends.plan import Plan
from fastdw.backends.triton import runtime, tiles
from fastdw.backends.triton.launch import Constants, Launch
from fastdw.backends.triton.runtime import Runner
from fastdw.problem import Problem

Step = TypeVar("Step")


class Lazy(Plan):
    """A plan that works out and compiles each pass at its first use."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.gpu = runtime.gpu(problem.device)
        if runtime.INTERPRETED:
            self.gpu = self.gpu._replace(threads=tiles.interpreted_threads(problem))
        self._steps_made: dict[Hashable, Any] = {}

    def load(self, launch: Launch) -> Runner:
        return runtime.load(launch, self.problem.device)

    def once(self, make: Callable[..., Step], *arguments: Hashable) -> Step:
        key = make.__name__, arguments
        if key not in self._steps_made:
            self._steps_made[key] = make(*arguments)
        return self._steps_made[key]


class Finish:
    """Adds partial sums, (parts, filters, taps + 1), into the gradients of a weight and a bias."""

    def __init__(self, problem: Problem, parts: int, filters: int, taps: int) -> None:
        columns = filters * (taps + 1)
        block = min(max(tiles.power_of_two(columns) // 256, 8), 256)
        self._count = parts * columns
        launch = Launch(
            "finish.finish",
            ceil_div(columns, block),
            (torch.float32, problem.dtype, problem.dtype),
            (parts, columns, taps),
            Constants(columns=block, rows=2048 // block),
            self._count,
        )
        self.run = runtime.load(launch, problem.device)

    def new_sums(self, like: Tensor) -> Tensor:
        return like.new_empty(self._count, dtype=torch.float32)


def transposition(problem: Problem, shape: Sequence[int]) -> Runner:
    """Swaps the last two axes of a contiguous (matrices, rows, columns)."""
    count, rows, columns = shape
    tile, vectors = 64, (tiles.vector(problem, rows), tiles.vector(problem, columns))
    launch = Launch(
        "transpose.transpose",
        count * ceil_div(rows, tile) * ceil_div(columns, tile),
        (problem.dtype,) * 2,
        (rows // vectors[0], columns // vectors[1]),
        Constants(tile=tile, row_vector=vectors[0], column_vector=vectors[1]),
        count * rows * columns,
    )
    return runtime.load(launch, problem.device)
