"""Two ranks train a pose model; rank 0 takes commands from a queue that stands in for a GUI's socket.

Report: https://github.com/talmolab/sleap-nn/pull/471
Right answer: only rank 0 learns of the stop command, since a barrier carries no value. It leaves the loop for the
closing barrier while rank 1 starts another step and waits for gradients, and the job hangs (rank 0). All-reduce the
stop flag, so that all ranks leave the loop at the same step.
Run: torchrun --nproc-per-node 2 job74.py [--fixed]
"""

import queue
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)


class Controller:
    def __init__(self):
        self.inbox, self.should_stop = queue.SimpleQueue(), False

    def on_batch_end(self):
        if rank == 0 and not self.inbox.empty():
            self.should_stop = self.inbox.get() == "stop"
        if FIXED:
            votes = torch.tensor(int(self.should_stop))
            dist.all_reduce(votes)
            self.should_stop = bool(votes)
        else:
            dist.barrier()


layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 5, 1)]
model = DDP(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
controller = Controller()
for step in range(200):
    frames = torch.rand(8, 1, 48, 48)
    heatmaps = F.avg_pool2d(frames, 5, 1, 2).expand(-1, 5, -1, -1)
    loss = F.mse_loss(model(frames), heatmaps)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step == 90:
        controller.inbox.put("stop")  # the button in the GUI is pressed
    controller.on_batch_end()
    if controller.should_stop:
        break
if rank == 0:
    torch.save(model.module.state_dict(), "pose.pt")
dist.barrier()
dist.destroy_process_group()
