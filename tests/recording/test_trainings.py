"""One script that trains several models."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader

import sdp_profile
from sdp_core import session
from sdp_profile.errors import InputError


@pytest.fixture
def recording(tmp_path):
    session.start(tmp_path)
    yield
    session.stop()


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()


def train(model, steps, batch_size=2, before_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(torch.ones(steps * batch_size, 4), batch_size):
        before_step()
        step(model, optimizer, batch)


def loaded(path):
    session.stop()
    return sdp_profile.load(path)


def test_models_trained_in_turn_are_reported_apart(recording, tmp_path):
    train(torch.nn.Linear(4, 1), 30, batch_size=2)
    train(torch.nn.Linear(4, 1), 20, batch_size=3)
    train(torch.nn.Linear(4, 2), 10, batch_size=5)
    with pytest.raises(InputError, match=r"3 separate jobs.*@1 \(1 rank, 30 steps, finished\).*@3 \(1 rank, 10 steps"):
        loaded(tmp_path)
    for number, (steps, batch_size, parameters) in enumerate([(30, 2, 5), (20, 3, 5), (10, 5, 10)], 1):
        report = sdp_profile.analyze(f"{tmp_path}@{number}")
        run = report.job.run
        assert run.steps["step"].tolist() == list(range(steps)) and set(run.steps["samples"]) == {batch_size}
        assert (report.job.loader.batch_size, report.job.model.parameters) == (batch_size, parameters)
        assert (run.state, run.notices, report.notices) == ("finished", (), [])


def test_a_loop_that_fits_something_new_every_few_steps_is_one_job(recording, tmp_path):
    for _ in range(12):
        train(torch.nn.Linear(4, 1), 3)
    run = loaded(tmp_path)
    assert (len(run.steps), run.state) == (36, "finished")


def test_a_new_optimizer_for_some_of_the_same_weights_is_the_same_job(recording, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    train(model[1], 10)
    train(model, 10)
    train(model[0], 10)
    assert len(loaded(tmp_path).steps) == 30


def test_a_second_model_that_joins_later_and_takes_turns_is_the_same_job(recording, tmp_path):
    models = [torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    for number, batch in enumerate(DataLoader(torch.ones(30, 4))):
        step(models[0], optimizers[0], batch)
        if number >= 10 and number % 5 == 4:
            step(models[1], optimizers[1], batch)
    assert len(loaded(tmp_path).steps) == 30


def test_of_two_threads_that_each_train_one_is_recorded_and_a_notice_says_so(recording, tmp_path):
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    def loop(own):
        def before_step():
            turns[1 - own].release()
            turns[own].acquire()

        turns[own].acquire()
        train(torch.nn.Linear(4, 1), 60, batch_size=2 + own, before_step=before_step)
        turns[1 - own].release()

    threads = [threading.Thread(target=loop, args=(own,)) for own in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    run = loaded(tmp_path)
    assert len(run.steps) in (59, 60) and run.steps["samples"][2:].nunique() == 1
    assert any("Only one of them was recorded" in notice for notice in run.notices)


def test_weights_can_be_swapped_in_any_step(recording):
    """`module.to` and `load_state_dict` do so for tensor subclasses, and torch refuses if we refer to the weights."""
    model = torch.nn.Linear(4, 1)

    def swap():
        torch.utils.swap_tensors(model.weight, torch.nn.Parameter(torch.full((1, 4), 7.0)))

    train(model, 10, before_step=swap)
    assert model.weight.tolist() == [pytest.approx([7 - 0.02] * 4)]
