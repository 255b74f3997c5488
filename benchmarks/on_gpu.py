"""Builds, checks, times and profiles fastdw on a GPU, the most informative stages first.

It needs no network. Each stage has a time limit, and saves its log and results as it goes; the
limits up to `fp16` add up to about twenty minutes. A stage that fails does not stop the others, and
a benchmark that was cut short goes on when it is run again. `--rehearse` runs every command in
miniature on a CPU, with the CUDA kernels in the emulator.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LONG = 540  # Seconds.
PYTHON = shlex.quote(sys.executable)
FASTDW, PYTEST = f"{PYTHON} -m fastdw", f"{PYTHON} -m pytest -q"
MODELS = (
    "legacy_xception",
    "mobilenetv2_100",
    "efficientnet_b0",
    "convnext_tiny",
    "convmixer_1536_20",
)
EMULATED = "env FASTDW_CUDA_EMULATE=1"
# Without torch's caching allocator, each tensor has bounds of its own.
SANITIZED = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1"
SMALL = "--shape 2x16x12x12 --row-seconds 0.01"


class Stage(NamedTuple):
    seconds: int
    commands: Sequence[str]  # They run side by side. {out} is where results go, without a suffix.
    rehearsal: str


def bench(seconds: int, arguments: str, rehearsal: str = "") -> Stage:
    command = f"{FASTDW} bench --output {{out}}.json --resume --time-limit {seconds - 25}"
    return Stage(seconds, [f"{command} {arguments}"], f"{command} {SMALL} {rehearsal}")


def models(seconds: int, names: str, arguments: str = "--mode eager graphed --pass train") -> Stage:
    command = f"{FASTDW} bench --output {{out}}.json --resume --model"
    small = f"{names.split()[0]} --quick --batch 2 --size 64 --pass train"
    return Stage(seconds, [f"{command} {names} {arguments}"], f"{command} {small}")


def sanitizer(tool: str) -> Stage:
    check = f"{FASTDW} check --backend cuda --dtype bf16"
    rehearsal = f"{EMULATED} {check} --layout contiguous"
    return Stage(LONG, [f"{SANITIZED} --tool {tool} {check}"], rehearsal)


def sweep(seconds: int, dtype: str, *layers: str) -> Stage:
    command = f"{PYTHON} benchmarks/sweep_tiles.py --output {{out}}.jsonl --dtype {dtype}"
    chosen = shlex.join(f"--layer={layer}" for layer in layers)
    rehearsal = f"{EMULATED} {command} --layer 128x960x7x7 --kernels 1 --launches 1"
    return Stage(seconds, [f"{command} --time-limit {seconds - 30} {chosen}"], rehearsal)


def warming(seconds: int, *arguments: str) -> Stage:
    """Fills the kernel cache for later stages. They share the GPU, so their times mean nothing."""
    command = f"env FASTDW_SEARCH_SECONDS=0 {FASTDW} bench --row-seconds 0.01 --output {{out}}"
    limit = f"--time-limit {seconds - 25}"
    commands = [f"{command}-{index}.json {limit} {each}" for index, each in enumerate(arguments)]
    return Stage(seconds, commands, f"{command}.json {SMALL}")


# The instructions' twins, and kernels that models use by default but `fastdw check` never reaches.
BEYOND_CHECK = (
    "tests/test_cuda_primitives.py",
    "tests/test_cuda_normalising.py",
    "tests/test_cuda_wide.py::test_any_tile_that_overlaps_its_steps",
    "tests/test_cuda_fusion.py::test_the_separable_forward_takes_them_too",
)
BLOCKS = "--quick --skip-compiled --pass train --block"
STAGES = {
    "build": Stage(
        120, [f"{PYTHON} -m pip install --no-build-isolation --no-deps ."], f"{FASTDW} info"
    ),
    "check": Stage(
        120,
        [f"{FASTDW} check --backend cuda --dtype {dtype}" for dtype in ("bf16", "fp16", "fp32")]
        + [f"{PYTEST} -n 8 -m gpu {' '.join(BEYOND_CHECK)}"],
        f"{FASTDW} check --backend cpu --dtype fp32",
    ),
    "suite": bench(360, ""),
    "warm": warming(
        100,
        *(f"--model {name} --mode eager --pass train" for name in MODELS),
        *(
            f"{BLOCKS} {kinds}"
            for kinds in ("bn-act xception-unit mobilenet-pair", "acnet do-conv")
        ),
    ),
    **{name: models(60, name) for name in MODELS},
    "blocks": bench(90, BLOCKS, "--skip-compiled --block"),
    "fp32": bench(60, "--dtype fp32 --quick", "--dtype fp32"),
    "fp16": bench(60, "--dtype fp16 --quick", "--dtype fp16"),
    "tests": Stage(
        LONG, [f"{PYTEST} -n 12 -m 'gpu and not big'"], f"{PYTEST} tests/test_cuda_primitives.py"
    ),
    "sweep-fp32": sweep(120, "fp32", "16x64x512x512 k3 p0", "64x8x512x512", "128x240x28x28 k5"),
    "memcheck": sanitizer("memcheck"),
    "compiled-blocks": bench(300, "--quick --block", "--skip-compiled --block bn-act"),
    "compiled-models": models(LONG, " ".join(MODELS), "--mode compiled --pass train"),
    "inference": models(300, " ".join(MODELS), "--mode eager graphed --pass forward"),
    "sweep": sweep(LONG, "bf16"),
    "triton": bench(LONG, "--beside triton", "--beside torch"),
    "quick": Stage(
        180,
        [f"{PYTHON} benchmarks/quick_suite.py {{out}}.jsonl"],
        f"{PYTHON} benchmarks/quick_suite.py benchmarks/results/h100-quick-suite.jsonl "
        "--chart {out}.png",
    ),
    "racecheck": sanitizer("racecheck"),
    "big": Stage(LONG, [f"{PYTEST} -m 'gpu and big'"], f"{PYTEST} -m 'gpu and big' --collect-only"),
    "profile": Stage(
        LONG,
        [
            "ncu --clock-control none --kernel-name regex:fastdw --set full --force-overwrite "
            f"--export {{out}} {PYTHON} benchmarks/worst_rows.py {{out}}/../suite.json"
        ],
        f"{PYTHON} benchmarks/worst_rows.py {{out}}/../suite.json",
    ),
}


def run(commands: Sequence[list[str]], log: Path, seconds: float) -> str:
    """How they ended. One that overruns is interrupted, so that it can still save."""
    if missing := [command[0] for command in commands if not shutil.which(command[0])]:
        return f"failed: {missing[0]} is not installed"
    processes: list[subprocess.Popen] = []
    with log.open("w") as file:
        try:
            for command in commands:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"},
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                processes.append(process)
            late = still_running(processes, seconds)
            if statuses := [process.returncode for process in processes if process.returncode]:
                return f"failed with status {statuses[0]}"
            return "ran out of time" if late else "passed"
        finally:
            for stop, patience in ((signal.SIGINT, 15), (signal.SIGKILL, 5)):
                for process in still_running(processes, 0):
                    os.killpg(process.pid, stop)
                still_running(processes, patience)


def still_running(processes: Sequence[subprocess.Popen], seconds: float) -> list[subprocess.Popen]:
    """Those that have not ended after this long."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    return [process for process in processes if process.poll() is None]


def words(command: str, out: Path) -> list[str]:
    return [
        word.replace("{out}/..", str(out.parent)).replace("{out}", str(out))
        for word in shlex.split(command)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(STAGES)}")
    parser.add_argument("--output", type=Path, default="build/on-gpu", help="a folder")
    parser.add_argument(
        "--time-limit", type=float, default=math.inf, help="stops before a stage that could pass it"
    )
    parser.add_argument("--resume", action="store_true", help="skips the stages that have a log")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}; the stages are {', '.join(STAGES)}")
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    failures, deadline = 0, time.monotonic() + options.time_limit
    for name in options.stages or STAGES:
        stage, start, log = STAGES[name], time.monotonic(), folder / f"{name}.log"
        if options.resume and log.exists():
            continue
        if start + stage.seconds > deadline:
            print(f"Stopped before {name}, which may take {stage.seconds} s; --resume goes on")
            break
        commands = [stage.rehearsal] if options.rehearse else stage.commands
        seconds = LONG if options.rehearse else stage.seconds
        ending = run([words(command, folder / name) for command in commands], log, seconds)
        print(f"{name:<18}{time.monotonic() - start:>5.0f} s  {ending}; see {log}", flush=True)
        failures += ending != "passed"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
