"""A small job that meets a capture or `--stop-after` in the way that its first argument names."""

import os
import sys
import threading
import time

import quick_start  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

import sdp_profile

case = sys.argv[1]
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)


def step():
    with sdp_profile.step():
        model(torch.randn(32, 64)).sum().backward()


def steps(count):
    for _ in range(count):
        step()


if case == "exit":
    steps(7)
    sys.exit(3)
elif case == "thread":
    thread = threading.Thread(target=steps, args=(7,))
    thread.start()
    thread.join()
elif case == "catches":
    while True:
        try:
            step()
        except BaseException:
            print("caught")
elif case == "endless":
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    try:
        while not os.path.exists(sys.argv[2]):
            model(torch.randn(32, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.01)
    finally:
        print("cleaned up")
