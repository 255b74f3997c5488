"""Which of the Triton plans takes a problem."""

from functools import partial

from fastdw.backends.composer import precomposed
from fastdw.backends.matmul import gpu_pointwise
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
    unfused = Unfused(problem, first, gpu_pointwise(problem, forced))
    if not separable.takes(problem):
        return unfused
    bare = problem.depthwise._replace(options=problem.depthwise.options.without("activation"))
    return separable.Fused(problem, depthwise.plan(bare), unfused)
