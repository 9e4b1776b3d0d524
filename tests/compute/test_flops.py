"""FLOPs and modules of real captures, against counts by hand."""

import pytest
import torch
from pytest import approx
from torch import nn

import sdp_profile
from tests.support.invariants import broken_invariants
from tests.support.small_models import ConvNet, Mlp, Transformer, recorded, train

BATCH, LENGTH = 4, 48


def train_one(name, backend=None, **settings):
    if name == "transformer":
        model, batch = Transformer(**settings), torch.randint(200, (BATCH, LENGTH))
        flops = model.flops(BATCH, LENGTH)
    else:
        model = {"mlp": Mlp, "convolutions": ConvNet}[name]()
        batch, flops = torch.randn(model.INPUT), model.FLOPS
    train(torch.compile(model, backend=backend, fullgraph=True) if backend else model, batch)
    return flops


def captured(folder, *arguments, **settings):
    by_hand = recorded(folder, lambda: train_one(*arguments, **settings))
    report = sdp_profile.analyze(folder)
    assert broken_invariants(report) == []
    return by_hand, report


@pytest.mark.parametrize("name", ["mlp", "convolutions", "transformer"])
def test_flops_equal_a_count_by_hand(tmp_path, name):
    by_hand, report = captured(tmp_path, name)
    compute = report.to_dict()["compute"]
    assert compute["flops"] == approx(by_hand, rel=1e-6)
    assert compute["recomputed_flops"] == 0
    assert compute["flops_s"] == approx(by_hand / report.job.step_time.mean)
    with_peak = sdp_profile.analyze(report.job.run, peak_tflops=2).to_dict()["compute"]
    assert (compute["mfu"], with_peak["mfu"]) == (None, approx(compute["flops_s"] / 2e12))


# Inductor needs a C++ compiler and over a minute, so benchmarks/compute has those cases.
@pytest.mark.parametrize(("reentrant", "backend"), [(True, None), (False, None), (False, "aot_eager")])
def test_recomputation_is_left_out(tmp_path, reentrant, backend):
    by_hand, report = captured(tmp_path, "transformer", backend, reentrant=reentrant)
    compute = report.to_dict()["compute"]
    assert compute["flops"] == approx(by_hand, rel=1e-6)
    assert 0.15 * by_hand < compute["recomputed_flops"] < by_hand / 3
    assert len(report.job.run.compilations) == bool(backend)  # nothing was compiled again
    if not backend:
        assert report.job.operators.module_share > 0.95


def test_a_transformers_time_is_charged_to_its_modules_with_their_backward(tmp_path):
    by_hand, report = captured(tmp_path, "transformer", fused=False)
    operators = report.job.operators
    assert operators.flops == approx(by_hand, rel=1e-6)
    assert operators.module_share > 0.95
    flops = operators.rows.groupby(["module", "phase"])["flops"].sum()
    forward = 2 * BATCH * LENGTH * 64 * 256
    assert (flops["blocks.1.mlp.0", "forward"], flops["blocks.1.mlp.0", "backward"]) == (forward, 2 * forward)
    on_scores = operators.rows[operators.rows["on_scores"]]
    assert set(on_scores["module"]) == {"blocks.0", "blocks.1"}
    assert on_scores["flops"].sum() == 2 * 3 * 4 * BATCH * LENGTH**2 * 64


def test_a_gradient_penalty_is_no_recomputation(tmp_path):
    def penalised():
        layer = nn.Linear(64, 32, bias=False)
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)
        for _ in range(12):
            x = torch.randn(16, 64, requires_grad=True)
            [gradient] = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
            gradient.square().sum().backward()
            optimizer.step()

    recorded(tmp_path, penalised)
    operators = sdp_profile.analyze(tmp_path).job.operators
    assert (operators.flops, operators.recomputed_flops) == (6 * 2 * 16 * 64 * 32, 0)


@pytest.mark.parametrize("keeps_logits", [True, False])
def test_logits_that_a_function_works_out_again_in_backward_are_recomputation(tmp_path, keeps_logits):
    """As the chunked losses of language models do, to save memory."""

    def with_own_loss():
        class LogSumExp(torch.autograd.Function):
            @staticmethod
            def forward(context, x, weight):
                logits = x @ weight.T
                context.save_for_backward(x, weight, logits if keeps_logits else None)
                return logits.logsumexp(1).sum()

            @staticmethod
            def backward(context, scale):
                x, weight, logits = context.saved_tensors
                gradient = scale * (logits if keeps_logits else x @ weight.T).softmax(1)
                return gradient @ weight, torch.zeros_like(weight).addmm_(gradient.T, x)

        x, weight = torch.randn(16, 64, requires_grad=True), torch.randn(200, 64, requires_grad=True)
        optimizer = torch.optim.SGD([x, weight], 0.01)
        for _ in range(12):
            LogSumExp.apply(x, weight).backward()
            optimizer.step()

    recorded(tmp_path, with_own_loss)
    operators, product = sdp_profile.analyze(tmp_path).job.operators, 2 * 16 * 64 * 200
    assert (operators.flops, operators.recomputed_flops) == (3 * product, 0 if keeps_logits else product)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].sum()


def test_an_lstm_is_counted(tmp_path):
    recorded(tmp_path, lambda: train(Recurrent(32, 64), torch.randn(20, 8, 32, requires_grad=True)))
    by_hand = 3 * 2 * 20 * 8 * 4 * 64 * (32 + 64)
    assert sdp_profile.analyze(tmp_path).job.operators.flops == approx(by_hand, rel=0.02)


def test_flops_follow_the_mean_batch_where_the_captured_ones_are_larger(tmp_path):
    def varied():
        model = Mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        batches = [torch.randn(96 if step in (6, 7, 8) else 32, 48) for step in range(20)]
        for batch in torch.utils.data.DataLoader(batches, batch_size=None):
            model(batch).backward()
            optimizer.step()

    recorded(tmp_path, varied)
    assert sdp_profile.analyze(tmp_path).job.operators.flops == approx(Mlp.FLOPS)
