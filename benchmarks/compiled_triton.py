"""Compiles the Triton kernels of the suite's layers, and prints what the compiler made of them.

It needs no GPU. Layers that share a kernel show it once. It fails if a kernel spills, needs too
much shared memory, multiplies matrices without their instructions, or loads an aligned input in
pieces of less than 16 bytes.

    python benchmarks/compiled_triton.py --target sm_90 --layer 128x96x56x56
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastdw.backends.triton import planner, runtime, tiles
from fastdw.backends.triton.launch import Launch, Usage
from fastdw.bench.samples import DTYPES, LAYOUTS
from fastdw.bench.suite import all_layers, expand
from fastdw.problem import Problem

# The target, and its processors.
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 132),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304),
}
SHARED_BYTES = {"sm_90": 99 * 1024, "gfx942": 64 * 1024}  # The former is what sm_86 allows.
PRODUCTS = ("banded.convolve", "banded.correlate", "separable.forward", "separable.backward")


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bytes: int  # Of the widest load from global memory.
    matrix_instructions: int


def launches(problem: Problem, target: str) -> list[Launch]:
    """Those of a training step."""
    found: list[Launch] = []

    def usage(launch: Launch, _: torch.device) -> Usage:
        code = inspect(launch.code, target)
        return Usage(code.registers, code.spilled_bytes > 0)

    with (
        mock.patch.object(runtime, "gpu", lambda _: runtime.described(*TARGETS[target])),
        mock.patch.object(runtime, "usage", usage),
        mock.patch.object(runtime, "load", lambda launch, _: found.append(launch.code) or print),
    ):
        planner.plan(problem, forced=True).prepare()
    return found


@cache
def inspect(launch: Launch, target: str) -> Code:
    binary = runtime.compiled(launch, TARGETS[target][0])
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        words = [int(n or 1) for n in re.findall(r"_load_dword(?:x(\d))? [va]", text)]
        usage = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
        widest, matrix = 4 * max(words, default=0) or 2, text.count("v_mfma")
    else:
        text, ptx = resources(binary), binary.asm["ptx"]
        loads = re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", ptx)
        copies = re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (0x\w+)", ptx)
        widths = [int(count or 1) * int(bits) // 8 for count, bits in loads]
        usage = (r"REG:(\d+)", r"STACK:(\d+)")
        widest = max(widths + [int(size, 16) for size in copies])
        matrix = len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx))
    registers, spilled = (int(re.findall(pattern, text)[0]) for pattern in usage)
    if spilled and launch != launch.relaxed:
        return inspect(launch.relaxed, target)
    return Code(registers, spilled, binary.metadata.shared, widest, matrix)


def resources(binary: triton.compiler.CompiledKernel) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def is_aligned(problem: Problem, kernel: str) -> bool:
    """Whether a kernel reads the input, and each of its pixels or rows starts a 16-byte piece."""
    if kernel not in (*PRODUCTS, "stencil.stencil"):
        return False
    by_pixel = problem.channels_last and not kernel.startswith("banded")
    elements = problem.channels if by_pixel else problem.width.size
    return elements % tiles.vector(problem) == 0


def faults(problem: Problem, launch: Launch, target: str) -> list[str]:
    code = inspect(launch, target)
    found = {
        "spills": code.spilled_bytes > 0,
        "too much shared memory": code.shared_bytes > SHARED_BYTES[target],
        "narrow loads": code.load_bytes < 16 and is_aligned(problem, launch.kernel),
        "no matrix instruction": launch.kernel in PRODUCTS and not code.matrix_instructions,
    }
    return [fault for fault, holds in found.items() if holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--layer", nargs="+", default=[""], help="parts of a case's name")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16", "fp32"])
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    options = parser.parse_args()
    device = torch.device("cpu")
    cases = expand(all_layers(), device, options.dtype, options.layout, ["train"])
    cases = [case for case in cases if any(part in case.name for part in options.layer)]
    seen, faulty = set(), set()
    for case, target in product(cases, options.target):
        problem = case.problem(device)
        print(case.name, target)
        for launch in launches(problem, target):
            key, found = (launch, target), faults(problem, launch, target)
            if found or key not in seen:
                fields = [f"{k.replace('_', ' ')} {v}" for k, v in inspect(*key)._asdict().items()]
                line = ", ".join([*fields, *map(str.upper, found)])
                print(f"  {launch.kernel:<20}{line}", flush=True)
            seen.add(key)
            if found:
                faulty.add(key)
    print(f"{len(faulty)} of {len(seen)} kernels have faults, with Triton {triton.__version__}")
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
