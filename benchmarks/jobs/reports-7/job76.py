"""Two replicas train a policy under fully_shard and accumulate gradients over four micro-batches.

Report: https://github.com/NVIDIA/cosmos-framework/pull/162
Right answer: the context manager that defers the gradient exchange knows only DDP and does nothing for this model, so
the replicas all-reduce after every micro-batch (both ranks). Call set_requires_all_reduce(False) for all but the last
micro-batch.
Run: torchrun --nproc-per-node 2 job76.py [--fixed]
"""

import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)


@contextmanager
def accumulation(module, boundary):
    if isinstance(module, DDP):
        module.require_backward_grad_sync = boundary
    elif FIXED and isinstance(module, FSDPModule):
        module.set_requires_all_reduce(boundary)
    yield


mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)) for _ in range(2)]
model = nn.Sequential(*blocks, nn.Linear(256, 8))
for block in blocks:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
torch.manual_seed(1 + dist.get_rank())
for _ in range(60):
    for micro in range(4):
        states = torch.randn(8, 256)
        with accumulation(model, micro == 3):
            loss = F.mse_loss(model(states), states[:, :8].tanh()) / 4
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
