"""The whole suite on a GPU in about a minute, as a file of JSON lines.

It is rougher than `fastdw bench`: the baseline is default PyTorch with cuDNN's heuristic engine,
and each time is the least of five single calls with a cold L2, between two CUDA events.
With --chart it times nothing and needs no GPU, but draws a file that an H100 wrote.
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import torch
from compiled_code import Recorder

from fastdw.backends.cuda.candidates import candidates
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.search import gpu_seconds
from fastdw.bench.chart import chart_png
from fastdw.bench.contenders import OURS, TORCH, contenders
from fastdw.bench.floor import Ceilings, work
from fastdw.bench.measure import step
from fastdw.bench.results import Results, Row, Timing
from fastdw.bench.samples import random_sample
from fastdw.bench.suite import Case, all_layers, expand

# As measured on an H100: a copy, the multiply-adds of fp32, bf16 and TF32, and an empty launch.
CEILINGS = Ceilings([(2**30, 3.0e12)], 25.8e12, {"bf16": 395e12, "fp32": 195e12}, 1.0e-6)


class QuickResults(Results):
    title = (
        "fastdw against default PyTorch on an H100. The baseline has neither cudnn.benchmark nor "
        "forced cuDNN, and is weaker than that of fastdw bench."
    )


def draw(lines: Path) -> bytes:
    found = map(json.loads, lines.read_text().splitlines())
    timed = {(row["group"], row["layer"], row["layout"]): row for row in found}
    results, cpu = QuickResults({}, {}, {}), torch.device("cpu")
    for case in expand(all_layers(), cpu, ["bf16"]):
        if row := timed.get((case.layer.group, case.layer.label, case.layout)):
            times = row[case.mode]
            passes = work(case.problem(cpu), case.layer.bias, case.mode == "train")
            timings = {name: Timing([times[name] / 1e6], 0, []) for name in (TORCH, OURS)}
            floor = CEILINGS.floor(passes, case.dtype)
            results.rows[case.name] = Row(case, "", times["bytes"], floor, timings)
    return chart_png(results)


def compile_for_h100(case: Case) -> None:
    problem = case.problem(torch.device("cpu"))
    next(iter(candidates(problem, Recorder(H100), forced=False).values()))().prepare()


def main(output: str) -> None:
    with multiprocessing.get_context("fork").Pool() as pool, open(output, "a") as file:
        device = torch.device("cuda", 0)
        cases = expand(all_layers(), device, passes=["train"])
        for case, _ in zip(cases, pool.imap(compile_for_h100, cases), strict=True):
            problem, layer = case.problem(device), case.layer
            sample = random_sample(problem, layer.bias)
            row = {"group": layer.group, "layer": layer.label, "layout": case.layout}
            for mode, train in (("forward", False), ("train", True)):
                times = {"bytes": sum(each.bytes for each in work(problem, layer.bias, train))}
                for name in ("torch", "fastdw"):
                    call = step(contenders("function", device)[name], problem, sample, train)
                    with torch.set_grad_enabled(train):
                        times[name] = round(gpu_seconds(device, call) * 1e6, 1)
                row[mode] = times
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the file that rows are added to")
    parser.add_argument("--chart", type=Path, help="a PNG file, for the bf16 rows of that file")
    options = parser.parse_args()
    if options.chart:
        options.chart.write_bytes(draw(Path(options.output)))
    else:
        main(options.output)
