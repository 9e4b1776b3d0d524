"""A network labels the points of point clouds, and is scored on held-out clouds as training goes on.

Report: https://github.com/isl-org/Open3D-ML/pull/385
Right answer: the whole validation set is scored after every short epoch, which takes a large share of the run (one
process). Validate only every few epochs.
Run: python job79.py [--fixed]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
EPOCHS = 12
INTERVAL = 6 if FIXED else 1


def clouds(count):
    points = torch.randn(count, 3, 1024)
    return TensorDataset(points, (points[:, 0] > 0) + 2 * (points[:, 2] > 0))


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    confusion = torch.zeros(4, 4)
    for points, labels in loader:
        confusion += torch.bincount((4 * labels + model(points).argmax(1)).flatten(), minlength=16).view(4, 4)
    return (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).mean().item()


model = nn.Sequential(nn.Conv1d(3, 64, 1), nn.BatchNorm1d(64), nn.ReLU(), nn.Conv1d(64, 128, 1), nn.BatchNorm1d(128))
model.extend([nn.ReLU(), nn.Conv1d(128, 4, 1)])
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
train, valid = DataLoader(clouds(80), batch_size=8, shuffle=True), DataLoader(clouds(240), batch_size=8)
for epoch in range(1, EPOCHS + 1):
    model.train()
    for points, labels in train:
        loss = F.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if epoch % INTERVAL == 0:
        score = evaluate(model, valid)
        print(f"epoch {epoch} mean IoU {score:.3f}")
