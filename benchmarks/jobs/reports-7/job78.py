"""Two ranks tune a language model on texts of log-normal length, with two micro-batches to a step.

Report: https://github.com/huggingface/transformers/pull/47340
Right answer: texts are dealt out at random, so a long one pads its whole micro-batch, and the other rank waits for
the rank that drew it (both ranks, in turn). Sort each global batch by length and cut it into micro-batches of about
equal padded cost.
Run: torchrun --nproc-per-node 2 job78.py [--fixed]
"""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
lengths = torch.empty(32 * 70).log_normal_(3.6, 1.0).clamp(4, 256).long().tolist()
texts = [(torch.randint(255, (1,)) + torch.arange(length)) % 255 + 1 for length in lengths]


def micro_batches(indices):
    if not FIXED:
        mine = indices[rank::2]
        return mine[:8], mine[8:]
    ordered = sorted(indices, key=lambda index: -lengths[index])
    for budget in range(lengths[ordered[0]], 8192, 8):
        groups, start = [], 0
        for later in (3, 2, 1, 0):
            size = min(budget // lengths[ordered[start]], len(ordered) - start - later)
            groups.append(ordered[start : start + size])
            start += size
        if start == len(ordered):
            return groups[rank], groups[3 - rank]


class LanguageModel(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width, padding_idx=0), nn.Linear(width, 256)
        self.block = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.block(self.embed(tokens), mask, is_causal=True))


model = DDP(LanguageModel())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for indices in torch.randperm(len(texts)).view(-1, 32).tolist():
    total = sum(lengths[index] - 1 for index in indices)
    for position, group in enumerate(micro_batches(indices)):
        tokens = pad_sequence([texts[index] for index in group], batch_first=True)
        with model.no_sync() if position == 0 else nullcontext():
            logits = model(tokens[:, :-1]).flatten(0, 1)
            loss = F.cross_entropy(logits, tokens[:, 1:].flatten(), ignore_index=0, reduction="sum")
            (2 * loss / total).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
