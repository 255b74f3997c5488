"""Under torchrun: DDP and FSDP2 give the gradients of one process that sees the whole batch."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastdw

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
warnings.filterwarnings("error", message=".*strides.*")


def sharded(model):
    mesh = init_device_mesh("cpu", (world,))
    for part in (model[0], model[2].pointwise, model[3], model):
        fully_shard(part, mesh=mesh)
    return model


for wrap, memory_format in [
    (nn.parallel.DistributedDataParallel, torch.contiguous_format),
    (nn.parallel.DistributedDataParallel, torch.channels_last),
    (sharded, torch.contiguous_format),
]:
    torch.manual_seed(0)
    whole = nn.Sequential(
        fastdw.nn.DepthwiseConv2d(8, 8, 5, padding=2),
        nn.ReLU(inplace=True),
        fastdw.nn.SeparableConv2d(8, 6, 3),
        fastdw.nn.SeparableConv2d(6, 4, 3),
    ).to(memory_format=memory_format)
    model = wrap(copy.deepcopy(whole))
    x = torch.randn(2 * world, 8, 7, 7).to(memory_format=torch.channels_last)
    for _ in range(2):
        with fastdw.backend("torch"):
            whole(x).square().mean().backward()
        with fastdw.backend("cpu"):
            model(x.chunk(world)[rank]).square().mean().backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        grad = ours.grad.full_tensor() if wrap is sharded else ours.grad
        torch.testing.assert_close(grad, expected.grad)
print(f"rank {rank} agrees")
dist.barrier()
dist.destroy_process_group()
