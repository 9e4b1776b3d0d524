"""A small recogniser of yes and no trains for a few short epochs; its loaders use a spawned worker.

Report: https://github.com/k2-fsa/icefall/pull/1215
Right answer: a worker process is started anew for each epoch and each validation, which takes far longer than the
training (one process). Keep the workers alive with persistent_workers=True.
Run: python job77.py [--fixed]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Utterances(Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.first + index)
        words = torch.randint(2, (8,), generator=generator).repeat_interleave(75)
        return torch.randn(23, 600, generator=generator) + words, words


def make_loader(data, shuffle):
    options = {"persistent_workers": True} if FIXED else {}
    return DataLoader(data, 4, shuffle=shuffle, num_workers=1, multiprocessing_context="spawn", **options)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(23, 128, 5, padding=2), nn.ReLU(), nn.Conv1d(128, 128, 5, padding=2), nn.ReLU())
    model.append(nn.Conv1d(128, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    train, valid = make_loader(Utterances(0, 80), True), make_loader(Utterances(80, 16), False)
    for epoch in range(3):
        model.train()
        for features, words in train:
            loss = F.cross_entropy(model(features), words)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = [F.cross_entropy(model(features), words).item() for features, words in valid]
        print(f"epoch {epoch} validation loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    main()
