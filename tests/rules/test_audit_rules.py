from dataclasses import replace

import numpy as np
import pytest

import sdp_profile
from sdp_profile.model.facts import LoaderFacts
from sdp_profile.model.observations import Audit, LoaderPass
from sdp_rules import (
    DebugSettings,
    DenseEmbedding,
    DuplicateData,
    GradientsNotCleared,
    NonFiniteWeights,
    Passed,
    TrainingInEvalMode,
    UnusedParameterSearch,
    WeightsNotUpdated,
)
from tests.support.built_runs import built_run, check, with_samples

STEPS = (2, 3, 5, 8, 12, 18, 27, 41)
REAL = {"loader": {"shuffle": True}, "optimizers": [{"name": "SGD", "parameters": 1000}]}


def audited(run=None, **fields):
    """A field is a value, or a function of the step."""
    run = run or built_run(1, facts=REAL)

    def audit(rank, step):
        values = {name: value(step) if callable(value) else value for name, value in fields.items()}
        return Audit(attempt=0, rank=rank, step=step, threads=1, **values)

    return replace(run, audits=tuple(audit(rank, step) for rank in range(run.world_size) for step in STEPS))


def severity(rule, run):
    verdict = check(rule, run)
    if isinstance(verdict, Passed):
        return None
    [finding] = verdict if isinstance(verdict, list) else [verdict]
    return finding.severity


HEAD = {"left_out": 2, "left_out_elements": 10, "optimized": 4, "with_gradient": 4}
CASES = [
    (DebugSettings(), {"switches": ("CUDA_LAUNCH_BLOCKING",)}, "warning"),
    (DebugSettings(), {"switches": ("deterministic_algorithms",)}, "info"),
    (DebugSettings(), {"switches": ("NCCL_IB_DISABLE",)}, None),  # on one node
    (DebugSettings(), {"switches": lambda step: ("profiler",) * (step in (3, 5, 41))}, None),
    (TrainingInEvalMode(), {"has_train_mode": True, "eval_mode": lambda step: step > 20}, "warning"),
    (TrainingInEvalMode(), {"has_train_mode": True, "eval_mode": True}, "info"),
    (TrainingInEvalMode(), {"has_train_mode": False, "eval_mode": lambda step: step > 20}, None),
    (NonFiniteWeights(), {"weights_finite": lambda step: step < 20}, "critical"),
    (NonFiniteWeights(), {"weights_finite": lambda step: step != 18}, None),
    (WeightsNotUpdated(), {"learning_rate": lambda step: max(1 - step / 10, 0)}, "warning"),
    (WeightsNotUpdated(), {"learning_rate": lambda step: max(1 - step / 41, 0)}, None),
    (WeightsNotUpdated(), {"learning_rate": 0.0, "weights": (1, 2), "weights_finite": True}, None),
    (WeightsNotUpdated(), {"learning_rate": 0.1, "weights": (1, 2), "weights_finite": True}, "warning"),
    (WeightsNotUpdated(), {"learning_rate": 0.1, "weights": lambda step: (1, max(step, 12))}, None),  # GradScaler
    (WeightsNotUpdated(), HEAD | {"last_is_left_out": True}, "warning"),
    (WeightsNotUpdated(), HEAD | {"last_is_left_out": False}, "info"),
    (WeightsNotUpdated(), HEAD | {"left_out_elements": 1000}, None),  # copies in float32
    (GradientsNotCleared(), {"gradients_kept": True}, "warning"),
]


@pytest.mark.parametrize(("rule", "fields", "expected"), CASES)
def test_mistakes_and_what_looks_like_them(rule, fields, expected):
    assert severity(rule, audited(**fields)) == expected


@pytest.mark.parametrize(
    ("rows", "weight_share", "optimizer_ms", "saving_s"),
    [(10**6, 0.9, 50, 0.045), (1000, 0.9, 50, None), (10**6, 0.3, 50, None), (10**6, 0.9, 2, None)],
)
def test_a_dense_embedding_is_worth_its_share_of_the_optimizer(rows, weight_share, optimizer_ms, saving_s):
    run = built_run(1, optimizer=optimizer_ms, batch_elements=500)
    verdict = check(DenseEmbedding(), audited(run, embedding_rows=rows, embedding_share=weight_share))
    if saving_s is None:
        assert isinstance(verdict, Passed)
    else:
        assert verdict.saving_s == pytest.approx(saving_s, rel=0.01)


def test_under_plain_sgd_a_dense_embedding_shows_in_backward():
    run = built_run(1, forward=16, backward=47, optimizer=4.6, batch_elements=500)
    finding = check(DenseEmbedding(), audited(run, embedding_rows=10**6, embedding_share=0.98))
    assert finding.saving_s == pytest.approx(0.98 * 0.0046, rel=0.01)


def test_a_script_that_only_measures_speed_gets_a_note():
    assert severity(GradientsNotCleared(), audited(built_run(1, steps=20), gradients_kept=True)) == "info"


@pytest.mark.parametrize(("decay", "expected"), [(0.01, "info"), (0.1, "critical")])
def test_only_a_weight_decay_that_was_chosen_shows_that_a_script_is_meant_to_learn(decay, expected):
    facts = {"device": "cpu", "optimizers": [{"name": "AdamW", "weight_decay": decay}]}
    assert severity(GradientsNotCleared(), audited(built_run(1, 20, facts=facts), gradients_kept=True)) == expected


@pytest.mark.parametrize(("optimizer", "expected"), [("SGD", "info"), ("AdamW", "critical")])
def test_nan_weights_are_harmless_only_where_a_script_that_measures_speed_may_just_diverge(optimizer, expected):
    run = built_run(1, 20, facts={"device": "cpu", "optimizers": [{"name": optimizer}]})
    assert severity(NonFiniteWeights(), audited(run, weights_finite=lambda step: step < 20)) == expected


def test_anomaly_detection_is_worth_what_samples_saw_and_only_on_a_cpu():
    def saving_s(device):
        run = audited(built_run(2, facts={"device": device}), switches=("anomaly_detection",))
        run = with_samples(run, ["a.py:1 in f"], 20, "forward", library="torch.fx.traceback.format_stack")
        return check(DebugSettings(), with_samples(run, ["a.py:1 in f"], 10, "forward"))[0].saving_s

    assert saving_s("cpu") == pytest.approx(0.020, rel=0.01)
    assert saving_s("cuda") is None


@pytest.mark.parametrize(("search_s", "expected"), [(0.008, "warning"), (0.0002, "info")])
def test_a_search_for_unused_parameters_goes_by_its_cost(search_s, expected):
    finding = check(UnusedParameterSearch(), audited(built_run(2), found_unused=False, unused_search_s=search_s))
    assert (finding.severity, finding.saving_s) == (expected, pytest.approx(search_s, rel=0.01))


def test_training_that_goes_wrong_outranks_any_saving():
    run = audited(built_run(2, input=200, facts=REAL), has_train_mode=True, eval_mode=lambda step: step > 20)
    first, second, *_ = sdp_profile.analyze(run).findings
    assert first.cause == "correctness" and second.saving_s > 0.1


def with_passes(training, validation=None, **loader):
    def one(purpose, number, samples):
        digests = tuple(map(tuple, np.reshape(samples, (-1, 8)).tolist()))
        place = {"attempt": 0, "rank": 0, "step": 0, "loader_number": number}
        return LoaderPass(**place, purpose=purpose, loader=LoaderFacts(**loader), digests=digests)

    passes = [one("training", 0, training)]
    if validation is not None:
        passes.append(one("validation", 1, validation))
    return replace(built_run(1, facts={"loader": loader}), passes=tuple(passes))


def test_workers_that_repeat_each_other():
    stream = {"num_workers": 2, "sampler": "_InfiniteConstantSampler"}
    twice = np.arange(48).reshape(-1, 8).repeat(2, axis=0)
    assert "get_worker_info" in check(DuplicateData(), with_passes(twice, **stream))[0].advice
    assert severity(DuplicateData(), with_passes(np.arange(96), **stream)) is None
    assert severity(DuplicateData(), with_passes(np.zeros(96, int), **stream)) is None


def test_validation_on_training_samples():
    assert severity(DuplicateData(), with_passes(np.arange(96), np.arange(80, 176), shuffle=True)) == "warning"
    assert severity(DuplicateData(), with_passes(np.arange(96), np.arange(96))) == "info"
    assert severity(DuplicateData(), with_passes(np.arange(96), np.arange(94, 190), shuffle=True)) is None
