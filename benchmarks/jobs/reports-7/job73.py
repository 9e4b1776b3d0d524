"""A radiance field is fitted to rays: points are encoded, passed through an MLP and composited into colours.

Report: https://github.com/yenchenlin/nerf-pytorch/issues/42
Right answer: autograd's anomaly detection was left on, so every operation records a stack trace and every gradient is
checked for NaN (one process). Turn anomaly detection off.
Run: python job73.py [--fixed]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.autograd.set_detect_anomaly(not FIXED)
torch.manual_seed(0)


def encode(points):
    return torch.cat([points] + [wave(points * 2**band) for band in range(6) for wave in (torch.sin, torch.cos)], -1)


class Field(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width if depth else 39, width) for depth in range(8))
        self.density, self.colour = nn.Linear(width, 1), nn.Linear(width, 3)

    def forward(self, points):
        hidden = encode(points)
        for layer in self.layers:
            hidden = F.relu(layer(hidden))
        return F.softplus(self.density(hidden)).squeeze(-1), self.colour(hidden).sigmoid()


def render(field, directions, samples):
    depths = torch.linspace(2, 6, samples)
    density, colour = field(directions[:, None] * depths[:, None])
    thickness = density * 4 / samples
    weights = (1 - torch.exp(-thickness)) * torch.exp(thickness - thickness.cumsum(1))
    return (weights[..., None] * colour).sum(1)


rays = F.normalize(torch.randn(20000, 3), dim=1)
pixels = rays.abs()
coarse, fine = Field(), Field()
optimizer = torch.optim.Adam([*coarse.parameters(), *fine.parameters()], lr=5e-4)
for step in range(120):
    chosen = torch.randint(len(rays), (64,))
    loss = F.mse_loss(render(coarse, rays[chosen], 16), pixels[chosen])
    loss = loss + F.mse_loss(render(fine, rays[chosen], 48), pixels[chosen])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.4f}")
