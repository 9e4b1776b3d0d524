"""Training loops that trip up recorders. Each is recorded into a folder of its own, in one 2-rank job."""

import contextlib
import gc
import io
import itertools
import os
import pickle
import sys
import time
import types
import warnings
from pathlib import Path

import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

from sdp_core import session

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


class Data(Dataset):
    def __init__(self, length=24, sleep_s=0.0, spin_s=0.0):
        self.length, self.sleep_s, self.spin_s = length, sleep_s, spin_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.sleep_s:
            time.sleep(self.sleep_s)
        until = time.thread_time() + self.spin_s
        while time.thread_time() < until:
            pass
        return torch.full((8,), index / 100)


def net(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Linear(16, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def fit(model, batches, optimizer=None):
    optimizer = optimizer or sgd(model)
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@loop
def epochs():
    model, optimizer, loader = DDP(net()), None, DataLoader(Data(22), 4)
    for _ in range(3):
        optimizer = fit(model, loader, optimizer)


@loop
def accumulation():
    model = DDP(net())
    optimizer = sgd(model)
    for number, batch in enumerate(DataLoader(Data(48), 4), 1):
        with model.no_sync() if number % 3 else contextlib.nullcontext():
            model(batch).sum().backward()
        if number % 3 == 0:
            optimizer.step()


@loop
def grad_scaler():
    model, scaler = DDP(net()), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    for number, batch in enumerate(DataLoader(Data(), 4)):
        scaler.scale(model(batch).sum() * (float("inf") if number in (0, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 65536


@loop
def two_optimizers():
    model = DDP(net())
    optimizers = sgd(model.module[0]), sgd(model.module[1])
    for batch in DataLoader(Data(), 4):
        model(batch).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


@loop
def gan_without_loader():
    players = [(model, sgd(model)) for model in (DDP(net()), DDP(net()))]
    for _ in range(6):
        for model, optimizer in players:
            fit(model, [torch.ones(4, 8)], optimizer)


@loop
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(net())
    fit(model, DataLoader(Data(), 4), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01))


@loop
def lbfgs():
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for batch in DataLoader(Data(), 4):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = (model(batch) - 1).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)


@loop
def optimizer_that_raises():
    model = net()
    optimizer = sgd(model)
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    fit(model, DataLoader(Data(), 4), optimizer)


@loop
def comm_hook():
    model = DDP(net())
    model.register_comm_hook(None, fp16_compress_hook)
    fit(model, DataLoader(Data(), 4))


@loop
def unused_parameters():
    fit(DDP(net(), find_unused_parameters=True), DataLoader(Data(), 4))


@loop
def join():
    model = DDP(nn.Linear(1, 1, bias=False))
    optimizer = sgd(model)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(6 - 2 * dist.get_rank()):
            optimizer.zero_grad()
            model(torch.full((1, 1), 4.0)).sum().backward()
            optimizer.step()
    assert model.module.weight.grad.item() == 4.0


@loop
def compiled_inside():
    fit(DDP(torch.compile(Block(), fullgraph=True, backend="aot_eager")), DataLoader(Data(), 4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net(nn.ReLU())

    def forward(self, batch):
        return self.layers(batch)


@loop
def compiled_outside():
    graphs = []
    model = torch.compile(DDP(Block()), backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings(record=True) as caught:
        fit(model, DataLoader(Data(), 4))
    assert not [warning for warning in caught if "monotonic" in str(warning.message)]
    assert max(sum(node.op.startswith("call") for node in graph.graph.nodes) for graph in graphs) == 3


@loop
def compiled_step():
    model = DDP(net())
    optimizer = sgd(model)

    @torch.compile(backend="eager")
    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    for batch in DataLoader(Data(), 4):
        step(batch)


@loop
def blocked_loader():
    fit(DDP(net()), DataLoader(Data(sleep_s=0.01), 4))


@loop
def forked_workers():
    fit(DDP(net()), DataLoader(Data(48, spin_s=0.005), 4, num_workers=2, multiprocessing_context="fork"))


@loop
def validation():
    model, optimizer = DDP(net()), None
    train, held_out = DataLoader(Data(), 4), DataLoader(Data(20, sleep_s=0.01), 5)
    for _ in range(3):
        optimizer = fit(model, train, optimizer)
        if dist.get_rank() == 0:
            for batch in held_out:
                with torch.no_grad():
                    model.module(batch)
        dist.barrier()


@loop
def zipped_loaders():
    fit(DDP(net()), (a + b for a, b in zip(DataLoader(Data(), 4), DataLoader(Data(), 4), strict=True)))


@loop
def no_loader():
    fit(DDP(net()), [torch.ones(5, 8)] * 6)


def one_ahead(loader):
    """As Accelerate's loaders do, to know which batch is the last."""
    iterator = iter(loader)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def validate(model, batches):
    for batch in batches:
        with torch.no_grad():
            model.module(batch)
        time.sleep(0.1)


@loop
def fetching_ahead():
    model, optimizer = DDP(net()), None
    train, held_out = DataLoader(Data(22), 4), DataLoader(Data(8), 4)
    for _ in range(3):
        optimizer = fit(model, one_ahead(train), optimizer)
        validate(model, one_ahead(held_out))


@loop
def two_batches_a_backward():
    model, optimizer = DDP(net()), None
    for _ in range(2):
        batches = iter(DataLoader(Data(32), 4))
        optimizer = fit(model, map(torch.cat, zip(batches, batches, strict=True)), optimizer)


@loop
def counted_batches():
    """As Lightning does: a pass stops at the loader's length, and so never runs out."""
    model, optimizer = DDP(net()), None
    train, held_out = DataLoader(Data(), 4), DataLoader(Data(8), 4)
    next(iter(train))
    length = len(train)
    for _ in range(3):
        optimizer = fit(model, itertools.islice(train, length), optimizer)
        validate(model, itertools.islice(held_out, 2))
        torch.save(model.state_dict(), os.devnull)
        time.sleep(0.05)


@loop
def one_rank_loads():
    """As Accelerate does with a stream: all ranks make iterators, and rank 0 fetches ahead for all."""

    def dispatched(loader):
        iterator = iter(loader)
        for _ in range(len(loader) // 2):
            both = torch.empty(8, 8) if dist.get_rank() else torch.cat([next(iterator), next(iterator)])
            dist.broadcast(both, 0)
            yield both.chunk(2)[dist.get_rank()]

    model, optimizer = DDP(net()), None
    train, held_out = DataLoader(Data(48), 4), DataLoader(Data(16), 4)
    for _ in range(2):
        optimizer = fit(model, one_ahead(dispatched(train)), optimizer)
        validate(model, dispatched(held_out))


@loop
def closure():
    model = net()
    optimizer = sgd(model)
    thresholds = gc.get_threshold()
    for number, batch in enumerate(DataLoader(Data(), 4), 1):
        gc.set_threshold(number, 10**6, 10**6)  # so that collections fall between any two of the recorder's lines
        optimizer.step(lambda batch=batch: time.sleep(0.03) or model(batch).sum().backward())
    gc.set_threshold(*thresholds)


@loop
def saved_through_memory():
    model, optimizer = DDP(net()), None
    for number, batch in enumerate(DataLoader(Data(), 4)):
        optimizer = fit(model, [batch], optimizer)
        if number in (1, 3):
            buffer = io.BytesIO()
            torch.save({"weights": torch.ones(250_000)}, buffer)
            gc.collect(0)
            time.sleep(0.2)
        if number == 3:
            Path(sys.argv[1], f"buffer-{dist.get_rank()}.pt").write_bytes(buffer.getvalue())


class Trainer:
    def _save_checkpoint(self, model):
        if dist.get_rank() == 0:
            for name in ("first", "second"):
                torch.save(model.state_dict(), Path(sys.argv[1], f"{name}.pt"))
                time.sleep(0.1)
        dist.barrier()


@loop
def saved_by_a_framework():
    session.stop()
    sys.modules["transformers.trainer"] = module = types.ModuleType("transformers.trainer")
    module.Trainer = Trainer
    session.start(Path(sys.argv[1], "saved_by_a_framework"))
    model, optimizer = DDP(net()), None
    for number, batch in enumerate(DataLoader(Data(), 4)):
        optimizer = fit(model, [batch], optimizer)
        if number == 3:
            Trainer()._save_checkpoint(model)
    del sys.modules["transformers.trainer"]


@loop
def sharded():
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if hasattr(fsdp, "fully_shard"):  # from torch 2.6
        model, mesh = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2)), init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fsdp.fully_shard(part, mesh=mesh)
        fit(model, DataLoader(Data(4 * 14, sleep_s=0.025 * dist.get_rank()), 4))


class Sleeps(nn.Module):
    def forward(self, batch):
        time.sleep(0.15)
        return batch


@loop
def validation_without_loader():
    model, optimizer = DDP(net()), None
    for number, batch in enumerate(DataLoader(Data(48), 4)):
        optimizer = fit(model, [batch], optimizer)
        if number in (5, 9):
            model.eval()
            time.sleep(0.5)
            model.train()


@loop
def teacher():
    model, frozen = DDP(net()), Sleeps()
    fit(model, map(frozen, DataLoader(Data(32), 4)))


@loop
def loss_module_and_logging():
    model, loss = DDP(net()), Sleeps()
    optimizer = sgd(model)
    for batch in DataLoader(Data(40), 4):
        loss(model(batch)).sum().backward()
        optimizer.step()
        time.sleep(0.1)


@loop
def new_loader_each_epoch():
    model, optimizer, loaders = DDP(net()), None, [DataLoader(Data(), 4) for _ in range(3)]
    for loader in loaders:
        for batch in loader:
            with torch.no_grad():
                model(batch)
            optimizer = fit(model, [batch], optimizer)


@loop
def loader_for_validation_alone():
    model, optimizer = DDP(net()), None
    for _ in range(2):
        optimizer = fit(model, [torch.ones(5, 8)] * 4, optimizer)
        for batch in DataLoader(Data(), 4):
            with torch.no_grad():
                model.module(batch)


def slow_logging():
    time.sleep(0.4)


@loop
def stalls():
    model, optimizer = DDP(net()), None
    for number, batch in enumerate(DataLoader(Data(4 * 24), 4)):
        optimizer = fit(model, [batch], optimizer)
        if number % 6 == 3 and dist.get_rank() == 1:
            slow_logging()


@loop
def pauses():
    model = DDP(net(nn.BatchNorm1d(16)))
    optimizer = sgd(model)
    for number, batch in enumerate(DataLoader(Data(), 4)):
        if number == 3:
            torch.save(model.module, Path(sys.argv[1], f"model-{dist.get_rank()}.pt"))
        if number == 4:
            pickle.dumps(batch)
            gc.collect()
        fit(model, [batch], optimizer)
        dist.all_reduce(torch.ones(3))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, function in LOOPS.items():
        session.start(Path(sys.argv[1], name))
        function()
        session.stop()
    dist.barrier()
    dist.destroy_process_group()
