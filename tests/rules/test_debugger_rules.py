from dataclasses import replace

import numpy as np
import pytest

import sdp_rules
from sdp_profile.model.run import Run
from sdp_rules import BatchSize, Dataloader, GPUMemoryIncrease, LoadBalancing, MaxInitializationTime, Passed, Skipped
from tests.support.built_runs import START_NS, built_run, check, with_counters

# What the service reported for a real ProfilerReport job.
EFFECTIVE_DEFAULTS = {
    "BatchSize": dict(
        cpu_threshold_p95=70, gpu_threshold_p95=70, gpu_memory_threshold_p95=70, patience=1000, window=500
    ),
    "CPUBottleneck": dict(threshold=50, gpu_threshold=10, cpu_threshold=90, patience=1000),
    "IOBottleneck": dict(threshold=50, gpu_threshold=10, io_threshold=50, patience=1000),
    "GPUMemoryIncrease": dict(increase=5, patience=1000, window=10),
    "LoadBalancing": dict(threshold=0.2, patience=1000),
    "LowGPUUtilization": dict(threshold_p95=70, threshold_p5=10, window=500, patience=1000),
    "MaxInitializationTime": dict(threshold=20),
    "StepOutlier": dict(stddev=3, mode=None, n_outliers=10),
    "Dataloader": dict(min_threshold=70, max_threshold=200),
    "OverallSystemUsage": {},
    "OverallFrameworkMetrics": {},
}


def gpu(percent, filled=None, activity=None):
    memory = {} if activity is None else {"gpu_memory_activity_percent": {0: np.resize(activity, 60)}}
    if filled is not None:
        memory |= {"gpu_memory_used_bytes": {0: np.resize(filled, 60)}, "gpu_memory_total_bytes": {0: [100] * 60}}
    return with_counters(gpu_percent={0: [percent] * 60}, cpu_percent=[20] * 60, **memory)


@pytest.mark.parametrize(("name", "defaults"), EFFECTIVE_DEFAULTS.items())
def test_debuggers_names_and_defaults(name, defaults):
    rule = getattr(sdp_rules, name)()
    assert vars(rule).items() >= (defaults | {"scan_interval_us": 60_000_000}).items()
    assert isinstance(check(rule, Run()), Skipped)


def test_batch_size_goes_by_memory_filled():
    assert check(BatchSize(), gpu(30, filled=20)).severity == "warning"
    assert isinstance(check(BatchSize(), gpu(30, filled=95, activity=5)), Passed)
    assert isinstance(check(BatchSize(), gpu(95, filled=20)), Passed)
    assert check(BatchSize(), gpu(30, activity=5)).severity == "info"


def test_gpu_memory_increase_goes_by_memory_filled_and_ignores_start_up():
    step_up = [10] * 30 + [16] * 30
    assert check(GPUMemoryIncrease(), gpu(90, filled=step_up)).cause == "memory"
    assert isinstance(check(GPUMemoryIncrease(), gpu(90, filled=[0] * 20 + [60] * 40)), Passed)
    assert isinstance(check(GPUMemoryIncrease(), gpu(90, activity=step_up)), Skipped)


def test_patience_delays_only_a_running_job():
    assert isinstance(check(BatchSize(), replace(gpu(30, filled=20), state="running")), Skipped)
    assert check(BatchSize(patience=50), replace(gpu(30, filled=20), state="running")).cause == "configuration"


def test_load_balancing():
    assert (
        "GPU 1 averages 40%"
        in check(LoadBalancing(), with_counters(gpu_percent={0: [100] * 20, 1: [40] * 20})).evidence[0]
    )
    assert isinstance(check(LoadBalancing(), with_counters(gpu_percent={0: [100] * 20, 1: [95] * 20})), Passed)


def test_max_initialization_time():
    run = built_run()
    late = replace(run, nodes=run.nodes.assign(start_ns=START_NS - 25 * 60 * 10**9))
    assert "25.0 min" in check(MaxInitializationTime(), late).summary
    assert isinstance(check(MaxInitializationTime(threshold=30), late), Passed)
    stuck = replace(late, steps=run.steps.iloc[:0], ranks=run.ranks.iloc[:0], settings={"rules": []})
    assert "No step" in check(MaxInitializationTime(), stuck).summary


def test_the_start_of_a_profiler_trace_is_not_the_start_of_its_job():
    traced = built_run(facts={"torch": None})
    assert isinstance(check(MaxInitializationTime(), traced), Skipped)
    sampled_by_debugger = with_counters(traced, cpu_percent=[20] * 60)
    assert isinstance(check(MaxInitializationTime(), sampled_by_debugger), Passed)


def test_dataloader():
    unknown = check(Dataloader(), built_run(input=40, cpu_share=None))
    assert (unknown.cause, unknown.saving_s) == ("input", pytest.approx(0.040, rel=1e-3))
    assert isinstance(check(Dataloader(), built_run(cores=96)), Passed)
    run = built_run(cores=96)
    assert "4 loaders on 96 cores" in check(Dataloader(), replace(run, steps=run.steps.iloc[:0])).evidence[0]


def test_the_overall_rules_only_summarise():
    assert "GPU 30%, 30%, 30%" in check(sdp_rules.OverallSystemUsage(), gpu(30)).detail
    assert "forward 30%" in check(sdp_rules.OverallFrameworkMetrics(), built_run(input=0, transfer=5)).detail
