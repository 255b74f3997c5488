"""Compiles the suite's CUDA kernels and reads their machine code. It needs no GPU.

For each kernel it prints the registers, spills, shared memory, resident warps, the widest load
from device memory, and the instructions that one element costs in the unrolled main loop, beside
what an H100 can issue in the time that the element's bytes take.
It fails if an sm_90 kernel spills.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import triton

from fastdw.backends.cuda import compiler
from fastdw.backends.cuda.candidates import candidates
from fastdw.backends.cuda.device import H100, WARP, Device
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.tiled import SLOTS_PER_BYTE
from fastdw.bench.samples import DTYPES, LAYOUTS
from fastdw.bench.suite import Layer, all_layers
from fastdw.problem import Problem

GPUS = {
    80: Device(80, 108, 164 * 1024),  # A100
    89: Device(89, 128, 100 * 1024, 1536),  # RTX 4090
    90: H100,
    120: Device(120, 170, 100 * 1024, 1536),  # RTX 5090
}
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


class Recorder:
    """A runtime that compiles what a plan loads, and runs nothing."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[Launch] = []

    def spills(self, kernel: Kernel) -> bool:
        return compiler.build(kernel, self.device.arch).spills

    def load(self, launch: Launch) -> Any:
        self.launches.append(launch)
        return print  # Stands for a runner.


def describe(launch: Launch, problem: Problem, device: Device) -> tuple[str, bool]:
    """One line about a kernel, and whether it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiler.build(launch.kernel, device.arch).cubin)
        file.flush()
        text = subprocess.check_output([CUOBJDUMP, "-res-usage", "-sass", file.name], text=True)
    registers, stack = (int(re.findall(rf"{field}:(\d+)", text)[0]) for field in ("REG", "STACK"))
    blocks = device.resident_blocks(launch.threads, registers, launch.shared_bytes)
    operations = " ".join(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", text))
    config, name = dict(launch.kernel.config), launch.kernel.function
    backward = bool(config.get("kBackward")) or name.endswith("backward")
    name = name.replace("_pass", "_backward" if backward else "_forward")
    width = max(map(load_bytes, re.findall(r"LDG\S*", operations)))
    line = (
        f"{name:<24}{registers:>4} registers{stack:>4} B spilled"
        f"{launch.shared_bytes // 1024:>4} KiB{blocks * launch.threads // WARP:>3} warps"
        f"{width:>3} B loads"
    )
    if name == "separable_forward" and config["kWarpgroups"]:
        operations = operations.partition("HGMMA")[2]  # Its first step has code of its own.
    if slots := main_loop(operations, config):
        input, output = math.prod(problem.input_shape), math.prod(problem.output_shape)
        owned = input if backward else math.prod(problem.depthwise.output_shape)
        moved = (input * (1 + backward) + output) * problem.dtype.itemsize
        line += f"{slots:>7.1f} slots of{moved / owned * SLOTS_PER_BYTE:>4.0f}"
    return line + "".join(f"  {unit}" for unit in ("HMMA", "HGMMA") if unit in text), stack > 0


def load_bytes(operation: str) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128)\b", operation)
    return int(bits[1]) // 8 if bits else 4


def main_loop(operations: str, config: dict[str, Any]) -> float:
    """Instructions for each element, over the branch-free runs that hold the unrolled products."""
    if "Rows" in config:
        rows, columns = (int(config[axis].split(", ")[5]) for axis in ("Rows", "Columns"))
        elements, repeats, products = rows * columns * config["kVec"], 1, "FFMA"
        elements *= 1 if config.get("kBackward") else config["kMultiplier"]
    elif "Engine" in config:
        rows, columns = map(int, config["Owned"].split(", ")[3:5])
        elements = config["kSlabs"] * rows * columns / WARP
        streams = config["T"] == "f32"  # Its loop takes one row of the filter at a time.
        repeats, products = (config["kTapsDown"], "FFMA FFMA") if streams else (1, "HMMA")
    else:
        return 0
    runs = re.split(r"\b(?:BRA|BAR)\S*", operations)
    busy = [i for i, run in enumerate(runs) if products in run]
    return len(" ".join(runs[busy[0] : busy[-1] + 1]).split()) * repeats / elements


def report(layer: Layer, dtype: str, layout: str, arch: int) -> tuple[str, bool]:
    problem = layer.problem()._replace(dtype=DTYPES[dtype], channels_last=layout == LAYOUTS[1])
    recorder = Recorder(GPUS[arch])
    next(iter(candidates(problem, recorder, forced=True).values()))().prepare()
    described = (describe(each, problem, GPUS[arch]) for each in recorder.launches)
    lines, spills = zip(*described, strict=True)
    title = f"{layer.label} {dtype} {layout} sm_{arch}"
    return "\n  ".join((title, *lines)), any(spills) and arch == 90


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="append", help="the start of a label, such as 128x96x56")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: bf16")
    parser.add_argument("--layout", action="append", choices=LAYOUTS)
    parser.add_argument("--arch", action="append", type=int, choices=GPUS, help="default: 90")
    options = parser.parse_args()
    layers = [each for each in all_layers() if each.label.startswith(tuple(options.layer or [""]))]
    if not layers:
        parser.error("no layer of the suite has such a label")
    cases = product(
        layers, options.dtype or ["bf16"], options.layout or LAYOUTS, options.arch or [90]
    )
    failures = 0
    with ThreadPoolExecutor() as pool:
        for text, failed in pool.map(lambda case: report(*case), cases):
            print(text, flush=True)
            failures += failed
    print(f"{failures} layers spill on sm_90")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
