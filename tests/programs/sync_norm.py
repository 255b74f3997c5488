"""Two processes with half a batch each train under SyncBatchNorm as one does with all of it."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

from fastdw.nn.acnet import ACBlock
from fastdw.nn.conv_bn_act import ConvBNAct2d


def synchronised(norm, input):
    """Torch's own forward needs a GPU, so this one gathers the batch."""
    from torch.distributed.nn.functional import all_gather

    whole = nn.BatchNorm2d.forward(norm, torch.cat(all_gather(input.contiguous())))
    return whole.chunk(2)[dist.get_rank()]


def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    nn.SyncBatchNorm.forward = synchronised
    torch.manual_seed(0)
    model = nn.Sequential(
        ACBlock(4, 4, 3, padding=1, groups=4),
        ACBlock(4, 4, 3, padding=1),
        ConvBNAct2d(4, 4, 3, padding=1, activation="silu"),
    )
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    input, grad = torch.randn(2, 6, 4, 5, 5)
    expected, output = model(input), shared(input.chunk(2)[rank])
    expected.backward(grad)
    output.backward(grad.chunk(2)[rank])
    for parameter in shared.parameters():
        dist.all_reduce(parameter.grad)
    torch.testing.assert_close(
        [output, *shared.buffers(), *[parameter.grad for parameter in shared.parameters()]],
        [expected.chunk(2)[rank], *model.buffers(), *[p.grad for p in model.parameters()]],
        atol=2e-4,
        rtol=1e-4,
    )
    torch.testing.assert_close(shared.eval()(input), model.eval()(input), atol=1e-4, rtol=1e-4)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
    print("equal")
