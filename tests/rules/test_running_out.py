"""Memory, shared memory and open files that run out."""

from dataclasses import replace

import numpy as np
import pytest

from sdp_profile.findings.run_rules import default_findings
from sdp_profile.job import Job
from sdp_profile.model.observations import Audit
from sdp_profile.model.run import Event
from sdp_rules import HostMemoryGrowth, OpenFiles, Passed, SharedMemoryFull, Skipped
from tests.support.built_runs import START_NS, built_run, check, with_counters

MB, GB = 1e6, 1e9


def memory(free=20 * GB, run=None, **of_rank_0):
    """Series in megabytes, twice a second."""
    count = len(next(iter(of_rank_0.values())))
    own = {f"{name}_bytes": {0: np.multiply(values, MB)} for name, values in of_rank_0.items()}
    return with_counters(run, memory_used_bytes=[GB] * count, memory_limit_bytes=[GB + free] * count, **own)


@pytest.mark.parametrize("is_off", [True, False])
def test_growth_with_the_collector_off_names_that(is_off):
    run = replace(built_run(), audits=(Audit(attempt=0, rank=0, step=5, gc_disabled=is_off),))
    finding = check(HostMemoryGrowth(), memory(run=run, trainer_anonymous=[300, 370, 430, 510, 580, 640]))
    assert ("gc.disable()" in finding.advice) == is_off


def test_a_leak_is_found_in_three_seconds():
    finding = check(HostMemoryGrowth(), memory(trainer_anonymous=[300, 370, 430, 510, 580, 640]))
    assert (finding.ranks, finding.severity) == ((0,), "critical")


@pytest.mark.parametrize(("samples", "is_doubted"), [(21, True), (241, False)])
def test_a_forecast_from_a_short_recording_says_how_short(samples, is_doubted):
    run = memory(trainer_anonymous=570 + 6 * np.arange(samples))
    text = " ".join(check(HostMemoryGrowth(), run).evidence)
    assert ("from only" in text, "from only 10.0 s" in text) == (is_doubted, is_doubted)


@pytest.mark.parametrize(
    "series",
    [
        {"trainer_anonymous": [200, 420, 480, 490, 492, 492]},  # an allocator that warms up
        {"trainer_anonymous": [250, 286, 301, 309, 365, 400, 430, 458, 470, 487, 534, 546, 546, 552, 552, 532]},
        {"trainer_anonymous": [300, 320, 340, 360, 380]},  # too little to tell from so few samples
        {"trainer_anonymous": [300] * 12, "trainer_rss": np.arange(12) * 500},  # a mapped file is being read
        {"trainer_anonymous": [600] * 8, "loader_anonymous": [1200] * 8, "loader_private": [20] * 3 + [140] * 5},
    ],
)
def test_growth_that_is_no_leak(series):
    assert isinstance(check(HostMemoryGrowth(), memory(**series)), Passed)


@pytest.mark.parametrize(("validation_s", "is_leak"), [(2, False), (0, True)])
def test_workers_that_start_for_validation_are_no_leak(validation_s, is_leak):
    """A spawned worker takes seconds to import torch, and grows all the while."""
    run = built_run(1, 40, workers=1, validation_s=validation_s * (np.arange(40)[:, None] == 5))
    run = memory(run=run, loader_anonymous=[160, 160, 200, 260, 310, 360, 400])
    assert isinstance(check(HostMemoryGrowth(), run), Passed) != is_leak


@pytest.mark.parametrize("epochs", [1, 4])
def test_workers_that_copy_the_trainer_even_if_each_epoch_has_new_ones(epochs):
    private = np.tile(np.linspace(20, 400, 10), epochs)
    level = np.ones(len(private))
    run = memory(trainer_anonymous=600 * level, loader_anonymous=1200 * level, loader_private=private)
    finding = check(HostMemoryGrowth(), run)
    assert finding.severity == "warning"  # they cannot copy more than they share, which fits
    assert "800 MB" in finding.summary
    assert "numpy" in finding.advice


def test_what_workers_allocate_is_not_called_a_copy():
    added = np.linspace(20, 400, 10)
    run = memory(trainer_anonymous=[600] * 10, loader_anonymous=1200 + added, loader_private=added)
    assert "cache" in check(HostMemoryGrowth(), run).advice


@pytest.mark.parametrize(("free", "first"), [(6 * GB, "memory"), (600 * GB, "preprocessing")])
def test_memory_that_lasts_a_minute_outranks_any_saving(free, first):
    run = memory(free, built_run(1, input=100), trainer_anonymous=np.arange(24) * 50)
    assert default_findings(Job(run))[0].cause == first


def shared(used, total=64, run=None):
    run = run or built_run(2, workers=2)
    return with_counters(run, shm_used_bytes=np.multiply(used, MB), shm_total_bytes=[total * MB] * len(used))


def test_shared_memory_that_is_nearly_full_or_filling():
    assert isinstance(check(SharedMemoryFull(), shared([30] * 12)), Passed)
    assert "--shm-size" in check(SharedMemoryFull(), shared([30, 61, 30] * 4)).advice
    assert isinstance(check(SharedMemoryFull(), shared([0] * 12, total=0)), Skipped)  # it has no limit
    assert ".clone()" in check(SharedMemoryFull(), shared(np.arange(12) * 50, total=8000)).advice


def test_a_crash_for_want_of_shared_memory_is_one_finding():
    run = built_run(2, workers=2)
    message = "unable to allocate shared memory(shm) for file </torch_7509_133632122_10>: No space left on device (28)"
    details = {"role": "trainer", "type": "RuntimeError", "message": message, "stack": []}
    error = Event("exception", START_NS + 5 * 10**9, "algo-1", 0, 1, details)
    run = replace(run, state="interrupted", ranks=run.ranks.assign(pid=[10, 11]), events=(error,))
    first, *rest = default_findings(Job(shared([5] * 12, run=run)))
    assert (first.cause, first.ranks, first.also_seen_by) == ("memory", (0, 1), ("Crash",))
    assert all(finding.loss != "failure" for finding in rest)


def test_open_files_against_their_limit():
    limit = {0: [1024] * 12}
    assert isinstance(check(OpenFiles(), with_counters(open_files={0: [900] * 12}, open_files_limit=limit)), Passed)
    finding = check(OpenFiles(), with_counters(open_files={0: 204 + np.arange(12) * 20}, open_files_limit=limit))
    assert finding.fails_in_s == pytest.approx(15)  # 600 are left, at 40 a second
