"""A keyword classifier trains at 16 kHz on clips that were recorded at 22.05 kHz.

Report: https://github.com/lhotse-speech/lhotse/pull/657
Right answer: the same sinc kernels are computed again for every clip that is resampled (one process). Keep one
resampler for each pair of rates and reuse it.
Run: python job71.py [--fixed]
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Resampler:
    def __init__(self, source, target, zeros=6):
        common = math.gcd(source, target)
        self.down, up = source // common, target // common
        cutoff = 0.99 * min(self.down, up)
        self.margin = math.ceil(zeros * self.down / cutoff)
        taps = torch.arange(-self.margin, self.margin + self.down, dtype=torch.float64) / self.down
        offsets = ((taps - torch.arange(up)[:, None] / up) * cutoff).clamp(-zeros, zeros)
        window = torch.cos(offsets * math.pi / (2 * zeros)) ** 2
        self.kernels = (torch.sinc(offsets) * window * cutoff / self.down).float()

    def __call__(self, wave):
        frames = F.pad(wave, (self.margin, self.margin)).unfold(0, self.kernels.shape[1], self.down)
        return (frames @ self.kernels.T).flatten()


class Clips(Dataset):
    def __init__(self, count, rate):
        self.recording, self.count, self.rate = torch.randn(100 * count + rate), count, rate
        self.to_model_rate = Resampler(rate, 16000) if FIXED else None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        wave = self.recording[100 * index : 100 * index + self.rate]
        resample = self.to_model_rate if FIXED else Resampler(self.rate, 16000)
        return resample(wave)[None], index % 10


model = nn.Sequential(nn.Conv1d(1, 64, 80, 16), nn.ReLU(), nn.MaxPool1d(4), nn.Conv1d(64, 128, 5), nn.ReLU())
model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10)])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for waves, words in DataLoader(Clips(16 * 100, 22050), batch_size=16, shuffle=True):
    loss = F.cross_entropy(model(waves), words)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
