"""Picks the launch for one pass of a depthwise problem."""

from types import ModuleType

from fastdw.backends.cuda import large, tiled, tiles
from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.source import Launch
from fastdw.backends.cuda.tiled import Extras, Needs
from fastdw.problem import Problem


def _families(problem: Problem) -> tuple[ModuleType, ...]:
    """The better one first.

    On an H100 the banded kernels won by 1.5 to 2.5x from 5x5 in NCHW, by 1.2 to 1.6x from 7x7 in
    channels_last, and by 1.2 to 1.9x at 31 taps in 1-D. An odd width costs them wide copies.
    Planes that are not square usually change from call to call, and `tiled` compiles in no size.
    """
    height, width = problem.height, problem.width
    if problem.dtype.itemsize == 4:
        banded = False
    elif height.size == 1:
        banded = width.taps >= 24
    else:
        least = 6 if problem.channels_last or width.size % 2 else 5
        banded = height.size == width.size and min(height.taps, width.taps) >= least
    return (large, tiled) if banded else (tiled, large)


def family(problem: Problem, device: Device) -> str:
    """The name of the kernels that run the forward."""
    able = (each for each in _families(problem) if any(each.options(problem, None, device)))
    return next((each.__name__.rpartition(".")[2] for each in able), "general")


def choose(
    problem: Problem,
    needs: Needs | None,
    device: Device,
    rank: int = 0,
    extras: Extras = tiled.PLAIN,
) -> Launch | None:
    """The forward, or with `needs` the backward. None if only the general kernels can take it."""
    if extras != tiled.PLAIN:
        return tiles.ranked(tiled.options(problem, needs, device, extras), rank)
    # The families take turns, so that the best of each has an early rank.
    found = [[*each.options(problem, needs, device)] for each in _families(problem)] if rank else []
    if len(able := [*filter(None, found)]) == 2:
        return tiles.ranked(able[rank % 2], rank // 2)
    lazily = (each.options(problem, needs, device) for each in _families(problem))
    return next(filter(None, (tiles.ranked(each, rank) for each in found or lazily)), None)
