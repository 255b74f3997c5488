"""Times the launches that the CUDA planner could pick, to judge and refit its cost model.

For each pass of each layer it prints the planner's pick beside the best, and appends every launch
with its predicted cycles and its time to a file of JSON lines. With FASTDW_CUDA_EMULATE=1 it
rehearses on small tensors, and its times mean nothing.
"""

import argparse
import json
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from fastdw.backends import cuda
from fastdw.backends.cuda import compiler, fused, fused_backward, fused_wide, large, search, tiled
from fastdw.backends.cuda.depthwise import Depthwise
from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.separable import Separable
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.tiles import Option
from fastdw.backends.matmul import Matmul
from fastdw.backends.plan import Plan
from fastdw.bench.samples import DTYPES, LAYOUTS, random_sample
from fastdw.bench.suite import Layer, all_layers
from fastdw.problem import Problem

TOLERANCE = 1e-2  # Against the planner's pick; the tests hold that to the oracle.


class Job(NamedTuple):
    layer: Layer
    problem: Problem
    backward: bool


def shortlist(job: Job, device: Device, kernels: int, launches: int) -> list[Option]:
    """The cheapest launches of the cheapest kernels of each family."""
    problem, needs = job.problem, tiled.Needs(True, True, job.layer.bias) if job.backward else None
    families: list[Iterable[Option]]
    if not problem.pointwise:
        families = [family.options(problem, needs, device) for family in (tiled, large)]
    elif needs:
        families = [fused_backward.options(problem, True, device, each) for each in (False, True)]
    else:
        families = [fused.options(problem, device, overlaps=each) for each in (False, True)]
        families.append(fused_wide.options(problem, device))
    chosen = []
    for family in families:
        by_kernel: dict[Kernel, list[Option]] = {}
        for option in sorted(family, key=lambda option: option[0]):
            by_kernel.setdefault(option[1].kernel, []).append(option)
        chosen += [each for some in [*by_kernel.values()][:kernels] for each in some[:launches]]
    return chosen


def spills(kernel: Kernel, arch: int) -> bool:
    return compiler.build(kernel, arch).spills


def pinned(problem: Problem, launch: Launch | None) -> Plan:
    """A plan that runs this launch, or else the planner's pick."""
    runtime = cuda.runtime_for(problem.device)
    plan = Depthwise(problem, runtime)
    if problem.pointwise:
        plan = Separable(problem, runtime, Matmul(problem), 0 if launch else None)
    if launch:
        vars(plan).update(_choose=lambda *_: launch, _fits=True)
    return plan


def timer(job: Job) -> Callable[[Plan], tuple[float, list[torch.Tensor]]]:
    problem = job.problem
    sample = random_sample(problem, job.layer.bias)
    needs = [True] * (len(sample.weights) + 1) + [job.layer.bias]

    def call(plan: Plan) -> list[torch.Tensor]:
        results = plan.backward(*sample[:3], needs) if job.backward else [plan.forward(*sample[1:])]
        return [result for result in results if result is not None]

    def measure(plan: Plan) -> tuple[float, list[torch.Tensor]]:
        if problem.device.type == "cpu":
            return math.nan, call(plan)
        return search.gpu_seconds(problem.device, partial(call, plan)), call(plan)

    return measure


def sweep(job: Job, options: list[Option], output: Path) -> bool:
    """Returns whether every launch agreed with the planner's pick."""
    measure, rows = timer(job), []
    picked, expected = measure(pinned(job.problem, None))
    for cycles, launch in options:
        seconds, results = measure(pinned(job.problem, launch))
        gaps = [(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]
        agrees = all(gap < TOLERANCE for gap in gaps)
        rows.append({"seconds": seconds, "cycles": cycles, "agrees": agrees, "launch": launch})
    problem = job.problem
    title = f"{job.layer.label} {problem.dtype} {LAYOUTS[problem.channels_last]} "
    title += "backward" if job.backward else "forward"
    with output.open("a") as file:
        print(json.dumps({"case": title, "picked": picked, "rows": rows}, default=str), file=file)
    best, wrong = min(row["seconds"] for row in rows), sum(not row["agrees"] for row in rows)
    print(
        f"{title:<68}{picked * 1e6:>8.1f} us picked,{best * 1e6:>8.1f} best of {len(rows)}"
        + f", {wrong} WRONG" * bool(wrong),
        flush=True,
    )
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="append", help="the start of a label, such as 128x96x56")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--kernels", type=int, default=4, help="of each family, for each pass")
    parser.add_argument("--launches", type=int, default=8, help="of each kernel")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="in seconds")
    parser.add_argument("--output", type=Path, default="fastdw-sweep.jsonl")
    options = parser.parse_args()
    deadline, where = time.monotonic() + options.time_limit, cuda.device_type()
    layers = [each for each in all_layers() if each.label.startswith(tuple(options.layer or [""]))]
    if not layers:
        parser.error("no layer of the suite has such a label")
    if where == "cpu":
        layers = [replace(each, n=1, c=16, size=[min(n, 12) for n in each.size]) for each in layers]

    with multiprocessing.get_context("fork").Pool() as pool:  # Before CUDA starts.
        place = torch.empty(0, device=where).device
        device, dtype = cuda.runtime_for(place).device, DTYPES[options.dtype]
        jobs = [
            Job(
                layer, layer.problem()._replace(device=place, dtype=dtype, channels_last=last), back
            )
            for layer, last, back in product(layers, (False, True), (False, True))
        ]
        plan = partial(shortlist, device=device, kernels=options.kernels, launches=options.launches)
        found = pool.map(plan, jobs)
        kernels = dict.fromkeys(launch.kernel for some in found for _, launch in some)
        builds = {kernel: pool.apply_async(spills, (kernel, device.arch)) for kernel in kernels}
        passed = True
        for job, some in zip(jobs, found, strict=True):
            kept = [option for option in some if not builds[option[1].kernel].get(300)]
            if kept:
                with torch.no_grad():
                    passed &= sweep(job, kept, options.output)
            if time.monotonic() > deadline:
                break
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
