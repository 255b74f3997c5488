"""Compiles one launch of each Triton kernel for a target, and prints what came of each as JSON."""

import json
import sys
from pathlib import Path

import torch

from fastdw.bench.samples import make_problem
from fastdw.problem import Factors, Options

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from compiled_triton import inspect, launches

WIDE = 2**17  # A batch that needs 64-bit offsets.
PROBLEMS = [
    make_problem((64, 64, 2, 64), 3, 1, 1, dtype=torch.bfloat16),
    make_problem((WIDE, 64, 32, 32), 13, 1, 6, dtype=torch.float16, channels_last=True),
    make_problem((64, 64, 4, 4), 3, 2, 1, 1, 1, 128, dtype=torch.bfloat16, channels_last=True),
    make_problem((WIDE, 64, 32, 32), 3, 1, 1, 1, 3, options=Options(D=Factors((3, 3), 9))),
]

target, codes = sys.argv[1], {}
for problem in PROBLEMS:
    for launch in launches(problem, target):
        name = launch.kernel
        if name == "stencil.stencil":
            name += f" channels_last={problem.channels_last} backward={launch.constants.backward}"
        if name not in codes:
            codes[name] = inspect(launch, target)._asdict()
print(json.dumps(codes))
