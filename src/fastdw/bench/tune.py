"""Runs the timed search ahead of time, for `fastdw tune`."""

from collections.abc import Sequence

import torch

from fastdw import dispatch
from fastdw.backends import cuda
from fastdw.backends.cuda import cache, search
from fastdw.bench.samples import forward_backward, public_function, random_sample
from fastdw.bench.suite import Case


def run(cases: Sequence[Case]) -> bool:
    """Prints what each case's search found. The table grows as it goes."""
    print(f"Tuning {cuda.status()}; the table goes to {cache.directory()}")
    device = torch.empty(0, device="cuda").device
    for case in cases:
        problem = case.problem(device)
        sample = random_sample(problem, case.layer.bias)
        dispatch.clear_caches()
        with search.searching_afresh() as findings:
            forward_backward(public_function(problem, sample), sample)
        print(f"{case.layer.label} {case.dtype} {case.layout}")
        for step, seconds, winner in findings:
            planned, *_ = seconds.values()
            print(
                f"  {step:<9}{planned * 1e6:>9.1f} us as planned,{seconds[winner] * 1e6:>9.1f} us "
                f"with {winner}, of {len(seconds)} candidates",
                flush=True,
            )
    return True
