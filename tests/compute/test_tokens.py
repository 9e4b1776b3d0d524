"""Tokens, padding and settings, which every recording has."""

import time
from collections import UserDict

import pytest
import torch
from pytest import approx
from torch.nn.utils.rnn import pad_sequence

import sdp_profile
from sdp_core.pytorch.tokens import find_tokens, padding_of
from tests.support.invariants import broken_invariants
from tests.support.small_models import Mlp, Transformer, recorded, train
from tests.support.stand_in.ranks import needs_stand_in, record_on_stand_in

LENGTHS = torch.tensor([20, 9, 3, 12])
REAL = torch.arange(32) < LENGTHS[:, None]
WORDS = torch.arange(1, 129).view(4, 32)
IDS = WORDS * REAL
LABELS = WORDS.masked_fill(~REAL, -100)
PROMPT = torch.arange(32) < 1


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": WORDS, "attention_mask": REAL.long()},
        UserDict(labels=LENGTHS, input_ids=WORDS, attention_mask=REAL.flip(1)),
        {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)},
        {"input_ids": WORDS, "labels": LABELS.masked_fill(PROMPT, -100)},
        IDS,
        IDS.flip(1),
        (IDS.t().repeat(1, 2), LENGTHS),
        [LENGTHS, IDS.masked_fill(~REAL, 50256)],
        (WORDS, REAL.float(), LENGTHS),
        ({"input_ids": IDS}, LABELS),
    ],
)
def test_padding_is_found_however_it_is_marked(batch):
    positions, trimmed, tokens = padding_of(find_tokens(batch))
    assert (trimmed / positions, tokens / positions) == (20 / 32, 44 / 128)


@pytest.mark.parametrize(
    "batch",
    [
        (WORDS, WORDS + 1),
        torch.zeros(4, 32, dtype=torch.long),
        WORDS.masked_fill((WORDS % 3 == 0) | (WORDS > 123), 0),  # characters, with spaces
        {"input_ids": WORDS, "labels": WORDS.masked_fill(WORDS % 7 > 0, -100)},  # a masked model
        {"input_ids": WORDS, "labels": WORDS.masked_fill(torch.arange(32) < 20, -100)},  # a prompt
        {"input_ids": WORDS, "token_type_ids": (torch.arange(32) > 10).expand(4, 32).long()},
    ],
)
def test_what_is_no_padding(batch):
    assert padding_of(find_tokens(batch)) == (128, 128, 128)


@pytest.mark.parametrize("batch", [(torch.randn(4, 3, 8), WORDS), LENGTHS, WORDS[:, :3], ["text"], None, {}])
def test_what_has_no_tokens(batch):
    assert find_tokens(batch) is None


def test_a_batch_on_a_device_is_counted_and_never_read():
    found = find_tokens({"input_ids": IDS.to("meta"), "attention_mask": REAL.to("meta")})  # any read would raise
    assert found.ids.numel() == 128
    assert padding_of(found) is None


def test_a_padded_job(tmp_path):
    def collate(rows):
        return torch.nn.functional.pad(pad_sequence(rows, batch_first=True), (0, 128 - 48))

    def padded():
        model = Transformer()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        rows = [torch.randint(1, 200, (length,)) for length in (48, 40, 36, 36)] * 30
        for step, ids in enumerate(torch.utils.data.DataLoader(rows, 4, collate_fn=collate)):
            model(ids).backward()
            optimizer.step()
            if step == 10:
                with torch.no_grad():
                    list(map(model, torch.utils.data.DataLoader([torch.randint(200, (4, 16))] * 9, None)))

    recorded(tmp_path, padded, capture=False)
    report = sdp_profile.analyze(tmp_path)
    data = report.to_dict()
    assert broken_invariants(report) == []
    assert data["compute"]["padding"] == approx(1 - 160 / 512)
    assert data["tokens_s"] == approx(160 / data["step_time_s"]["mean"])
    assert data["compute"]["optimizer"] == {"name": "AdamW", "implementation": "fused"}
    assert data["compute"]["flops"] is None and data["compute"]["operators"] is None
    [finding] = [finding for finding in report.findings if finding.cause == "padding"]
    assert finding.location.endswith(f":{collate.__code__.co_firstlineno}")
    assert "longest row" in finding.advice and "like length" not in finding.advice
    assert "sdp-profile run --capture" in str(report) and "tokens/s" in str(report)


def test_tokens_of_a_loop_with_neither_loader_nor_ddp(tmp_path):
    class Slow(Transformer):
        def forward(self, ids):
            time.sleep(0.02)
            return super().forward(ids)

    recorded(tmp_path, lambda: train(Slow(), IDS, 20), capture=False)
    job = sdp_profile.analyze(tmp_path).job
    assert job.tokens_s == approx(44 / job.step_time.mean)


def test_marked_tokens_stand(tmp_path):
    def marked():
        model = Transformer()
        for ids in torch.utils.data.DataLoader([IDS] * 12, None):
            with sdp_profile.step(tokens=1000):
                model(ids).backward()

    recorded(tmp_path, marked, capture=False)
    job = sdp_profile.analyze(tmp_path).job
    assert job.tokens_s == approx(1000 / job.step_time.mean)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_settings(tmp_path, backend):
    if backend is None and torch.__version__ < "2.5":
        pytest.skip("this torch does not show the type of a product in the autograd graph")

    def mixed():
        torch.set_float32_matmul_precision("high")
        model = Mlp()
        forward = torch.compile(model, backend=backend) if backend else model
        optimizer = torch.optim.Adam(model.parameters())
        train(torch.autocast("cpu", torch.bfloat16)(forward), torch.randn(Mlp.INPUT), 6, optimizer)

    recorded(tmp_path, mixed, capture=False)
    report = sdp_profile.analyze(tmp_path)
    precision = report.job.run.facts.precision
    assert (precision.weights, precision.products, precision.autocast) == ("float32", "bfloat16", True)
    assert precision.tf32_products and precision.compiled == bool(backend)
    assert report.job.tokens_s is None
    assert "14,986 parameters; float32 weights; autocast to bfloat16" in " ".join(str(report).split())


@needs_stand_in
def test_on_a_device_no_value_is_read_and_launches_are_not_taken_for_kernels(tmp_path):
    def job(_rank):
        from sdp_core import session
        from tests.support.stand_in import device

        session.current.capture.early(3)
        model = device.Layer(1).to(device.DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        x = torch.randn(4, 64).to(device.DEVICE)
        for _ in torch.utils.data.DataLoader([{"input_ids": IDS.to(device.DEVICE)}] * 14, None):
            model(x).sum().backward()
            optimizer.step()

    record_on_stand_in(tmp_path, job, ranks=1)
    data = sdp_profile.analyze(tmp_path).to_dict()
    assert data["tokens_s"] == approx(128 / data["step_time_s"]["mean"])
    assert (data["compute"]["padding"], data["compute"]["operators"]) == (None, None)
    assert data["compute"]["flops"] == approx(2 * 2 * 4 * 64 * 64)
    [trace] = tmp_path.glob("*/capture-*")
    assert "_local_scalar_dense" not in trace.read_text()
