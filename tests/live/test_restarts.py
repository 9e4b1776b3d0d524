"""Unchanged scripts that crash and come back, under torchrun and mp.spawn."""

import json
import math
import os
import signal
import subprocess
import sys

import pytest

import sdp_profile
from tests.support.processes import CLI, JOBS, cli, free_port, record, report, torchrun, words
from tests.support.webhooks import webhook_server

SCRIPT = JOBS / "resumable.py"


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """torchrun restarts a job whose rank 1 got SIGKILL, with `watch` started before it and a webhook."""
    folder = tmp_path_factory.mktemp("restarted")
    watcher = subprocess.Popen(
        words(*CLI, "watch", folder / "job", "--json"), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        assert "Waiting for a job" in watcher.stderr.readline()
        with webhook_server() as (url, posts):
            command = [*torchrun(2, "--max-restarts", 1), SCRIPT, folder / "state.pt", "SIGKILL"]
            done = cli("run", "-o", folder / "job", "--action", f"Crash=webhook:{url}/hunter2", "--", *command)
        watched = watcher.communicate(timeout=120)[0]
    finally:
        watcher.kill()
    assert watcher.returncode == 0
    return folder / "job", done, posts, [json.loads(line) for line in watched.splitlines()]


def test_a_restarted_job_gives_one_report_with_both_attempts(restarted):
    data = report(restarted[0])
    assert (data["job"]["state"], data["job"]["attempts"], data["job"]["steps"]) == ("finished", 2, 27 + 20)
    crash = data["findings"][0]
    assert (crash["cause"], crash["ranks"], crash["severity"]) == ("crash", [1], "warning")
    assert "SIGKILL" in crash["summary"]

    goodput = data["goodput"]
    assert [(attempt["steps"], attempt["repeated_steps"]) for attempt in goodput["attempts"]] == [(27, 7), (20, 0)]
    assert goodput["repeated_s"] >= 7 * 0.02 and goodput["productive_s"] >= 36 * 0.02 and goodput["downtime_s"] >= 1.5
    parts = ("productive_s", "startup_s", "checkpoint_s", "downtime_s", "repeated_s")
    assert math.isclose(sum(goodput[part] for part in parts), goodput["total_s"])
    assert goodput["best_checkpoint_interval_s"] > 0
    assert "was productive" in str(sdp_profile.analyze(restarted[0]))


def test_the_log_the_webhook_and_watch_each_tell_of_the_crash_once(restarted):
    job, done, posts, watched = restarted
    assert done.stderr.count("sdp-profile: Crash started") == 1
    assert [(post["finding"]["event"], post["finding"]["ranks"]) for post in posts] == [("started", [1])]
    assert [(line["event"], line["ranks"]) for line in watched if line["cause"] == "crash"] == [("started", [1])]
    assert not any(b"hunter2" in path.read_bytes() for path in job.rglob("*.sdp"))


def test_mp_spawn_crashes_and_comes_back_with_another_world_size(tmp_path):
    job, state = tmp_path / "job", tmp_path / "state.pt"
    done = record(job, SCRIPT, state, "raise", 3, status=1)
    assert "sdp-profile: Crash started (critical): Rank 1 failed first: KeyError: 'label'" in done.stderr
    crash = sdp_profile.analyze(job).findings[0]
    assert (crash.ranks, crash.severity) == ((1,), "critical")
    assert "resumable.py" in crash.evidence[1]

    assert "Crash" not in record(job, SCRIPT, state, "raise", 2).stderr  # that is an earlier launch's news
    goodput = sdp_profile.analyze(job).to_dict()["goodput"]
    assert [(attempt["world_size"], attempt["repeated_steps"]) for attempt in goodput["attempts"]] == [(3, 7), (2, 0)]


def test_a_segfault_is_named(tmp_path):
    record(tmp_path / "job", SCRIPT, tmp_path / "state.pt", "SIGSEGV", 2, status=1)
    crash = sdp_profile.analyze(tmp_path / "job").findings[0]
    assert (crash.ranks, crash.summary) == ((1,), "Rank 1 failed first: it was killed by SIGSEGV.")


def test_a_job_that_is_asked_to_stop_has_not_crashed(tmp_path):
    command = [sys.executable, JOBS / "plain.py", "--steps", 10**5, "--progress"]
    launcher = subprocess.Popen(words(*CLI, "run", "-o", tmp_path, "--", *command), stdout=subprocess.PIPE)
    for _ in range(30):
        launcher.stdout.readline()
    launcher.terminate()
    launcher.communicate()
    assert sdp_profile.analyze(tmp_path, rules=["Hang", "Crash"]).findings == []


def test_two_nodes_give_one_announcement_and_stop_reaches_both(tmp_path):
    rule = tmp_path / "rules.py"
    rule.write_text(
        "import sdp_rules\n"
        "class Always(sdp_rules.Rule):\n"
        "    def check(self, job):\n"
        "        return sdp_rules.Finding(summary='Always.')\n"
    )
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    script = "import signal, runpy, sys; signal.signal(15, lambda *_: print('SIGTERM', flush=True)); sys.argv.pop(0); "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    with webhook_server() as (url, posts):
        flags = ["--rule", rule, "--action", "Always=stop", "--action", f"Always=webhook:{url}/a"]
        command = [sys.executable, "-c", script, JOBS / "plain.py", "--steps", 10**5, "--sleep", 0.002]
        launchers = [
            subprocess.Popen(
                words(*CLI, "run", "-o", tmp_path / "job", *flags, "--", *command),
                env=os.environ | shared | {"RANK": str(rank)},
                cwd=JOBS,  # where the script's own imports are
                stdout=subprocess.PIPE,
            )
            for rank in range(2)
        ]
        try:
            assert [launcher.stdout.readline() for launcher in launchers] == [b"SIGTERM\n"] * 2
        finally:
            for launcher in launchers:
                launcher.send_signal(signal.SIGHUP)
        assert [launcher.communicate()[0] for launcher in launchers] == [b""] * 2
    assert [post["finding"]["event"] for post in posts] == ["started"]
    assert len(sdp_profile.load(tmp_path / "job").nodes) == 2
