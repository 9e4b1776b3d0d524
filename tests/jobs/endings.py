"""Ways for a job on the engine to end. One process forks a pair of ranks for each, and prints how they exited."""

import gc
import json
import os
import sys
import time

import torch
import torch.distributed as dist

import sdp_core.torch_smddp  # noqa: F401


def destroy(rank):
    dist.destroy_process_group()


def nothing(rank):
    pass


def in_flight(rank):
    for _ in range(5):
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda future: future.value()[0].sum())


def unmatched(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(10), async_op=True)
    else:
        while not os.path.exists(f"{store}.0.exited"):
            time.sleep(0.05)


def unmatched_destroy(rank):
    unmatched(rank)
    dist.destroy_process_group()


def crash(rank):
    if rank == 0:
        raise ValueError("the job's own error")
    dist.all_reduce(torch.ones(10))


gc.freeze()  # each rank's last collection then leaves out torch's own objects, which take most of a second
children = {}
for ending in (destroy, nothing, in_flight, unmatched, unmatched_destroy, crash):
    for nodes in ("00", "01"):
        store = f"{sys.argv[1]}/{ending.__name__}-{nodes}"
        for rank in (0, 1):
            if pid := os.fork():
                children[pid] = store, rank
                continue
            os.environ["GROUP_RANK"] = nodes[rank]
            dist.init_process_group("smddp", f"file://{store}", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(10))
            ending(rank)
            sys.exit()  # through the interpreter's own shutdown

statuses = {}
while children:
    pid, status = os.wait()
    store, rank = children.pop(pid)
    open(f"{store}.{rank}.exited", "w").close()
    statuses.setdefault(os.path.basename(store), [None, None])[rank] = os.waitstatus_to_exitcode(status)
print(json.dumps(statuses))
