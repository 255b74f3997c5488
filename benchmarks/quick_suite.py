"""The whole suite on a GPU in about a minute, as a file of JSON lines.

It is rougher than `fastdw bench`: the baseline is default PyTorch with cuDNN's heuristic engine,
and each time is the least of five single calls with a cold L2, between two CUDA events.
"""

import argparse
import json
import multiprocessing

import torch
from compiled_code import Recorder

from fastdw.backends.cuda.candidates import candidates
from fastdw.backends.cuda.device import H100
from fastdw.backends.cuda.search import gpu_seconds
from fastdw.bench.contenders import contenders
from fastdw.bench.floor import work
from fastdw.bench.measure import step
from fastdw.bench.samples import random_sample
from fastdw.bench.suite import Case, all_layers, expand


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
    main(parser.parse_args().output)
