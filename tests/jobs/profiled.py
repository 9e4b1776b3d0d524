"""Two gloo ranks under the PyTorch profiler: DDP in which rank 1 loads slowly, and then FSDP."""

import sys
import time
from pathlib import Path

import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile, schedule, tensorboard_trace_handler


class Data(torch.utils.data.Dataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 13

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return torch.randn(64)


def train(model, delay_s, folder):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    handler = tensorboard_trace_handler(str(folder), use_gzip=True)
    with profile(
        schedule=schedule(wait=1, warmup=1, active=10, repeat=1), record_shapes=True, on_trace_ready=handler
    ) as p:
        for batch in torch.utils.data.DataLoader(Data(delay_s)):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            p.step()


def layers():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 8))


dist.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel(layers()), 0.15 * dist.get_rank(), Path(sys.argv[1], "ddp"))
train(fully_shard(layers(), mesh=init_device_mesh("cpu", (2,))), 0, Path(sys.argv[1], "fsdp"))
dist.destroy_process_group()
