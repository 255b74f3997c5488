"""Picks the launch for one pass of a depthwise problem."""

from collections.abc import Iterator

from fastdw.backends.cuda import large, tiled, tiles
from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.source import Launch
from fastdw.backends.cuda.tiled import Needs
from fastdw.backends.cuda.tiles import Option
from fastdw.problem import Problem


def options(problem: Problem, needs: Needs | None, device: Device) -> Iterator[Option]:
    """Those of the first family of kernels that can take the forward, or this backward."""
    for family in (tiled, large):
        found = family.options(problem, needs, device)
        if first := next(found, None):
            yield first
            yield from found
            return


def choose(problem: Problem, needs: Needs | None, device: Device) -> Launch | None:
    """None if only the general kernels can take it."""
    return tiles.cheapest(options(problem, needs, device))
