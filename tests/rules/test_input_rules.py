import numpy as np
import pytest

from sdp_profile.model.run import Run
from sdp_rules import CPUBottleneck, FSxBottleneck, IOBottleneck, LowGPUUtilization, Passed, Skipped
from tests.support.built_runs import built_run, check, with_counters

IDLE, BUSY = {0: [2] * 50}, {0: [95] * 50}


@pytest.mark.parametrize("rule", [CPUBottleneck(), IOBottleneck(), LowGPUUtilization(), FSxBottleneck()])
def test_without_data_a_rule_says_what_it_lacked(rule):
    verdict = check(rule, Run())
    assert isinstance(verdict, Skipped) and verdict.reason


@pytest.mark.parametrize("workers", [0, 2])
def test_preprocessing_and_blocked_reads_are_told_apart(workers):
    computing, blocked = (built_run(input=40, cpu_share=share, workers=workers) for share in (0.95, 0.05))
    for rule, guilty, innocent, cause in (
        (CPUBottleneck(), computing, blocked, "preprocessing"),
        (IOBottleneck(), blocked, computing, "storage"),
    ):
        finding = check(rule, guilty)
        assert (finding.cause, finding.ranks, finding.severity) == (cause, (0, 1, 2, 3), "critical")
        # Workers still have to make the first batch of the two epochs that begin within the 58 steady steps.
        assert finding.saving_s == pytest.approx(0.040 * 56 / 58, rel=1e-3)
        assert isinstance(check(rule, innocent), Passed)
        assert isinstance(check(rule, built_run(input=0.5, workers=workers)), Passed)


def test_more_workers_are_advised_only_where_cores_are_free():
    assert "num_workers=3" in check(CPUBottleneck(), built_run(input=200, cores=32)).advice
    assert "No core is free" in check(CPUBottleneck(), built_run(input=200, cores=4)).advice


def test_part_of_a_core_is_worth_another_worker():
    """One worker needs 450 ms for a step's batches, and the trainer 200 ms. Two cores can do both in 325 ms."""
    run = built_run(1, input=250, forward=80, backward=113, workers=1, cores=2, cpu_s=0.2)
    finding = check(CPUBottleneck(), with_counters(run, cpu_percent=[100 * 650 / 450 / 2] * 50))
    assert "num_workers=2 (now 1)" in finding.advice
    assert finding.saving_s == pytest.approx(0.450 - 0.325, rel=0.01)
    assert "No core is free" in check(CPUBottleneck(), with_counters(run, cpu_percent=[95] * 50)).advice


def test_with_samples_alone_a_short_job_can_fire_and_one_hot_core_cannot():
    assert check(CPUBottleneck(), with_counters(gpu_percent=IDLE, cpu_percent=[97] * 50)).cause == "preprocessing"
    one_hot = with_counters(gpu_percent=IDLE, cpu_percent=[13] * 50, core_percent={0: [100] * 50})
    assert isinstance(check(CPUBottleneck(), one_hot), Passed)
    assert check(IOBottleneck(), with_counters(gpu_percent=IDLE, iowait_percent=[60] * 50)).cause == "storage"
    assert isinstance(check(IOBottleneck(), with_counters(gpu_percent=BUSY, iowait_percent=[60] * 50)), Passed)


def test_low_gpu_utilization():
    assert "under-used" in check(LowGPUUtilization(), with_counters(gpu_percent={0: [40] * 50})).summary
    assert "idle" in check(LowGPUUtilization(), with_counters(gpu_percent={0: np.tile([95, 95, 0], 20)})).summary
    assert isinstance(check(LowGPUUtilization(), with_counters(gpu_percent=BUSY)), Passed)
    assert isinstance(check(LowGPUUtilization(), with_counters(gpu_percent={0: [0]})), Skipped)


@pytest.mark.parametrize(
    ("first_ms", "persistent", "advised"), [(400, False, True), (400, True, False), (20, False, False)]
)
def test_a_wait_at_each_epochs_start_points_at_workers_that_start_again(first_ms, persistent, advised):
    wait = np.full((60, 1), 20.0)
    wait[::20] = first_ms
    loader = {"num_workers": 2, "persistent_workers": persistent}
    finding = check(CPUBottleneck(), built_run(input=wait, workers=2, facts={"loader": loader}))
    assert ("persistent_workers=True" in finding.advice) == advised
    assert (f"{800 / (800 + 56 * 20):.0%} of the wait is for the first batch" in finding.evidence[0]) == (first_ms > 20)
