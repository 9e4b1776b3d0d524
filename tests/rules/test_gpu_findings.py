"""Reports on jobs whose host runs ahead of its device. The stand-in's kernels have known lengths."""

import linecache

import pytest

import sdp_profile
from tests.support.stand_in.loops import loop
from tests.support.stand_in.ranks import needs_stand_in, record_together

pytestmark = needs_stand_in
# Name: ranks, the loop and its arguments. A group's jobs run at the same time; more would starve each other's hosts.
GROUPS = [
    {"healthy": (2, "ddp", 12, "healthy"), "cpu_optimizer": (1, "ddp", 12, "cpu_optimizer")},
    {"straggler": (2, "ddp", 12, "straggler"), "side_stream": (2, "side_stream", 12)},
    {"fsdp1": (2, "sharded", 10, "fsdp1"), "hidden_logging": (1, "ddp", 12, "hidden_logging")},
    {"fsdp2": (2, "sharded", 10, "fsdp2"), "hidden_loader": (1, "ddp", 12, "hidden_loader")},
    {"fsdp2, slow device": (2, "sharded", 12, "fsdp2", 10, 1, 15), "slow_loader": (1, "ddp", 12, "slow_loader")},
    {"fsdp2, slow loader": (2, "sharded", 12, "fsdp2", 10, 1, None, 0.2)},
    {case: (1, "ddp", 12, case) for case in ("teacher", "teacher_after_a_copy", "metric_on_the_device")},
    {case: (1, "ddp", 14, case) for case in ("logging", "logging_before_backward", "teacher_and_logging")},
    {"sync_collective": (2, "ddp", 10, "sync_collective"), "python_in_forward": (1, "ddp", 10, "python_in_forward")},
    {
        "graph and loader": (1, "graph_loop", 30, True, True, 4),
        "graph alone": (1, "graph_loop", 30, False, True, 4),
        "unseen graph": (2, "graph_loop", 30, True, False, 4),
    },
]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")

    def report_on(name):
        if not (folder / name).exists():
            [group] = [group for group in GROUPS if name in group]
            record_together([(folder / each, ranks, loop, *job) for each, (ranks, *job) in group.items()])
        return sdp_profile.analyze(folder / name)

    return report_on


def usual_ms(report, category):
    """The median, since a busy machine delays the host now and then."""
    grid = report.job.grid
    times = grid.categories[category] if category in grid.categories else grid[category]
    return 1000 * grid.median(times)


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "info"]


def source_of(finding):
    path, line = finding.location.rsplit(":", 1)
    return linecache.getline(path, int(line)).strip()


@pytest.mark.parametrize("case", ["healthy", "hidden_loader", "hidden_logging", "cpu_optimizer"])
def test_host_time_that_the_device_hides_costs_nothing(reported, case):
    report = reported(case)
    phases = [usual_ms(report, name) for name in ("forward_s", "backward_s", "optimizer_s", "input", "other")]
    assert phases == pytest.approx([40, 80, 10, 0, 0], abs=2)
    assert usual_ms(report, "communication") == pytest.approx(10.1, abs=0.5)
    assert report.job.run.facts.device == "sim"
    assert report.job.buckets["transfer_s"].tolist() == pytest.approx([0.0101] * 4, abs=1e-4)
    assert alarms(report) == []


def test_a_slow_loader_costs_what_the_device_cannot_hide(reported):
    report = reported("slow_loader")
    assert usual_ms(report, "input") == pytest.approx(usual_ms(report, "step_s") - 140, abs=10)
    assert alarms(report)[0].cause == "storage"


@pytest.mark.parametrize(
    ("case", "compute_ms"), [("teacher", 190), ("teacher_after_a_copy", 190), ("metric_on_the_device", 170)]
)
def test_work_that_no_hook_names_is_compute_wherever_the_host_blocks(reported, case, compute_ms):
    report = reported(case)
    assert usual_ms(report, "compute") == pytest.approx(compute_ms, abs=10)
    assert alarms(report) == []


@pytest.mark.parametrize(
    ("case", "compute_ms"), [("logging", 130), ("logging_before_backward", 130), ("teacher_and_logging", 190)]
)
def test_logging_is_blamed_on_its_own_line(reported, case, compute_ms):
    report = reported(case)
    assert usual_ms(report, "compute") == pytest.approx(compute_ms, abs=10)
    [finding] = alarms(report)
    assert (finding.rule, source_of(finding)) == ("LoopOverhead", "time.sleep(0.04)")
    assert finding.saving_s == pytest.approx(0.04, abs=0.01)


def test_python_in_forward_counts_while_it_starves_the_device(reported):
    [finding] = alarms(reported("python_in_forward"))
    assert finding.rule == "HostCodeInModel"
    assert "float(number)" in source_of(finding)


def test_a_blocking_collective_ends_when_it_ends(reported):
    collectives = reported("sync_collective").job.collectives
    metric = collectives.query("bucket < 0 and operation == 'all_reduce'")
    assert metric.groupby("step")["duration_s"].min().median() == pytest.approx(0.0001, abs=0.001)


def test_a_slow_device_is_the_straggler(reported):
    [finding] = alarms(reported("straggler"))
    assert (finding.rule, finding.cause, finding.ranks) == ("Straggler", "compute", (1,))
    assert finding.saving_s == pytest.approx(0.045, abs=0.002)


def test_a_collective_on_a_side_stream_is_exposed_only_while_compute_waits(reported):
    report = reported("side_stream")
    assert [usual_ms(report, name) for name in ("step_s", "communication")] == pytest.approx([135, 15], abs=0.5)
    assert alarms(report) == []


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_fsdps_waits_are_told_from_its_compute(reported, kind):
    report = reported(kind)
    assert usual_ms(report, "compute") == pytest.approx(120, abs=3)
    assert usual_ms(report, "communication") == pytest.approx(usual_ms(report, "step_s") - 120, abs=3)
    shortest = report.job.collectives.groupby("operation", observed=True)["duration_s"].min()
    assert shortest.to_dict() == pytest.approx({"all_gather": 0.015, "reduce_scatter": 0.015}, abs=1e-4)
    [finding] = alarms(report)
    assert finding.cause == "communication"
    # A saving is of the mean step, in which a delayed host does count.
    grid = report.job.grid
    assert 0 < finding.saving_s <= grid.mean(grid.categories["communication"]) + 0.001


@pytest.mark.parametrize(("job", "cause"), [("fsdp2, slow device", "compute"), ("fsdp2, slow loader", "storage")])
def test_a_straggler_under_fsdp_is_named_with_its_saving(reported, job, cause):
    report = reported(job)
    [finding] = alarms(report)
    assert (finding.cause, finding.ranks) == (cause, (1,))
    # Four layers that are 15 ms slower each, or else the time for which the device waits for that rank's batch.
    lost_s = 0.06 if cause == "compute" else report.job.grid.rank_means(report.job.grid["input_s"])[1]
    assert finding.saving_s == pytest.approx(lost_s, rel=0.15)


@pytest.mark.parametrize("job", ["graph and loader", "graph alone", "unseen graph"])
def test_each_replay_of_a_captured_step_is_a_step(reported, job):
    report = reported(job)
    assert report.to_dict()["job"]["steps"] == 30
    assert usual_ms(report, "compute") == pytest.approx(52, abs=5)
    assert report.job.breakdown["peer_wait"] is None  # the graph holds the buckets
    assert alarms(report) == []
