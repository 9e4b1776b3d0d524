"""A low-rank adapter is tuned on top of a frozen transformer, on tokenised maths questions.

Report: https://github.com/huggingface/peft/pull/2894
Right answer: a full garbage collection runs after every step; it saves no memory and takes a large share of the time
(one process). Remove the collection from the loop.
Run: python job80.py [--fixed]
"""

import gc
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


blocks = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
embed, head = nn.Embedding(1000, 256), nn.Linear(256, 1000)
model = nn.ModuleList([embed, *blocks, head]).requires_grad_(False)
for block in blocks:
    block.linear1 = Adapted(block.linear1)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
questions = [{"input_ids": row} for row in torch.randint(1000, (6 * 60, 97)).tolist()]
mask = nn.Transformer.generate_square_subsequent_mask(96)
for start in range(0, len(questions), 6):
    tokens = torch.tensor([question["input_ids"] for question in questions[start : start + 6]])
    hidden = embed(tokens[:, :-1])
    for block in blocks:
        hidden = block(hidden, mask, is_causal=True)
    loss = F.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if not FIXED:
        gc.collect()
