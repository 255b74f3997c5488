"""Runs a kernel of faults.cuh in the emulator. As a program, it takes the fault's name."""

import re
import sys
from pathlib import Path

import torch

from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.structs import FinishParams

HEADER = Path(__file__).with_suffix(".cuh")
THREADS = 64


def launch_of(fault, function="rotate", threads=THREADS, bytes_each=4):
    number = re.findall(r"^  (k\w+),$", HEADER.read_text(), re.MULTILINE).index(fault)
    # The cache does not know this header, so its text is made part of the key.
    config = (("kFault", number), ("kText", sum(HEADER.read_bytes())))
    kernel = Kernel(str(HEADER), function, FinishParams, 2, config)
    return Launch(kernel, 1, threads, threads * bytes_each, FinishParams(0, 0, 0, 0))


def rotate(fault):
    input, output = torch.arange(float(THREADS)), torch.empty(2 * THREADS)[:THREADS]
    Emulator().load(launch_of(fault))((input,), (output,))
    return output


def square(fault):
    input, output = torch.ones(128, 32, dtype=torch.bfloat16), torch.empty(128)
    Emulator().load(launch_of(fault, "square", *input.view(torch.uint8).shape))((input,), (output,))
    return output


if __name__ == "__main__":
    rotate(sys.argv[1])
