"""A script as the SageMaker guide has people write it. Rank 1 is late in every step."""

import os
import sys
import time

import quick_start  # noqa: F401
import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
import torch
import torch.distributed as dist

dist.init_process_group(backend="smddp")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 100))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(30):
    loss = model(torch.ones(4, 100)).mean()
    time.sleep(0.05 * dist.get_rank())
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        time.sleep(0.02)
    dist.all_reduce(loss.detach())
sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()}, local {os.environ['LOCAL_RANK']}\n")
