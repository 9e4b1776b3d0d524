"""A forecaster with attention returns a log from each step, and the logs are summed up when the epoch ends.

Report: https://github.com/sktime/pytorch-forecasting/pull/1924
Right answer: the logged tensors are still attached to the autograd graph, so part of every batch's graph stays alive
and memory grows all through the epoch (one process). Detach the logged tensors and store only their values.
Run: python job75.py [--fixed]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed, self.head = nn.Linear(1, width), nn.Linear(width, 24)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)

    def forward(self, history):
        hidden = self.embed(history[..., None])
        mixed, attention = self.attention(hidden, hidden, hidden, average_attn_weights=False)
        return self.head((hidden + mixed)[:, -1]), attention

    def training_step(self, history, future):
        predicted, attention = self(history)
        loss = F.l1_loss(predicted, future)
        importance = F.normalize(attention, dim=-1).mean((0, 1, 2))
        return loss, {"loss": loss, "importance": importance}


series = torch.sin(torch.arange(20000) / 4) + 0.1 * torch.randn(20000)
windows = series.unfold(0, 120, 1)
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
outputs = []
for _ in range(150):
    batch = windows[torch.randint(len(windows), (32,))]
    loss, log = model.training_step(batch[:, :96], batch[:, 96:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if FIXED:
        log = {name: value.detach().tolist() for name, value in log.items()}
    outputs.append(log)
summary = {name: torch.stack([torch.as_tensor(log[name]) for log in outputs]).mean(0) for name in outputs[0]}
print(f"loss {summary['loss'].item():.4f}, most attended position {summary['importance'].argmax().item()}")
