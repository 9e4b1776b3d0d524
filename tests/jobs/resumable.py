"""A job with no import of ours that saves every 10 steps and resumes. In its first attempt, rank 1 dies at step 27."""

import os
import signal
import sys
import time

import quick_start  # noqa: F401
import torch
import torch.distributed as dist


def train(checkpoint, fault, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    first = torch.load(checkpoint)["step"] if os.path.exists(checkpoint) else 0
    for step in range(first, 40):
        if step == 27 and rank == 1 and not first:
            time.sleep(1.5)  # so that every step before this is in the traces
            if fault == "raise":
                raise KeyError("label")
            os.kill(os.getpid(), getattr(signal, fault))
        time.sleep(0.02)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if step % 10 == 9 and rank == 0:
            torch.save({"step": step + 1, "model": model.state_dict()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
    dist.barrier()


def join(rank, size, name):
    # A store of its own for each attempt: torchrun's would still hold the last attempt's addresses.
    dist.init_process_group("gloo", f"file://{sys.argv[1]}.store-{name}", rank=rank, world_size=size)
    train(sys.argv[1], sys.argv[2], rank)


if __name__ == "__main__":
    if "RANK" in os.environ:
        join(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["TORCHELASTIC_RESTART_COUNT"])
    else:
        size = int(sys.argv[3])
        torch.multiprocessing.start_processes(join, (size, os.getpid()), size, start_method="fork")
