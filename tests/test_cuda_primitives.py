"""Each twin of the emulator does what its instruction does."""

import pytest
import torch
from support import DTYPES, TESTS

from fastdw.backends import cuda
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.source import TYPE_NAMES, Kernel, Launch
from fastdw.backends.cuda.structs import FinishParams

HEADER = TESTS / "programs" / "primitives.cuh"


def results(runtime, dtype, data):
    # The cache does not know this header, so its text is made part of the key.
    config = (("T", TYPE_NAMES[dtype]), ("kText", sum(HEADER.read_bytes())))
    kernel = Kernel(str(HEADER), "primitives", FinishParams, 3, config)
    exact = torch.full((64, 32), -1, dtype=torch.int32, device=data.device)
    close = torch.empty(3, 32, device=data.device)
    runtime.load(Launch(kernel, 1, 32, 1024, FinishParams(0, 0, 0, 0)))((data,), (exact, close))
    return exact.cpu(), close.cpu()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_twins_match_the_hardware(dtype):
    integers = torch.randint(-8, 9, (512 // dtype.itemsize,)).to(dtype)
    floats = torch.randn(32, 4) * 3
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1 - 3 * 2**-11]
    floats[:9, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 65520.0, *ties])
    floats[9, 1] = torch.nan
    data = torch.cat([integers.view(torch.uint8), floats.flatten().view(torch.uint8)])
    twins = results(Emulator(), dtype, data)
    instructions = results(cuda.runtime_for(data.cuda().device), dtype, data.cuda())
    assert (twins[0] != instructions[0]).any(1).nonzero().flatten().tolist() == []
    torch.testing.assert_close(twins[1], instructions[1], rtol=5e-7, atol=0, equal_nan=True)
