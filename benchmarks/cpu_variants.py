"""Times layers outside the suite on the CPU, by the method of `fastdw bench`.

python benchmarks/cpu_variants.py batch-1    # the suite's forward passes on one sample
python benchmarks/cpu_variants.py random     # thirty layers drawn from --seed
"""

import argparse
import math
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch

from fastdw.bench import suite
from fastdw.bench.run import run
from fastdw.bench.suite import Case, Layer

CPU = torch.device("cpu")
RANDOM_LAYERS = 30


def random_layer(draw: random.Random) -> Layer:
    """Of the sizes that the suite has on a CPU. A third are separable, as there."""
    while True:
        n, c = draw.randint(1, 8), round(2 ** draw.uniform(3, 10.5))
        dims = draw.choice([1, *[2] * 9])
        size = [draw.randint(7, 128) if dims == 2 else draw.randint(100, 4000) for _ in range(dims)]
        kernel = [draw.choice([3, 3, 3, 3, 3, 5, 5, 7, 9, 13])] * dims
        stride, dilation = [draw.choice([1, 1, 1, 2])] * dims, [draw.choice([*[1] * 9, 2])] * dims
        multiplier, bias = draw.choice([*[1] * 9, 2]), draw.random() < 0.3
        pointwise = draw.choice([0, 0, draw.randint(16, 768)])
        elements = n * c * multiplier * math.prod(size)
        if 1e5 < elements < 1e7 and elements * pointwise < 3e9:
            geometry = size, kernel, stride, suite.centred_padding(kernel, dilation), dilation
            group = "separable" if pointwise else "depthwise"
            return Layer(group, "random", n, c, *geometry, multiplier, bias, pointwise)


def cases(variant: str, seed: int) -> list[Case]:
    if variant == "batch-1":
        layers = [replace(layer, n=1) for layer in suite.layers_for(CPU)]
        return suite.expand(layers, CPU, passes=["forward"])
    draw = random.Random(seed)
    return suite.expand([random_layer(draw) for _ in range(RANDOM_LAYERS)], CPU)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variant", choices=("batch-1", "random"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--row-seconds", type=float, default=0.2)
    parser.add_argument("--output", type=Path, default="fastdw-bench.json")
    options = parser.parse_args()
    passed = run(
        cases(options.variant, options.seed),
        CPU,
        options.output,
        command=" ".join(sys.argv),
        interface="function",
        row_seconds=options.row_seconds,
        time_limit=math.inf,
        resume=False,
    )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
