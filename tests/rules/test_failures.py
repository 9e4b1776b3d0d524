"""Hang, Crash and Goodput on written traces: several hosts, GPUs and hours, which real test jobs cannot have."""

import math

import pytest

import sdp_profile
from sdp_profile.findings.selection import chosen_rules
from sdp_profile.live.actions import StopAction
from sdp_profile.live.announcement import Announcement
from sdp_rules import Goodput, Skipped
from tests.support.built_runs import built_run, check
from tests.support.written_traces import START_NS, Trace, fail, trainers

GRADIENTS = "all_reduce of gradients"
RESET = {"type": "RuntimeError", "message": "[gloo/transport/tcp/pair.cc:553] Connection reset by peer", "stack": []}


@pytest.fixture
def running(monkeypatch):
    monkeypatch.setattr("sdp_profile.readers.job_folder.FRESH_NS", 1 << 62)


def verdicts(folder):
    return [(f.cause, f.ranks) for f in sdp_profile.analyze(folder, rules=["Hang", "Crash"]).findings]


@pytest.mark.parametrize(
    ("step_s", "halt", "limit_s"),
    [
        (0.1, {}, 30),
        (20, {}, 200),
        (0.1, {"longest_pause_s": 50}, 150),
        (0.1, {"pause": "validation"}, 900),
        (0.1, {"pause": "validation", "phase": "input"}, 60),
        (0.1, {"pause": "compilation"}, 900),
    ],
)
def test_the_limit_follows_the_jobs_own_steps_and_pauses(tmp_path, running, step_s, halt, limit_s):
    waiter, stuck = (trace.steps(30, step_s) for trace in trainers(tmp_path, 2))
    for lasting, expected in ((limit_s - 1, []), (limit_s + 1, [("hang", (1,))])):
        waiter.halt(lasting, GRADIENTS), stuck.halt(lasting, **halt)
        assert verdicts(tmp_path) == expected


def test_waiting_for_a_rank_that_keeps_moving_is_never_a_hang(tmp_path, running):
    validating, waiter = (trace.steps(30) for trace in trainers(tmp_path, 2))
    validating.note("heartbeat", 7200), waiter.halt(7200, "barrier")
    assert verdicts(tmp_path) == []


def test_an_idle_notebook_is_no_hang(tmp_path, running):
    trainers(tmp_path, 1)[0].steps(30).halt(86400, in_loop=False, loops_left=1)
    assert verdicts(tmp_path) == []


def test_a_loader_that_never_delivers_after_training_is_a_hang(tmp_path, running):
    trainers(tmp_path, 1)[0].steps(30).halt(70, in_loop=False, loops_left=1, phase="input", pause="validation")
    assert verdicts(tmp_path) == [("hang", (0,))]


def test_on_gpus_the_rank_that_has_queued_least_is_at_fault(tmp_path, running):
    for rank, trace in enumerate(trainers(tmp_path, 4, device="cuda")):
        trace.steps(30).halt(40, launched=0 if rank == 2 else 5)  # the others block in loss.item()
    assert verdicts(tmp_path) == [("hang", (2,))]


def test_a_host_that_stops_writing_is_dead_whatever_its_clock_says(tmp_path, running):
    for rank in range(4):
        trace = Trace(tmp_path, node="ab"[rank // 2], pid=rank, ahead_s=500 * (rank // 2), rank=rank, world_size=4)
        trace.steps(30)
        if rank < 2:
            trace.halt(40, GRADIENTS)
    assert verdicts(tmp_path) == [("crash", (2, 3))]


def test_with_one_hosts_folder_the_fault_is_among_the_others(tmp_path, running):
    for rank, trace in enumerate(trainers(tmp_path, 4, nodes="ab")):
        trace.steps(30).halt(40, GRADIENTS) if rank < 2 else trace.path.unlink()
    assert verdicts(tmp_path) == [("hang", (2, 3))]


def test_the_odd_rank_out_has_the_uneven_input(tmp_path, running):
    for rank, trace in enumerate(trainers(tmp_path, 4)):
        ran_out = {"out_of_batches": True, "passes_ended": 1, "backwards": 0, "loops_left": 1}
        trace.steps(30).halt(40, GRADIENTS) if rank == 3 else trace.steps(30).halt(40, "barrier", **ran_out)
    assert verdicts(tmp_path) == [("uneven_inputs", (3,))]


def test_a_rank_that_sleeps_between_equal_epochs_is_stuck_not_uneven(tmp_path, running):
    waiter, stuck = (trace.steps(30) for trace in trainers(tmp_path, 2))
    waiter.halt(40, GRADIENTS, passes_ended=1)
    stuck.halt(40, passes_ended=1, out_of_batches=True, backwards=0, loops_left=1)
    assert verdicts(tmp_path) == [("hang", (1,))]


def test_nccls_abort_after_its_timeout_is_not_the_cause(tmp_path):
    waiter, stuck = (trace.steps(30) for trace in trainers(tmp_path, 2))
    waiter.halt(600, GRADIENTS), stuck.halt(600)
    Trace(tmp_path, "agent", pid=9).note("exit", 603.1, pid=1, status=-6).note("exit", 603.2, pid=2, status=-15)
    assert verdicts(tmp_path) == [("hang", (1,))]


def test_nccls_abort_on_a_ranks_own_gpu_error_is_the_cause(tmp_path):
    waiter, failed = (trace.steps(30) for trace in trainers(tmp_path, 2))
    error = {"type": "RuntimeError", "message": "CUDA error: an illegal memory access was encountered", "stack": []}
    waiter.halt(3, GRADIENTS), failed.note("device_error", 3.1, **error).halt(3)
    Trace(tmp_path, "agent", pid=9).note("exit", 6.1, pid=2, status=-6).note("exit", 6.2, pid=1, status=-15)
    [finding] = sdp_profile.analyze(tmp_path, rules=["Hang", "Crash"]).findings
    assert (finding.cause, finding.ranks) == ("crash", (1,))
    assert "illegal memory access" in finding.summary


def test_the_first_failure_is_found_across_clocks_that_disagree(tmp_path):
    for rank, (ahead_s, at, kind) in enumerate([(0, 5.5, "OSError"), (60, 4.0, "ValueError")]):
        trace = Trace(tmp_path, node="ab"[rank], pid=rank, ahead_s=ahead_s, rank=rank, world_size=2).steps(30)
        trace.note("exception", at, type=kind, message="", stack=[]).note("close", at, failed=True)
    assert verdicts(tmp_path) == [("crash", (1,))]


def test_a_lost_host_is_blamed_and_not_those_that_noticed(tmp_path):
    for trace in [trace.steps(30) for trace in trainers(tmp_path, 4, nodes="ab")][:2]:
        trace.note("exception", 3.5, **RESET).note("close", 3.6, failed=True)
    assert verdicts(tmp_path) == [("crash", (2, 3))]


def test_a_silent_death_outranks_the_kill_that_later_ends_the_job(tmp_path):
    trainers(tmp_path, 2)[0].steps(30).halt(20, GRADIENTS)
    Trace(tmp_path, "monitor", pid=9).note("exit", 3, pid=2, status=None).note("exit", 23.5, pid=1, status=-9)
    assert verdicts(tmp_path) == [("crash", (1,))]


def test_an_abort_after_every_script_has_ended_is_not_blamed_on_collectives(tmp_path):
    for trace in trainers(tmp_path, 2):
        trace.steps(30).note("close", 3.1, failed=False)
    Trace(tmp_path, "monitor", pid=9).note("exit", 3.2, pid=2, status=-6).note("exit", 3.3, pid=1, status=-15)
    [finding] = sdp_profile.analyze(tmp_path, rules=["Crash"]).findings
    assert finding.summary.startswith("Rank 1 crashed as Python shut down")


@pytest.mark.parametrize("status", [None, -9, -15])
def test_a_job_that_is_killed_whole_has_no_rank_at_fault(tmp_path, status):
    monitor = Trace(tmp_path, "monitor", pid=9)
    for rank, trace in enumerate(trainers(tmp_path, 3)):
        trace.steps(30), monitor.note("exit", 3.5 + rank / 1000, pid=rank + 1, status=status)
    assert verdicts(tmp_path) == []


def test_a_rank_that_dies_before_it_has_a_trace_is_named(tmp_path):
    Trace(tmp_path, "agent").note("exit", 1, pid=7, status=3, local_rank=1).note(
        "exit", 1.1, pid=6, status=-15, local_rank=0
    )
    [finding] = sdp_profile.analyze(tmp_path, rules=["Crash"]).findings
    assert finding.ranks == (1,) and "exited with status 3" in finding.summary


def spot_job(folder, **resumed):
    """100 s to start, 3,600 steps of 1 s with a 20 s save before steps 1,000, 2,000 and 3,000, then 500 s down."""
    for trace in trainers(folder, 2, start=100, age_s=100):
        trace.steps(1000, 1)
        for count in (999, 999, 599):
            trace.steps(1, 1, checkpoint=20).steps(count, 1)
    for trace in trainers(folder, 4, 11, "b", start=3760 + 500 + 100, age_s=100, **resumed):
        trace.steps(1000, 1).note("close", trace.time)
    return sdp_profile.analyze(folder, rules=["Goodput"])


@pytest.mark.parametrize(
    ("written_s", "repeated_steps"),
    [(3160, 600), (2140, 1600), (4300, 600)],
    ids=["the last checkpoint", "an earlier one", "a copy from S3"],
)
def test_goodput_of_a_spot_interruption(tmp_path, written_s, repeated_steps):
    report = spot_job(tmp_path, loaded_files_written_ns=[START_NS + written_s * 10**9])
    expected = {"total_s": 5360, "startup_s": 200, "checkpoint_s": 60, "downtime_s": 500, "checkpoint_interval_s": 1020}
    expected |= {"repeated_steps": repeated_steps, "repeated_s": repeated_steps, "productive_s": 4600 - repeated_steps}
    expected["best_checkpoint_interval_s"] = math.sqrt(2 * 20 * 4660)
    assert {key: report.to_dict()["goodput"][key] for key in expected} == pytest.approx(expected, abs=0.01)
    assert f"cost {(600 + repeated_steps) / 5360:.0%}" in report.findings[0].summary


@pytest.mark.parametrize("loaded", [[], [START_NS - 10**15]], ids=["nothing", "pretrained weights"])
def test_repeated_steps_are_unknown_without_a_load_of_a_checkpoint(tmp_path, loaded):
    goodput = spot_job(tmp_path, loaded_files_written_ns=loaded).to_dict()["goodput"]
    assert goodput["repeated_steps"] is goodput["repeated_s"] is None


def test_a_restart_whose_repeated_steps_are_unknown_has_only_a_least_cost(tmp_path):
    least = f"1 restart cost at least {600 / 5360:.0%}"
    assert least in spot_job(tmp_path).findings[0].summary
    verdict = check(Goodput(threshold=20), sdp_profile.load(tmp_path))
    assert isinstance(verdict, Skipped) and least in verdict.reason and "no load of a checkpoint" in verdict.reason


def test_the_wait_before_a_finished_job_is_resumed_is_no_downtime(tmp_path):
    for pid, start in ((1, 0), (2, 86400)):
        trace = trainers(tmp_path, 1, pid, start=start)[0].steps(100, 1)
        trace.note("close", trace.time)
    assert sdp_profile.analyze(tmp_path).to_dict()["goodput"]["share"] == pytest.approx(1)


def test_other_tools_files_cannot_be_judged():
    assert all(isinstance(check(rule, built_run()), Skipped) for rule in chosen_rules(["Hang", "Crash", "Goodput"]))


@pytest.mark.parametrize(("other", "cause"), [({}, "uneven_inputs"), ({"first_pass_batches": 28}, "crash")])
def test_gloos_abort_at_the_end_of_only_one_ranks_epoch_is_uneven_input(tmp_path, other, cause):
    survivor, aborted = (trace.steps(28) for trace in trainers(tmp_path, 2))
    aborted.note("facts", 2.8, first_pass_batches=28)
    survivor.note("facts", 2.8, **other).note("exception", 2.9, **RESET).note("close", 3, failed=True)
    Trace(tmp_path, "agent", pid=9).note("exit", 2.95, pid=2, status=-6)
    assert verdicts(tmp_path) == [(cause, (1,))]


@pytest.mark.parametrize(("woke_at", "word"), [(59.9, "stopped"), (10, "frozen")])
def test_a_stopped_rank_wakes_in_order_to_die(tmp_path, woke_at, word):
    waiter, _ = (trace.steps(30) for trace in trainers(tmp_path, 2))
    waiter.halt(57, GRADIENTS)
    monitor = Trace(tmp_path, "monitor", pid=9).note("process", 4, pid=2, state="stopped")
    monitor.note("process", woke_at, pid=2, state=None).note("exit", 60, pid=1, status=-9)
    monitor.note("exit", 60, pid=2, status=-9)
    [finding] = sdp_profile.analyze(tmp_path, rules=["Hang", "Crash"]).findings
    assert finding.summary == f"The job hangs: rank 1 is {word}."


WORKER_ERROR = """Caught FileNotFoundError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/venv/lib/python3.11/site-packages/torch/utils/data/_utils/worker.py", line 374, in _worker_loop
    data = fetcher.fetch(index)
           ^^^^^^^^^^^^^^^^^^^^
  File "/code/data.py", line 26, in __getitem__
    return self.read(index)
  File "/code/data.py", line 31, in read
    open(name)
FileNotFoundError: [Errno 2] No such file or directory: '7.jpg'
"""


@pytest.mark.parametrize(
    ("length", "told", "place"),
    [
        (1000, ": [Errno 2] No such file or directory: '7.jpg'", "/code/data.py:31 in read"),
        (WORKER_ERROR.index("^^^") + 9, "", "train.py:7 in main"),
    ],
    ids=["whole", "cut short"],
)
def test_an_error_in_a_loaders_worker_is_told_without_its_traceback(tmp_path, length, told, place):
    stack = ["torch/_utils.py:794 in reraise", "train.py:7 in main"]
    fail(trainers(tmp_path, 1)[0].steps(30), "FileNotFoundError", WORKER_ERROR[:length], stack)
    [finding] = sdp_profile.analyze(tmp_path, rules=["Crash"]).findings
    assert finding.summary == f"Rank 0 failed: FileNotFoundError{told}"
    assert finding.evidence[1:3] == ("It was raised in a worker of the DataLoader.", f"Rank 0: {place}")


def test_a_later_failure_of_the_same_rank_does_not_hide_the_first(tmp_path):
    for number, message in enumerate(["loss is NaN", "cannot allocate 12 MB", "cannot allocate 7 MB"]):
        fail(trainers(tmp_path, 1, number + 1, start=100 * number)[0].steps(30), "ValueError", message)
    last, first = sdp_profile.analyze(tmp_path, rules=["Crash"]).findings
    assert last.summary.endswith("7 MB") and "2 attempts have ended in this way." in last.evidence
    assert first.summary.endswith("loss is NaN")


@pytest.mark.parametrize(("restart", "advice"), [(0, "Check the network"), (1, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE")])
def test_gloo_failing_to_connect_after_a_restart_points_at_torchruns_store(tmp_path, restart, advice):
    for trace in trainers(tmp_path, 2, restart=restart):
        fail(trace, "RuntimeError", "Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:152] timed out")
    [finding] = sdp_profile.analyze(tmp_path, rules=["Crash"]).findings
    assert advice in finding.advice and "pair.cc" not in finding.summary


def test_no_checkpoint_interval_is_advised_after_a_failure_without_a_restart(tmp_path):
    fail(trainers(tmp_path / "once", 1)[0].steps(30).steps(1, checkpoint=1).steps(30), "ValueError", "")
    assert "would lose least" not in str(sdp_profile.analyze(tmp_path / "once"))
    assert "would lose least" in str(spot_job(tmp_path / "spot"))


@pytest.mark.parametrize(("peer_waits", "stops"), [(False, False), (True, True)])
def test_the_stop_action_needs_more_than_silence(tmp_path, monkeypatch, peer_waits, stops):
    """A rank's trace has stopped for 1,000 s while its monitor's goes on, as when the disk was full for one of them."""
    monkeypatch.setattr("sdp_profile.readers.job_folder.FRESH_NS", 1 << 62)  # the job is still running
    silent, peer = (trace.steps(30) for trace in trainers(tmp_path, 2))
    if peer_waits:
        peer.halt(1000, GRADIENTS)
    Trace(tmp_path, "monitor", pid=9).note("heartbeat", silent.time + 1000)
    [finding] = sdp_profile.analyze(tmp_path, rules=["Hang"]).findings
    assert StopAction().applies_to(Announcement.of(finding, "started"), job_runs=True) == stops
