from dataclasses import replace

import numpy as np
import pytest

from sdp_profile.model.run import Run, table
from sdp_rules import (
    CheckpointStall,
    GarbageCollection,
    HostCodeInModel,
    LoopOverhead,
    Passed,
    Skipped,
    Slowdown,
    StepOutlier,
)
from tests.support.built_runs import built_run, check, noise, with_samples

RULES = [CheckpointStall(), GarbageCollection(), LoopOverhead(), StepOutlier()]


def now_and_then(milliseconds, rank, every=10, first=9):
    times = np.zeros((62, 4))
    times[first::every, rank] = milliseconds
    return times


@pytest.mark.parametrize("rule", RULES)
def test_skipped_without_steps_and_passed_on_a_noisy_healthy_job(rule):
    assert isinstance(check(rule, Run()), Skipped)
    assert isinstance(check(rule, built_run(forward=30 + noise(60, 4, 5), gc=0.1, other=1)), Passed)


def test_checkpoints_with_their_size_and_period():
    run = built_run(steps=62, checkpoint=now_and_then(300, 0))
    spans = table("spans", [{"kind": "checkpoint", "step": step, "bytes": 2e9} for step in range(9, 62, 10)])
    finding = check(CheckpointStall(), replace(run, spans=spans))
    assert (finding.cause, finding.ranks) == ("checkpoint", (0,))
    assert finding.saving_s == pytest.approx(0.030)
    assert finding.evidence == ("A checkpoint writes 2.0 GB and takes 300 ms, every 10 steps.",)


@pytest.mark.parametrize(
    ("written", "advice"),
    [({0: 300e6}, "Save less often"), ({0: 3e9}, "A rank writes 30 times"), ({0: 300e6, 1: 300e6}, "2 ranks each")],
)
def test_checkpoints_are_judged_against_the_size_of_the_model(written, advice):
    run = built_run(steps=62, checkpoint=now_and_then(300, 0), facts={"models": [{"parameter_bytes": 100_000_000}]})
    saves = [{"kind": "checkpoint", "step": 9, "rank": rank, "bytes": size} for rank, size in written.items()]
    assert check(CheckpointStall(), replace(run, spans=table("spans", saves))).advice.startswith(advice)


def test_one_checkpoint_has_no_known_period():
    assert check(CheckpointStall(), built_run(steps=62, checkpoint=now_and_then(900, 0, every=99))).severity == "info"


def test_collections_at_different_steps_add_up():
    pauses = sum(now_and_then(100, rank, first=5 + rank) for rank in range(4))
    finding = check(GarbageCollection(), built_run(steps=62, gc=pauses))
    assert (finding.cause, finding.ranks) == ("gc", (0, 1, 2, 3))
    assert finding.saving_s == pytest.approx(0.040)


def test_one_full_collection_on_each_rank_is_ordinary():
    pauses = sum(now_and_then(300, rank, every=99, first=20 + rank) for rank in range(4))
    assert isinstance(check(GarbageCollection(), built_run(steps=62, gc=pauses)), Passed)


def test_a_stall_is_traced_to_its_line():
    run = built_run(steps=62, other=now_and_then(200, 3))
    run = with_samples(run, ["train.py:7 in log", "train.py:30 in main"], now_and_then(200, 3))
    finding = check(StepOutlier(), run)
    assert (finding.cause, finding.ranks) == ("other", (3,))
    assert finding.saving_s == pytest.approx(0.020)
    assert "every 10 steps" in finding.evidence[0] and "train.py:7 in log" in finding.evidence[1]


def test_jitter_in_a_very_short_step_is_no_stall():
    run = built_run(steps=62, forward=0.2, backward=0.3, optimizer=0.1, transfer=0, other=now_and_then(1, 3, every=4))
    assert isinstance(check(StepOutlier(), run), Passed)


@pytest.mark.parametrize(
    ("device", "stall_ms", "is_note"), [("cpu", 80, True), ("cpu", 200, False), ("cuda", 80, False)]
)
def test_brief_irregular_stalls_in_a_model_on_a_cpu_are_a_note(device, stall_ms, is_note):
    forward = np.full((62, 1), 30.0)
    forward[[5, 6, 11, 19, 22, 29, 30, 41, 45, 54, 56, 60]] += stall_ms
    finding = check(StepOutlier(), built_run(1, steps=62, forward=forward, facts={"device": device}))
    assert (finding.severity == "info") == is_note


def test_queueing_for_a_core_is_no_stall():
    stalls = now_and_then(200, 3)
    assert isinstance(check(StepOutlier(), built_run(steps=62, other=stalls, preempted_s=stalls / 1000)), Passed)


def test_work_in_every_step():
    finding = check(LoopOverhead(), built_run(other=25))
    assert finding.ranks == (0, 1, 2, 3)
    assert finding.saving_s == pytest.approx(0.025, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "call", "library", "cpu_share", "cause", "advice"),
    [
        ("main", "torch.cuda.empty_cache", "", 1, "other", "Remove the call"),
        ("main", "writer.add_histogram", "numpy.histogram", 1, "other", "Log less often"),
        ("log_batch", "time.sleep", "", 0, "other", "Log less often"),
        ("main", "roc_auc_score", "sklearn.metrics._ranking.roc_curve", 1, "other", "metrics less often"),
        ("main", "copy.deepcopy", "copy.deepcopy", 1, "other", "only when the copy is needed"),
        ("save_model", "pickle.dump", "", 1, "checkpoint", "checkpoints less often"),
        ("main", "json.dump", "json.dump", 1, "other", "append"),
        ("next_batch", "f.read", "", 0, "storage", "DataLoader"),
        ("getBatch", "torch.stack", "", 1, "preprocessing", "DataLoader"),
        ("main", "session.get", "urllib3.response.read", 0, "other", "server"),
        ("main", "AdamW", "torch.optim.optimizer.__init__", 1, "other", "before the loop"),
        ("update_ema", "p.mul_", "", 1, "other", "_foreach_"),
        ("sample", "np.random.choice", "", 1, "other", "with replacement"),
        ("main", "names.index", "", 1, "other", "lookup table"),
        ("add_histogram", "np.histogram", "numpy.histogram", 1, "other", "Log less often"),
        ("main", "time.sleep", "", 0, "other", "Remove the sleep"),
        ("main", "torch.log", "", 1, "other", "one call on whole tensors"),
    ],
)
def test_advice_follows_from_what_the_line_does(function, call, library, cpu_share, cause, advice):
    run = with_samples(built_run(other=40), ["train.py:9 in main"], 10)
    run = with_samples(run, [f"train.py:7 in {function}"], 30, call=call, library=library, cpu_share=cpu_share)
    finding = check(LoopOverhead(), run)
    assert (finding.cause, finding.location) == (cause, "train.py:7")
    assert advice in finding.advice
    assert finding.saving_s == pytest.approx(0.030, rel=1e-3)


def test_an_explicit_collection_is_to_be_removed():
    run = with_samples(built_run(gc=50), ["train.py:7 in main"], 50, "gc", call="gc.collect")
    finding = check(GarbageCollection(), run)
    assert finding.location == "train.py:7" and finding.advice.startswith("Remove")


@pytest.mark.parametrize("power", [1, 2])
def test_a_long_batch_is_no_stall_but_does_not_hide_one(power):
    length = 1 + now_and_then(3, slice(None))
    sized = {"forward": 30 * length**power, "backward": 60 * length**power, "batch_elements": 100 * length}
    assert isinstance(check(StepOutlier(), built_run(steps=62, **sized)), Passed)
    finding = check(StepOutlier(), built_run(steps=62, other=now_and_then(400, 1, first=4), **sized))
    assert finding.ranks == (1,)
    assert finding.saving_s == pytest.approx(0.040, rel=0.01)


@pytest.mark.parametrize("every", [2, 3])
@pytest.mark.parametrize("phase", ["other", "forward"])
def test_frequent_stalls_do_not_hide_in_the_deviation(every, phase):
    times = {"forward": 30 + noise(62, 4, 1), "other": 0}
    times[phase] = times[phase] + now_and_then(90, slice(None), every, first=0)
    assert check(StepOutlier(), built_run(steps=62, **times)).saving_s == pytest.approx(0.090 / every, rel=0.05)


def test_steps_that_alternate_between_two_models_are_no_stalls():
    weight = 1 + now_and_then(2, slice(None), every=2, first=0)
    assert isinstance(check(StepOutlier(), built_run(steps=62, forward=30 * weight, backward=60 * weight)), Passed)


RAMP = np.arange(62.0)[:, None]


def test_a_line_that_grows_is_named_beside_a_longer_one():
    run = with_samples(built_run(steps=62, other=70 + RAMP * 1.5), ["train.py:3 in main"], 70)
    finding = check(Slowdown(), with_samples(run, ["train.py:7 in main"], RAMP * 1.5))
    assert finding.location == "train.py:7"
    assert finding.saving_s == pytest.approx(24 * 0.0015, rel=0.01)  # the middle step against that of the first fifth


def test_growth_is_found_although_the_first_fifth_of_the_job_was_disturbed():
    forward = 30 + 3 * np.maximum(RAMP, 20)
    assert "steadily slower" in check(Slowdown(), built_run(steps=62, forward=forward)).summary


def test_a_growing_backward_is_a_graph_that_is_kept():
    assert "detach" in check(Slowdown(), built_run(steps=62, backward=60 + 2 * RAMP)).advice


@pytest.mark.parametrize(
    "times",
    [
        {"forward": 30 + 3 * RAMP, "batch_elements": 30 + 3 * RAMP},
        {"forward": 30 + 3 * RAMP, "preempted_s": 0.003 * RAMP},
        {"forward": 30 + 100 * (RAMP > 30)},
    ],
)
def test_larger_batches_a_busy_host_and_one_jump_are_no_growth(times):
    assert isinstance(check(Slowdown(), built_run(steps=62, **times)), Passed)


@pytest.mark.parametrize(
    ("sampled", "device", "severity"),
    [
        ({"call": "x.tolist"}, "cpu", "critical"),
        ({"call": "torch.matmul"}, "cpu", "info"),
        ({"call": "time.sleep", "cpu_share": 0}, "cpu", None),
        ({"call": "self.teacher", "library": "torch.nn.modules.linear.forward"}, "cpu", None),
        ({"call": "x.tolist"}, "cuda", None),
    ],
)
def test_host_code_in_forward(sampled, device, severity):
    run = built_run(forward=200, facts={"device": device})
    verdict = check(HostCodeInModel(), with_samples(run, ["model.py:7 in forward"], 200, "forward", **sampled))
    assert getattr(verdict, "severity", None) == severity


@pytest.mark.parametrize(("saves", "cause"), [(1, "checkpoint"), (0, "other")])
def test_an_upload_belongs_to_the_checkpoint_if_the_job_saves_any(saves, cause):
    run = with_samples(built_run(other=40), ["train.py:7 in upload"], 40, call="client.put", cpu_share=0)
    run = replace(run, spans=table("spans", [{"kind": "checkpoint", "step": 9}] * saves))
    assert check(LoopOverhead(), run).cause == cause


@pytest.mark.parametrize(("backward_ms", "is_found"), [(3, True), (40, False)])
def test_a_line_far_longer_than_backward_is_found_although_no_sample_met_the_forward_pass(backward_ms, is_found):
    """Beside a backward pass as long as itself, the line may be a model of plain tensor arithmetic."""
    run = built_run(1, forward=np.nan, backward=backward_ms, other=30, facts={"device": "cpu"})
    verdict = check(LoopOverhead(), with_samples(run, ["train.py:28 in sample"], 30))
    assert getattr(verdict, "location", None) == ("train.py:28" if is_found else None)
