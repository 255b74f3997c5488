"""Which of the Triton plans takes a problem."""

from functools import partial

from fastdw.backends import reference
from fastdw.backends.composer import precomposed
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Plan
from fastdw.backends.triton import depthwise, separable
from fastdw.backends.triton.compose import TritonComposer
from fastdw.backends.unfused import Unfused
from fastdw.errors import BackendError
from fastdw.problem import Problem


def plan(problem: Problem, forced: bool) -> Plan:
    planner = partial(_without_D, forced=forced)
    return precomposed(problem, planner, TritonComposer, depthwise.composing(problem))


def _without_D(problem: Problem, forced: bool) -> Plan:
    first = depthwise.plan(problem.depthwise)
    if not forced and first.name.startswith("triton:general"):
        raise BackendError("only its general kernels take this filter, and they tile nothing")
    if not problem.pointwise:
        return first
    # Only 16-bit pixel rows are a plain matrix product; torch's 1x1 kernels cover the rest.
    plain = problem.channels_last and problem.dtype.itemsize == 2
    pointwise = Matmul(problem) if forced or plain else reference.pointwise(problem)
    unfused = Unfused(problem, first, pointwise)
    if not separable.takes(problem):
        return unfused
    bare = problem.depthwise._replace(options=problem.depthwise.options.without("activation"))
    return separable.Fused(problem, depthwise.plan(bare), unfused)
