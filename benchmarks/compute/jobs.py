"""Jobs with one fault inside compute. Each function gives a step of the job, with the advice applied or not."""

import itertools
import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.support.small_models import Transformer


def stepper(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    endless = itertools.chain.from_iterable(itertools.repeat(batches))

    def step():
        model(next(endless)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _rows(longest):
    lengths = torch.randint(16, longest, (192,), generator=torch.Generator().manual_seed(0))
    return [torch.randint(1, 200, (length,)) for length in lengths]


def fixed_length(fixed):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        return ids if fixed else F.pad(ids, (0, 128 - ids.shape[1]))

    return stepper(Transformer(128), DataLoader(_rows(72), 8, collate_fn=collate))


def mixed_lengths(fixed):
    rows = sorted(_rows(128), key=len) if fixed else _rows(128)
    batches = [pad_sequence(rows[start : start + 16], batch_first=True) for start in range(0, len(rows), 16)]
    return stepper(Transformer(128), DataLoader(batches, None))


def attention(fixed):
    return stepper(Transformer(128, fused=fixed), [torch.randint(200, (2, 384))])


def short_attention(fixed):
    return stepper(Transformer(64, heads=8, fused=fixed), [torch.randint(200, (8, 128))])


def attention_under_grad(fixed):
    model, ids = Transformer(128, fused=fixed), torch.randint(200, (2, 384))
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    def step():
        for weight, gradient in zip(weights, torch.autograd.grad(model(ids), weights), strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Loss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def _adam(width, layers, fixed):
    model = _Loss(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fixed or None)
    return stepper(model, [torch.randn(32, width)], optimizer)


def large_adam(fixed):
    return _adam(1024, 4, fixed)


def many_tensor_adam(fixed):
    return _adam(96, 40, fixed)


class _Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


class _Polynomial(nn.Module):
    def forward(self, x):
        return (((x * 0.1 + 0.2) * x + 0.9) * x + 0.1).relu() * 0.5


def _chains(activation, fixed):
    model = _Loss(*(part for _ in range(3) for part in (nn.Linear(64, 64), activation())))
    return stepper(torch.compile(model) if fixed else model, [torch.randn(8192, 64)])


def written_out_gelu(fixed):
    return _chains(_Gelu, fixed)


def polynomial(fixed):
    return _chains(_Polynomial, fixed)


def distilgpt2(fixed):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # only this job needs it

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    paragraphs = [" ".join(text.split()) for text in pydoc_data.topics.topics["specialnames"].split("\n\n")]
    texts = [text for text in paragraphs if 100 < len(text) < 240][:12]

    def collate(rows):
        padding = "longest" if fixed else "max_length"
        batch = tokenizer(rows, padding=padding, max_length=96, truncation=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return stepper(lambda batch: model(**batch).loss, DataLoader(texts, 2, collate_fn=collate), optimizer)


# Each job's rule, whether that needs a capture, and the steps that are recorded and then timed.
JOBS = {
    fixed_length: ("PaddedBatches", False, 26, 24),
    mixed_lengths: ("PaddedBatches", False, 14, 12),
    attention: ("UnfusedAttention", True, 20, 20),
    short_attention: ("UnfusedAttention", True, 20, 20),
    attention_under_grad: ("UnfusedAttention", True, 20, 20),
    large_adam: ("OptimizerLoop", True, 24, 24),
    many_tensor_adam: ("OptimizerLoop", True, 40, 60),
    written_out_gelu: ("UnfusedElementwise", True, 24, 24),
    polynomial: ("UnfusedElementwise", True, 24, 24),
    distilgpt2: ("PaddedBatches", False, 8, 6),
}
