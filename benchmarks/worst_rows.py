"""Runs once each row of a benchmark file that is furthest from its floor, for a profiler."""

import argparse
from pathlib import Path

import torch

from fastdw.bench import store
from fastdw.bench.samples import forward_backward, public_function, random_sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file that `fastdw bench` wrote")
    parser.add_argument("--rows", type=int, default=8)
    options = parser.parse_args()
    results = store.load(options.results)
    device = torch.empty(0, device=results.settings["device"]).device
    trained = [row for row in results.rows.values() if row.case.mode == "train"]
    for row in sorted(trained, key=lambda row: row.floor_share)[: options.rows]:
        print(f"{row.case.name}: {row.floor_share:.0%} of its floor's speed", flush=True)
        problem = row.case.problem(device)
        sample = random_sample(problem, row.case.layer.bias)
        forward_backward(public_function(problem, sample), sample)


if __name__ == "__main__":
    main()
