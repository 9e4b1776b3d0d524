"""Mistakes that only several ranks can make, and what looks like them. Each is recorded into a folder of its own."""

import contextlib
import sys
from pathlib import Path

import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from sdp_core import session

dist.init_process_group("gloo")
RANK = dist.get_rank()
DATA = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def sharded_loader():
    return DataLoader(DATA, 4, sampler=DistributedSampler(DATA))


def fit(model, loader=None, *, optimizer=None, around=contextlib.nullcontext, reduce=None, set_epoch=True):
    loader = loader or sharded_loader()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        if set_epoch and isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        with around():
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                if reduce:
                    reduce(model)
                optimizer.step()


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def healthy():
    fit(DDP(net()))


def bypassed():
    fit(DDP(net()).module)


def always_no_sync():
    model = DDP(net())
    fit(model, around=model.no_sync)


def head_outside():
    fit(nn.Sequential(DDP(net()), nn.Linear(8, 1)))


def different_rates():
    model = DDP(net())
    fit(model, optimizer=torch.optim.SGD(model.parameters(), 0.01 * (RANK + 1)))


def different_starts():
    fit(net(), reduce=average)


def averaged_by_hand():
    torch.manual_seed(0)
    fit(net(), reduce=average)


def zero():
    model = DDP(net())
    fit(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def joined():
    model = DDP(net())
    fit(model, DataLoader(DATA[:56] if RANK else DATA[56:], 4), around=model.join)


def no_set_epoch():
    fit(DDP(net()), set_epoch=False)


def own_shuffles():
    fit(DDP(net()), DataLoader(DATA, 8, shuffle=True))


def with_replacement():
    fit(DDP(net()), DataLoader(DATA, 8, sampler=RandomSampler(DATA, replacement=True)))


def needless_search():
    fit(DDP(net(), find_unused_parameters=True))


def needed_search():
    model = nn.Linear(8, 8)
    model.spare = nn.Linear(2, 2)
    fit(DDP(model, find_unused_parameters=True))


for name in sys.argv[2:]:
    torch.manual_seed(RANK)
    session.start(Path(sys.argv[1]) / name)
    globals()[name]()
    session.stop()
    dist.barrier()
dist.destroy_process_group()
