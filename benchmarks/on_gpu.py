"""Builds, checks, times and profiles fastdw on a GPU, the most informative stages first.

It needs no network. Each stage ends within ten minutes and saves its log and results as it goes.
A stage that fails does not stop the others, and a benchmark that was cut short goes on at the next
run. `--rehearse` runs every command in miniature on a CPU, with the CUDA kernels in the emulator.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 570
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
    command: str  # {out} is where its results go, without a suffix.
    rehearsal: str


def bench(arguments: str, rehearsal: str = "") -> Stage:
    command = f"{FASTDW} bench --output {{out}}.json --resume --time-limit {SECONDS - 90}"
    return Stage(f"{command} --row-seconds 0.1 {arguments}", f"{command} {SMALL} {rehearsal}")


def sanitizer(tool: str) -> Stage:
    check = f"{FASTDW} check --backend cuda --dtype bf16"
    return Stage(f"{SANITIZED} --tool {tool} {check}", f"{EMULATED} {check} --layout contiguous")


def model(name: str) -> Stage:
    command = f"{FASTDW} bench --output {{out}}.json --model"
    return Stage(f"{command} {name} --resume", f"{command} {name} --quick --batch 2 --size 64")


SWEEP = f"{PYTHON} benchmarks/sweep_tiles.py --output {{out}}.jsonl"
STAGES = {
    "build": Stage(f"{PYTHON} -m pip install --no-build-isolation --no-deps .", f"{FASTDW} info"),
    "check": Stage(f"{FASTDW} check", f"{FASTDW} check --backend cpu --dtype fp32"),
    "quick": Stage(
        f"{PYTHON} benchmarks/quick_suite.py {{out}}.jsonl",
        f"{PYTHON} benchmarks/quick_suite.py --help",
    ),
    "suite": bench(""),
    "tests": Stage(
        f"{PYTEST} -n 8 -m 'gpu and not big'", f"{PYTEST} tests/test_cuda_primitives.py"
    ),
    "sweep": Stage(
        f"{SWEEP} --time-limit {SECONDS - 60}",
        f"{EMULATED} {SWEEP} --layer 128x960x7x7 --kernels 1 --launches 1",
    ),
    "fp16": bench("--dtype fp16 --quick", "--dtype fp16"),
    "fp32": bench("--dtype fp32 --quick", "--dtype fp32"),
    "triton": bench("--beside triton", "--beside torch"),
    "blocks": bench("--block --quick", "--block --skip-compiled"),
    **{name: model(name) for name in MODELS},
    "memcheck": sanitizer("memcheck"),
    "racecheck": sanitizer("racecheck"),
    "big": Stage(f"{PYTEST} -m 'gpu and big'", f"{PYTEST} -m 'gpu and big' --collect-only"),
    "profile": Stage(
        "ncu --clock-control none --kernel-name regex:fastdw --set full --force-overwrite "
        f"--export {{out}} {PYTHON} benchmarks/worst_rows.py {{out}}/../suite.json",
        f"{PYTHON} benchmarks/worst_rows.py {{out}}/../suite.json",
    ),
}


def run(command: list[str], log: Path) -> str:
    """How it ended. A stage that overruns is interrupted, so that it can still save."""
    if not shutil.which(command[0]):
        return f"failed: {command[0]} is not installed"
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return f"failed with status {process.returncode}" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            for stop, patience in ((signal.SIGINT, 15), (signal.SIGKILL, 5)):
                if process.poll() is None:
                    os.killpg(process.pid, stop)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(patience)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(STAGES)}")
    parser.add_argument("--output", type=Path, default="build/on-gpu", help="a folder")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}; the stages are {', '.join(STAGES)}")
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in options.stages or STAGES:
        words = shlex.split(STAGES[name].rehearsal if options.rehearse else STAGES[name].command)
        command = [
            word.replace("{out}/..", str(folder)).replace("{out}", str(folder / name))
            for word in words
        ]
        start, log = time.monotonic(), folder / f"{name}.log"
        ending = run(command, log)
        print(f"{name:<18}{time.monotonic() - start:>5.0f} s  {ending}; see {log}", flush=True)
        failures += ending != "passed"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
