"""The plans that could run a problem on a GPU. The first is the planner's choice."""

from functools import partial

from fastdw.backends import reference, triton
from fastdw.backends.cuda import depthwise, pointwise, separable
from fastdw.backends.cuda.runtime import Runtime
from fastdw.backends.cuda.search import Candidates
from fastdw.backends.cuda.tiles import SHORTLIST_KERNELS
from fastdw.backends.plan import Plan
from fastdw.backends.unfused import Unfused
from fastdw.problem import Problem


def candidates(problem: Problem, runtime: Runtime, forced: bool) -> Candidates:
    ranks = range(SHORTLIST_KERNELS**2)
    if problem.pointwise:
        steps = pointwise.plans(problem, runtime, forced)
        second = steps[0]
        found = {"cuda": partial(separable.plan, problem, runtime, second)}
        found |= {f"fused {n}": partial(separable.plan, problem, runtime, second, n) for n in ranks}
        found |= {
            f"{variant} {n}": partial(separable.plan, problem, runtime, second, n, variant)
            for variant in ("overlapped", "wide")
            for n in ranks[::SHORTLIST_KERNELS]
        }
        found |= {
            f"cuda + {step.name}": partial(_unfused, problem, runtime, step) for step in steps
        }
    else:
        ranks = range(2 * len(ranks))  # Of two families.
        found = {f"cuda {n}": partial(depthwise.plan, problem, runtime, n) for n in ranks}
    if not forced:
        found |= {"triton": partial(triton.plan, problem, False)}
        found |= {"torch": partial(reference.plan, problem)}
    return found


def _unfused(problem: Problem, runtime: Runtime, second: Plan) -> Plan:
    return Unfused(problem, depthwise.plan(problem.depthwise, runtime), second)
