"""Compiles the Triton kernels of the suite's layers, and prints what the compiler made of them.

It needs no GPU, and fails if a kernel spills.

    python benchmarks/compiled_triton.py --target sm_90 --layer 128x96x56x56
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastdw.backends.triton import planner, runtime
from fastdw.backends.triton.launch import Gpu, Launch
from fastdw.bench.samples import DTYPES, LAYOUTS
from fastdw.bench.suite import all_layers, expand
from fastdw.problem import Problem

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), Gpu(132)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu(304, 64)),
}


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bytes: int  # Of the widest load from global memory.
    matrix_instructions: int


def launches(problem: Problem, target: str) -> list[Launch]:
    """Those of a training step."""
    found: list[Launch] = []
    with (
        mock.patch.object(runtime, "gpu", lambda _: TARGETS[target][1]),
        mock.patch.object(runtime, "registers", lambda *_: 0),
        mock.patch.object(runtime, "load", lambda launch, _: found.append(launch) or print),
    ):
        planner.plan(problem, forced=True).prepare()
    return found


def inspect(launch: Launch, target: str) -> Code:
    binary = runtime.compiled(launch, TARGETS[target][0])
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        words = [int(n or 1) for n in re.findall(r"_load_dword(?:x(\d))? v", text)]
        usage = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
        widest, matrix = 4 * max(words, default=0) or 2, text.count("v_mfma")
    else:
        text = disassembly(binary)
        loads = Counter(re.findall(r"\bLDG(?:STS)?\S*", text))
        bits = [int((re.findall(r"\.U?(16|64|128)\b", load) or [32])[0]) for load in loads]
        usage = (r"REG:(\d+)", r"STACK:(\d+)")
        widest, matrix = max(bits) // 8, len(re.findall(r"\bHG?MMA", text))
    registers, spilled = (int(re.findall(pattern, text)[0]) for pattern in usage)
    if spilled and launch != launch.relaxed:
        return inspect(launch.relaxed, target)
    return Code(registers, spilled, binary.metadata.shared, widest, matrix)


def disassembly(binary: triton.compiler.CompiledKernel) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--layer", nargs="+", default=[""], help="parts of a case's name")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16", "fp32"])
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    options = parser.parse_args()
    device, spills = torch.device("cpu"), 0
    for case in expand(all_layers(), device, options.dtype, options.layout, ["train"]):
        if not any(part in case.name for part in options.layer):
            continue
        print(case.name)
        for target in options.target:
            for launch in launches(case.problem(device), target):
                code = inspect(launch, target)
                spills += code.spilled_bytes > 0
                fields = ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in code._asdict().items())
                print(f"  {target:<7}{launch.kernel:<20}{fields}", flush=True)
    print(f"{spills} kernels spill")
    return int(spills > 0)


if __name__ == "__main__":
    sys.exit(main())
