"""Validation and recompilation, in jobs whose step takes 100 ms."""

from dataclasses import replace

import numpy as np
import pytest

import sdp_profile
from sdp_profile.compare.comparison import Comparison
from sdp_profile.job import Job
from sdp_profile.model.facts import LoaderFacts
from sdp_profile.model.observations import Compilation, LoaderPass
from tests.support.built_runs import built_run, with_samples

STEPS = 100


def validating(seconds, every=20, input_s=0.0, passes=(), **times):
    """`seconds` is for all of four ranks, or for each. Those that take less wait for the rest."""
    when = np.zeros((STEPS, 1))
    when[every - 1 :: every] = 1
    own_s = when * np.broadcast_to(seconds, (STEPS, 4))
    times = {"input": 0, "transfer": 5} | times
    run = built_run(4, STEPS, validation_s=own_s, validation_input_s=when * input_s, **times)
    waited_s = (own_s.max(axis=1, keepdims=True) - own_s).ravel()
    steps = run.steps.assign(step_s=run.steps["step_s"] + waited_s, collective_wait_s=waited_s)
    return replace(run, steps=steps, ranks=run.ranks.assign(pid=1), passes=tuple(passes))


def noted(step=19, workers=0, batch_size=32, shared=False, batches=40, **loading):
    loader = LoaderFacts(num_workers=workers, batch_size=batch_size)
    common = {"attempt": 0, "step": step, "purpose": "validation", "loader": loader, "batches": batches, **loading}
    return [LoaderPass(rank=rank, digests=((9, 0 if shared else rank),), **common) for rank in range(4)]


def also_on_the_training_data():
    scored = noted(batches=30, loader_number=0)
    return [*(replace(one, purpose="training") for one in scored), *scored, *noted(batches=10, loader_number=1)]


@pytest.mark.parametrize(
    ("run", "ranks", "advice", "saved_s"),
    [
        (validating([2, 0, 0, 0]), [0], "Shard", 1.5),
        (validating(2, passes=noted(shared=True)), range(4), "DistributedSampler", 1.5),
        (validating(2, passes=noted(batch_size=1)), range(4), "batch_size=32", 2 * 31 / 32),
        # Four workers load 1.6 s of batches in the 0.4 s that the model takes, all but the first batch of 0.04 s.
        (validating(2, input_s=1.6, passes=noted(load_s=1.6, load_cpu_s=0)), range(4), "num_workers=4", 1.56),
        (validating(2, input_s=1.6, passes=noted(workers=2, load_s=0.1)), range(4), "persistent", 1.6 * 4 / 5),
        (validating(2, passes=also_on_the_training_data()), range(4), "in the training loop", 2 * 30 / 40),
        (validating(2, passes=noted()), range(4), "every 180 steps", 2 * 8 / 9),
    ],
)
def test_validation_gets_the_remedy_that_fits(run, ranks, advice, saved_s):
    [finding] = sdp_profile.analyze(run).problems
    assert (finding.cause, finding.ranks) == ("validation", tuple(ranks))
    assert "50% of the time" in finding.summary and advice in finding.advice
    assert finding.saving_s == pytest.approx(saved_s / 20, rel=0.01)


def test_workers_that_persist_are_not_blamed_for_their_one_start():
    starts = np.zeros((STEPS, 1))
    starts[19] = 8
    passes = [replace(one, loader=replace(one.loader, persistent_workers=True)) for one in noted(workers=2, load_s=0.1)]
    run = validating(2 + starts, input_s=starts, passes=passes)
    assert "loader" not in str([finding.summary for finding in sdp_profile.analyze(run).findings])


@pytest.mark.parametrize(("usual_s", "advice"), [(0.1, None), (2, "every 180 steps")])
def test_a_long_first_or_last_pass_is_no_reason_to_validate_less_often(usual_s, advice):
    seconds = np.full((STEPS, 1), float(usual_s))
    seconds[[19, -1]] += 5
    problems = sdp_profile.analyze(validating(seconds, passes=noted())).problems
    assert [advice in finding.advice for finding in problems] == [True] * bool(advice)


def test_ordinary_validation_and_a_final_evaluation_are_no_warning():
    assert sdp_profile.analyze(validating([0.4, 0, 0, 0])).problems == []
    run = validating(0)
    ranks = run.ranks.assign(facts=[replace(run.facts, final_validation_s=s) for s in (30, None, None, None)])
    report = sdp_profile.analyze(replace(run, ranks=ranks))
    assert report.problems == [] and report.to_dict()["validation_s"] == 30


def test_a_whole_pass_in_every_step_is_validation_and_making_labels_is_not():
    def step_s(run):
        return Job(run).step_time.mean

    whole = validating(0.05, every=1, input_s=0.01, passes=[*noted(step=1), *noted(step=2)])
    assert step_s(whole) == pytest.approx(0.1)
    assert step_s(validating(0.05, every=1, input_s=0.01, passes=noted(batches=1))) == pytest.approx(0.15)
    for function, expected_s in (("score", 0.1), ("generate", 0.6)):
        run = with_samples(validating(0.5, every=1), [f"a.py:1 in {function}"], 500, "validation")
        assert step_s(run) == pytest.approx(expected_s)


def test_all_fixes_together_are_a_share_of_the_time_with_validation():
    report = sdp_profile.analyze(validating([12, 0, 0, 0], input=[0, 100, 0, 0]))
    assert report.replay.all_fixes_saving_s == pytest.approx(0.45 + 0.1, rel=0.01)
    assert "(69% of the time)" in str(report)  # of 0.2 s in the step and 0.6 s of validation


def test_compare_counts_validation():
    before, after = validating([2, 0, 0, 0]), validating(0.5)
    data = Comparison(sdp_profile.analyze(before), sdp_profile.analyze(after)).to_dict()
    assert data["step_time"]["change"] == pytest.approx(0, abs=1e-4)
    assert (data["verdict"], data["total_time"]["change"]) == ("faster", pytest.approx(125 / 200 - 1, abs=1e-4))
    assert data["saving_s"] == pytest.approx({"promised": 0.075, "real": 0.075}, rel=1e-3)


def test_compare_keeps_the_promise_of_a_finding_that_is_mostly_fixed():
    before, after = (sdp_profile.analyze(built_run(input=[0, 0, late, 0])) for late in (200, 30))
    data = Comparison(before, after).to_dict()
    assert data["findings_gone"] == [] and len(data["findings_reduced"]) == 1
    assert data["saving_s"] == pytest.approx({"promised": 0.2, "real": 0.17}, rel=0.01)


def recompiling(reasons):
    """Rank 1 compiles for 1 s, and its first run of the new code takes 0.5 s more, a fifth of that in collections."""
    when = np.zeros((STEPS, 4))
    steps = range(20, 20 + 10 * len(reasons), 10)
    when[steps, 1] = 1
    run = built_run(4, STEPS, transfer=5, forward=30 + 400 * when, gc=100 * when, other=1000 * when, compile_s=when)
    notes = [Compilation(attempt=0, rank=1, step=step, reason=why) for step, why in zip(steps, reasons, strict=True)]
    return replace(run, compilations=tuple(notes))


def test_recompiling_is_neither_a_stall_nor_a_straggler_nor_a_collection():
    reasons = [f"tensor 'x' size mismatch at index 1. expected {size}, actual {size + 1}" for size in range(5)]
    [finding] = sdp_profile.analyze(recompiling(reasons)).findings
    assert (finding.cause, finding.ranks, finding.also_seen_by) == ("compilation", (1,), ())
    assert finding.saving_s == pytest.approx(5 * 1.5 / 98, rel=0.01)


def test_the_recompilations_of_a_sound_job_are_no_warning():
    reasons = ["tensor 'x' size mismatch at index 0. expected 32, actual 7", "GLOBAL_STATE changed: grad_mode"]
    assert sdp_profile.analyze(recompiling(reasons)).problems == []
