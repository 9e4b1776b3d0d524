"""Two ranks train a network that predicts a property of molecules; the model class carries its own loss.

Report: https://github.com/ORNL/HydraGNN/pull/136
Right answer: the model is taken out of its DDP wrapper before training, so gradients are never averaged and each rank
trains a model of its own on half of the data (both ranks). Run the forward pass through the DDP wrapper.
Run: torchrun --nproc-per-node 2 job72.py [--fixed]
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
dist.init_process_group("gloo")


class MoleculeNet(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.embed, self.head = nn.Linear(8, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, atoms, bonds):
        hidden = self.embed(atoms)
        for layer in self.layers:
            hidden = hidden + F.relu(layer(bonds @ hidden))
        return self.head(hidden.mean(1)).squeeze(1)

    def loss(self, predicted, target):
        return F.mse_loss(predicted, target)


def train(network, criterion, loader, optimizer):
    for atoms, bonds, energy in loader:
        loss = criterion(network(atoms, bonds), energy)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


features = torch.randn(3840, 24, 8)
data = TensorDataset(features, torch.randn(3840, 24, 24).softmax(2), features.sum(2).mean(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=64, sampler=sampler)
model = DDP(MoleculeNet())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
criterion = model.module.loss
network = model if FIXED else model.module
for epoch in range(4):
    sampler.set_epoch(epoch)
    print(f"rank {dist.get_rank()} epoch {epoch} loss {train(network, criterion, loader, optimizer):.4f}")
torch.save(model.state_dict(), f"model-{dist.get_rank()}.pt")
dist.destroy_process_group()
