"""A small job with no import of ours, under torchrun, mpirun, mp.spawn or plain Python. It prints its weights' hash."""

import argparse
import hashlib
import os
import sys
import time

import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn


class Data(torch.utils.data.Dataset):
    def __init__(self, length, rank, sleep_s):
        self.length, self.rank, self.sleep_s = length, rank, sleep_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.sleep_s)
        return torch.randn(64, generator=torch.Generator().manual_seed(index * 8 + self.rank))


def train(rank, size, args):
    if size > 1:
        dist.init_process_group("gloo", init_method=args.store or "env://", rank=rank, world_size=size)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 600), nn.Linear(600, 1))
    model = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.Adam(model.parameters())
    workers = {"num_workers": 1, "multiprocessing_context": args.workers} if args.workers else {}
    loader = torch.utils.data.DataLoader(Data(args.steps * 16, rank, args.sleep), 16, shuffle=True, **workers)
    for step, batch in enumerate(loader):
        if step == args.fail_at:
            raise ValueError("the job's own error")
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if args.progress and rank == 0:
            print(step, time.time_ns(), flush=True)
    weights = repr([parameter.tolist() for parameter in model.parameters()]).encode()
    sys.stdout.write(f"weights {hashlib.sha256(weights).hexdigest()}\n")
    if size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--sleep", type=float, default=0)
    parser.add_argument("--fail-at", type=int)
    parser.add_argument("--workers")
    parser.add_argument("--start")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--store")
    parser.add_argument("--progress", action="store_true")
    args = parser.parse_args()
    if args.start:
        torch.multiprocessing.start_processes(train, (args.ranks, args), nprocs=args.ranks, start_method=args.start)
    else:
        rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0)
        train(int(rank), int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE", 1)), args)
