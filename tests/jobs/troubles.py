"""Small jobs that go wrong, all at once: `troubles.py FOLDER [SCENARIO...]`. Ranks are forked, to import torch once.

Rank 0's callback appends to FOLDER/SCENARIO.jsonl. A hung scenario is ended with SIGKILL once that file has a line.
"""

import contextlib
import ctypes
import datetime
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import sdp_profile
from sdp_rules import Crash, Hang, Straggler

HUNG = ("sleep", "sigstop", "gil", "loader", "mismatch", "uneven_barrier", "uneven_range", "dead", "timeout")
ENDING = ("straggler", "pauses", "uneven_exit", "exception", "monitor_killed", "stop")
STEP_S, FAULT_STEP, PAUSE_S = 0.04, 10, 5
RANKS = {"sleep": 3, "exception": 3}


class Data(torch.utils.data.Dataset):
    def __init__(self, length, stuck_at=None):
        self.length, self.stuck_at = length, stuck_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.stuck_at:
            threading.Event().wait()
        return torch.ones(4)


def wait_for_a_lock():
    time.sleep(600)


def evaluate():
    time.sleep(PAUSE_S)


class SlowToSave:
    def __reduce__(self):
        time.sleep(PAUSE_S)
        return dict, ()


def slow_backend(graph, _inputs):
    time.sleep(PAUSE_S)
    return graph.forward


def pause(step, model, folder):
    """Each takes longer than the Hang rule's timeout, while the other rank waits."""
    if step == FAULT_STEP:
        with torch.no_grad():
            for batch in DataLoader(Data(PAUSE_S * 4)):
                model.module(batch)
                time.sleep(0.25)
    elif step == FAULT_STEP + 2:
        evaluate()
    elif step == FAULT_STEP + 4:
        torch.save(SlowToSave(), folder / "pauses.pt")
    elif step == FAULT_STEP + 6:
        torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))


def fail(scenario):
    if scenario in ("sleep", "timeout"):
        wait_for_a_lock()
    elif scenario == "sigstop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif scenario == "gil":
        ctypes.PyDLL(None).sleep(600)
    elif scenario == "mismatch":
        dist.barrier()
    elif scenario == "dead":
        if os.fork() == 0:  # it keeps the sockets open, so that gloo notices no more than NCCL would
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)
    elif scenario == "exception":
        try:
            raise ValueError("the loss is <b>NaN</b>")
        finally:
            dist.destroy_process_group()
            time.sleep(1)  # the other ranks' errors come first


def events(folder, scenario):
    path = folder / f"{scenario}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def train(scenario, rank, folder):
    os.setsid()
    size, step, stopping = RANKS.get(scenario, 2), 0, []

    def on_finding(finding):
        where = {"step": step, "rank": rank, "main_thread": threading.current_thread() is threading.main_thread()}
        with open(folder / f"{scenario}.jsonl", "a") as file:
            file.write(json.dumps(finding.to_dict() | where) + "\n")

    rules = [Hang(timeout=30 if scenario == "timeout" else 3), Crash()]
    rules += [Straggler()] if scenario in ("straggler", "stop") else []
    actions = ["Straggler=stop"] if scenario == "stop" else []
    sdp_profile.attach(folder / scenario, rules=rules, on_finding=on_finding, actions=actions)
    if scenario == "stop":
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(rank))
    dist.init_process_group("gloo", (folder / f"{scenario}.store").as_uri(), world_size=size, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    length = {"straggler": 10**5, "stop": 10**5, "monitor_killed": 10**5}.get(scenario, 25)
    length -= 3 * (scenario.startswith("uneven") and rank == 1)
    data = Data(length, FAULT_STEP if scenario == "loader" and rank == 1 else None)
    for batch in [torch.ones(1, 4)] * length if scenario == "uneven_range" else DataLoader(data):
        if scenario == "timeout" and step == FAULT_STEP and rank == 0:
            options = dist.AllreduceOptions()
            options.timeout = datetime.timedelta(seconds=8)
            dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
        if rank == 1 and step == FAULT_STEP:
            fail(scenario)
        if rank == 0 and scenario == "pauses":
            pause(step, model, folder)
        told = [event["event"] for event in events(folder, scenario) if event["ranks"] == [1]]
        if rank == 1 and ((scenario == "straggler" and step >= 60 and not told) or scenario == "stop"):
            time.sleep(3 * STEP_S)
        time.sleep(STEP_S)
        model(batch).sum().backward()
        optimizer.step()
        step += 1
        if length == 10**5:
            done = "cleared" in told or len(stopping) > 0 or step > 1500
            if scenario == "monitor_killed":
                monitors = psutil.Process().children()
                for monitor in monitors if step > FAULT_STEP else ():
                    stopping.append(rank)
                    monitor.kill()
                done = done and step > 60 if rank == 0 else True
            agreed = torch.tensor(int(done))
            dist.all_reduce(agreed, dist.ReduceOp.MIN)
            if agreed:
                break
    if scenario != "uneven_exit":
        dist.barrier()
    (folder / f"{scenario}.{rank}.done").write_text(json.dumps({"steps": step, "signals": len(stopping)}))


def main(folder, scenarios):
    fork = multiprocessing.get_context("fork")
    jobs = {
        name: [fork.Process(target=train, args=(name, rank, folder)) for rank in range(RANKS.get(name, 2))]
        for name in scenarios
    }
    for ranks in jobs.values():
        for process in ranks:
            process.start()
    deadline = time.monotonic() + 150
    while jobs:
        time.sleep(0.2)
        for name, ranks in list(jobs.items()):
            hung = name in HUNG and events(folder, name)
            if hung or time.monotonic() > deadline or not any(process.is_alive() for process in ranks):
                for process in jobs.pop(name):
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or HUNG + ENDING)
