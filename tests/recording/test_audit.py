"""Real training in this process: auditing leaves it as it was, and tells mistakes from what looks like them."""

import contextlib
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives, fsdp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import sdp_profile
from sdp_core import session
from sdp_core.pytorch.digests import is_readable
from sdp_core.pytorch.frames import awaits_functional_collective
from sdp_core.recording.stacks import Call
from sdp_rules import Finding, WastedBackward
from tests.support.built_runs import check


def recorded(folder, train):
    torch.manual_seed(0)
    session.start(folder)
    try:
        result = train()
    finally:
        session.stop()
    run = sdp_profile.load(folder)
    assert not run.notices
    return run, result


def fit(model, batch, step_context=contextlib.nullcontext, wrap_step=lambda step: step):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = wrap_step(lambda: optimizer.step())
    for _ in range(7):
        optimizer.zero_grad()
        output = model(batch)
        output.abs().sum().backward()
        with step_context():
            step()
    return None if output.is_meta else output.tolist()


def sharded():
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        return fit(fsdp.fully_shard(nn.Linear(4, 4), mesh=mesh), torch.ones(2, 4))
    finally:
        dist.destroy_process_group()


UNUSUAL = {
    "meta": lambda: fit(nn.Linear(4, 4, device="meta"), torch.ones(2, 4, device="meta")),
    "sparse": lambda: fit(nn.Embedding(9, 4, sparse=True), torch.tensor([1, 2])),
    "complex": lambda: fit(nn.Linear(4, 4, dtype=torch.cfloat), torch.ones(2, 4, dtype=torch.cfloat)),
    "channels_last": lambda: fit(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), torch.ones(1, 3, 4, 4)),
    "inference_mode": lambda: fit(nn.Linear(4, 4), torch.ones(2, 4), torch.inference_mode),
    "compiled_step": lambda: fit(nn.Linear(4, 4), torch.ones(2, 4), wrap_step=torch.compile(backend="eager")),
    "sharded": sharded,
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_auditing_leaves_training_as_it_was(name, tmp_path):
    run, result = recorded(tmp_path, UNUSUAL[name])
    random_state = torch.get_rng_state()
    torch.manual_seed(0)
    assert result == UNUSUAL[name]()
    assert torch.equal(random_state, torch.get_rng_state())
    assert [audit.step for audit in run.audits] == [2, 3, 5]
    assert not any(audit.gradients_kept or audit.weights_finite is False for audit in run.audits)


def test_a_parameter_whose_memory_was_freed_is_not_read():
    parameter = nn.Parameter(torch.ones(64))
    assert is_readable(parameter)
    parameter.untyped_storage().resize_(0)
    assert not is_readable(parameter)


@pytest.mark.parametrize(("kind", "rows"), [("dense", 90), ("sparse", None), ("tied", None)])
def test_only_an_embedding_that_could_be_sparse_is_noted(kind, rows, tmp_path):
    def train():
        model = nn.Sequential(nn.Embedding(90, 4, sparse=kind == "sparse"), nn.Linear(4, 90, bias=False))
        if kind == "tied":
            model[1].weight = model[0].weight
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            fit(nn.parallel.DistributedDataParallel(model), torch.tensor([1, 2]))
        finally:
            dist.destroy_process_group()

    audit = recorded(tmp_path, train)[0].audits[-1]
    assert (audit.embedding_rows, audit.embedding_share) == (rows, rows and 0.5)


def classifier():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))


def shuffled():
    return DataLoader(torch.randn(4 * 45, 8), 4, shuffle=True)


def never_cleared():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for batch in shuffled():
        model(batch).square().mean().backward()
        optimizer.step()


def cleared_between_two_backwards(set_to_none):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for batch in shuffled():
        model(batch).square().mean().backward()  # as for an adversarial example
        optimizer.zero_grad(set_to_none)
        model(batch).square().mean().backward()
        optimizer.step()


def accumulating(clear_every, set_to_none=True):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for batch in shuffled():
        for number, sample in enumerate(batch):
            if number % clear_every == 0:
                optimizer.zero_grad(set_to_none)
            model(sample).square().mean().backward()
        optimizer.step()


def with_master_weights():
    model = classifier()
    copies = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(copies, 0.01)
    for batch in shuffled():
        optimizer.zero_grad()
        for sample in batch:
            model(sample).square().mean().backward()
        for copy, parameter in zip(copies, model.parameters(), strict=True):
            copy.grad, parameter.grad = parameter.grad, None
        optimizer.step()


def with_closure():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = (model(batch) - batch[:, :1] ** 2).square().mean()
        loss.backward()
        return loss

    for batch in shuffled():  # noqa: B007
        optimizer.step(closure)


def gan(set_to_none):
    generator, critic = nn.Linear(8, 8), classifier()
    optimizers = [torch.optim.Adam(part.parameters()) for part in (critic, generator)]
    for batch in shuffled():
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad(set_to_none)
            (sign * critic(generator(batch))).mean().backward()
            optimizer.step()


def cleared_before_the_step():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in shuffled():
        model(batch).square().mean().backward()
        optimizer.zero_grad()
        optimizer.step()


def regression(target_shape):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        for batch in shuffled():
            optimizer.zero_grad()
            nn.MSELoss()(model(batch), torch.ones(target_shape)).backward()
            optimizer.step()


def clipped(unscale, enabled=True):
    model, scaler = classifier(), torch.amp.GradScaler("cpu", enabled=enabled)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in shuffled():
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def with_adam(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in shuffled():
        optimizer.zero_grad()
        model(batch.to(dtype)).square().mean().backward()
        optimizer.step()
    assert bool((model[1].weight == 1).all()) == (dtype == torch.bfloat16)


def checkpointed(input_needs_gradient):
    block, head = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizer = torch.optim.SGD([*block.parameters(), *head.parameters()], 0.01)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        with torch.no_grad():
            checkpoint(block, torch.ones(8), use_reentrant=True)
        for batch in shuffled():
            optimizer.zero_grad()
            hidden = checkpoint(block, batch.requires_grad_(input_needs_gradient), use_reentrant=True)
            head(hidden).square().mean().backward()
            optimizer.step()


def classified(last_layer, loss):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 3), last_layer)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in shuffled():
        optimizer.zero_grad()
        output = model(batch).double()[:, None].squeeze(1)
        (loss(output, torch.tensor([0, 1, 2, 0])) + model[0].weight.square().sum()).backward()
        optimizer.step()


def binary_loss(output, labels):
    return nn.BCEWithLogitsLoss()(output[:, 0], (labels > 0).double())


def focal_loss(output, labels):
    chosen = -nn.NLLLoss(reduction="none")(output, labels)
    return -((1 - chosen) ** 2 * chosen.log()).mean()


def first_batch_again():
    model, loader = classifier(), DataLoader(torch.randn(64, 8), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        model(next(iter(loader))).square().mean().backward()
        optimizer.step()


def epochs(loader, reseed=False, count=12):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(count):
        if reseed:
            torch.manual_seed(1)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


class Noise(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((8,), (index + self.draw()) / 16)


def augmented(draw, worker_init_fn, **settings):
    epochs(DataLoader(Noise(draw), 4, shuffle=True, num_workers=2, worker_init_fn=worker_init_fn, **settings), count=3)


LOOPS = {
    "seeded_by_worker": (lambda: augmented(np.random.rand, np.random.seed), "initial_seed"),
    "seeded_alike": (
        lambda: augmented(random.random, lambda _: random.seed(1), persistent_workers=True),
        "initial_seed",
    ),
    "seeded_once": (lambda: augmented(np.random.rand, np.random.seed, persistent_workers=True), None),
    "seeded_but_unused": (lambda: augmented(random.random, np.random.seed), None),
    "never_cleared": (never_cleared, "zero_grad"),
    "cleared_before_the_step": (cleared_before_the_step, "between backward() and step()"),
    "cleared_between_micro_batches": (lambda: accumulating(1), "only once"),
    "zeroed_between_micro_batches": (lambda: accumulating(1, set_to_none=False), "only once"),
    "accumulating": (lambda: accumulating(4), None),
    "master_weights": (with_master_weights, None),
    "closure": (with_closure, None),
    "broadcast_loss": (lambda: regression((4,)), "same shape"),
    "clipped_while_scaled": (lambda: clipped(unscale=False), "unscale_"),
    "clipped_after_unscaling": (lambda: clipped(unscale=True), None),
    "clipped_without_scaling": (lambda: clipped(unscale=False, enabled=False), None),
    "bfloat16_weights": (lambda: with_adam(torch.bfloat16), "float32"),
    "float32_weights": (lambda: with_adam(torch.float32), None),
    "checkpoint_cuts_the_graph": (lambda: checkpointed(False), "use_reentrant=False"),
    "checkpoint_in_validation": (lambda: checkpointed(True), None),
    "softmax_twice": (lambda: classified(nn.Softmax(1), nn.CrossEntropyLoss()), "Remove the softmax"),
    "sigmoid_twice": (lambda: classified(nn.Sigmoid(), binary_loss), "Remove the sigmoid"),
    "logits_for_nll": (lambda: classified(nn.Identity(), nn.NLLLoss()), "log_softmax"),
    "probabilities_for_nll": (lambda: classified(nn.Softmax(1), nn.NLLLoss()), "log_softmax"),
    "logits_for_cross_entropy": (lambda: classified(nn.Identity(), nn.CrossEntropyLoss()), None),
    "log_softmax_twice": (lambda: classified(nn.LogSoftmax(1), nn.CrossEntropyLoss()), None),
    "probabilities_for_focal_loss": (lambda: classified(nn.Softmax(1), focal_loss), None),
    "first_batch_again": (first_batch_again, "next(iter("),
    "reseeded": (lambda: epochs(DataLoader(torch.randn(16, 8), 4, shuffle=True), reseed=True), "Seed once"),
    "reshuffled": (lambda: epochs(DataLoader(torch.randn(16, 8), 4, shuffle=True)), None),
    "full_batch": (lambda: epochs(DataLoader(torch.randn(16, 8), 16)), None),
    "one_target_for_all": (lambda: regression(()), None),
    "adversarial": (lambda: cleared_between_two_backwards(True), None),
    "adversarial_in_place": (lambda: cleared_between_two_backwards(False), None),
    "gan": (lambda: gan(True), None),
    "gan_in_place": (lambda: gan(False), None),
}


@pytest.mark.parametrize("name", LOOPS)
def test_mistakes_get_their_remedy_and_look_alikes_nothing(name, tmp_path):
    train, remedy = LOOPS[name]
    run, _ = recorded(tmp_path, train)
    found = [finding for finding in sdp_profile.analyze(run).findings if finding.cause == "correctness"]
    assert [(finding.severity != "info", remedy in finding.advice) for finding in found] == [(True, True)] * bool(
        remedy
    )


@pytest.mark.parametrize(("freezing", "share"), [("no_rate", 72 / 81), ("to_none", 72 / 81), ("properly", 0)])
def test_gradients_that_no_update_uses_are_counted(freezing, share, tmp_path):
    def train():
        backbone, head = nn.Linear(8, 8).requires_grad_(freezing != "properly"), nn.Linear(8, 1)
        rate = 0 if freezing == "no_rate" else 0.01
        optimizer = torch.optim.SGD(
            [{"params": head.parameters()}, {"params": backbone.parameters(), "lr": rate}], 0.01
        )
        for batch in shuffled():
            optimizer.zero_grad()
            head(backbone(batch)).square().mean().backward()
            if freezing == "to_none":
                backbone.zero_grad()
            optimizer.step()

    run, _ = recorded(tmp_path, train)
    assert run.audits[-1].unapplied_share == pytest.approx(share)
    assert isinstance(check(WastedBackward(min_saving=0), run), Finding) == bool(share)


def test_the_wait_for_a_functional_collective_is_told_from_the_stack():
    wait = [Call(_functional_collectives.__file__, 1, "wait_tensor"), Call(torch._ops.__file__, 1, "__call__")]
    own = Call("train.py", 9, "save")
    assert awaits_functional_collective([own, *wait])
    assert not awaits_functional_collective([*wait, own])
