import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

import sdp_profile
from sdp_profile.readers import job_folder
from tests.support.processes import CLI, JOBS, cli, record, refusal, report, torchrun, wait_until, words

PLAIN = JOBS / "plain.py"
AWAIT_SIGNALS = """
import signal, sys
awaited = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGTERM:
    print(number.name, flush=True)
sys.exit(7)
"""


def start(folder, *command, **options):
    return subprocess.Popen(
        words(*CLI, "run", "-o", folder, "--", *command), stdout=subprocess.PIPE, text=True, **options
    )


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_input_output_and_status_pass_through(tmp_path):
    done = cli("run", "-o", tmp_path, "--", "sh", "-c", "cat; echo err >&2; exit 42", input="in", status=42)
    assert done.stdout == "in"
    assert done.stderr.startswith("err\n")
    cli("run", "-o", tmp_path, "--", "sh", "-c", "kill -9 $$", status=137)


def test_signals_reach_the_job_and_nothing_is_left(tmp_path):
    launcher = start(tmp_path, sys.executable, "-c", AWAIT_SIGNALS)
    assert launcher.stdout.readline() == "ready\n"
    children = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.stdout.readline() == "SIGUSR1\n"
    launcher.terminate()
    assert launcher.wait() == 7
    assert len(children) == 3 and all(map(has_ended, children))


def test_a_signal_to_the_process_group_arrives_once_and_so_does_the_next_to_run_alone(tmp_path):
    launcher = start(tmp_path, sys.executable, "-c", AWAIT_SIGNALS, process_group=0)
    assert launcher.stdout.readline() == "ready\n"
    witnesses = set(psutil.Process(launcher.pid).children())
    launcher.send_signal(signal.SIGSTOP)  # so that a copy would come well after the job has taken the first
    os.killpg(launcher.pid, signal.SIGUSR1)
    assert launcher.stdout.readline() == "SIGUSR1\n"
    launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: any(map(has_ended, witnesses)))
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.stdout.readline() == "SIGUSR1\n"
    launcher.terminate()
    assert launcher.communicate()[0] == ""


def test_a_command_that_sets_pythonpath_through_env_keeps_the_recorder(tmp_path):
    show = "import sys; print('sdp_core.autostart' in sys.modules, '/mine' in sys.path)"
    done = cli("run", "-o", tmp_path, "--", "env", "A=1", "PYTHONPATH=/mine", sys.executable, "-c", show)
    assert done.stdout == "True True\n"


def test_a_restart_reads_one_launcher_of_a_long_history_and_a_zero_filled_one_is_no_obstacle(tmp_path):
    cli("run", "-o", tmp_path, "--", "false", status=1)
    [launcher] = tmp_path.glob("*/launcher-*")
    for number in range(50):
        shutil.copytree(launcher.parent, tmp_path / f"node-{number}")
    with mock.patch.object(job_folder, "read_process", wraps=job_folder.read_process) as read:
        assert not job_folder.holds_a_finished_job(tmp_path)
    assert read.call_count == 1
    for path in tmp_path.glob("*/launcher-*"):
        path.write_bytes(bytes(4096))
    assert "recorded. Next" in cli("run", "-o", tmp_path, "--", "true").stderr


def test_ctrl_c_reaches_the_job_once(tmp_path):
    keyboard, terminal = pty.openpty()
    launcher = start(tmp_path, sys.executable, "-c", AWAIT_SIGNALS, preexec_fn=lambda: _control_by(terminal))
    assert launcher.stdout.readline() == "ready\n"
    os.write(keyboard, b"\x03")
    assert launcher.stdout.readline() == "SIGINT\n"
    launcher.terminate()
    assert launcher.stdout.read() == ""
    assert launcher.wait() == 7


def _control_by(terminal):
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.close(os.open(os.ttyname(terminal), os.O_RDWR))


def test_after_sigkill_of_everything_little_is_lost(tmp_path):
    launcher = start(tmp_path, *torchrun(2), PLAIN, "--steps", 10**5, "--progress")
    wait_until(lambda: int(launcher.stdout.readline().split()[0]) > 20)
    wait_until(lambda: len(sdp_profile.load(tmp_path).steps) > 20)
    assert sdp_profile.load(tmp_path).state == "running"
    everything = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    killed_ns = time.time_ns()
    for process in reversed(everything):
        process.suspend()
    for process in everything:
        process.kill()
    wait_until(lambda: all(map(has_ended, everything)))
    launcher.wait()

    assert report(tmp_path)["job"]["state"] == "interrupted"
    assert "did not finish" in str(sdp_profile.analyze(tmp_path))
    last_step_ns = max([int(line.split()[1]) for line in launcher.stdout if line.endswith("\n")] or [killed_ns])
    assert sdp_profile.load(tmp_path).ranks["end_ns"].min() > last_step_ns - 2 * 10**9


def test_the_jobs_error_is_shown_and_its_next_launch_is_another_attempt(tmp_path):
    assert "ValueError: the job's own error" in record(tmp_path, PLAIN, "--fail-at", 5, status=1).stderr
    assert report(tmp_path)["job"]["state"] == "interrupted"
    record(tmp_path, PLAIN)
    job = report(tmp_path)["job"]
    assert (job["state"], job["attempts"], job["steps"]) == ("finished", 2, 5 + 12)


def test_a_finished_job_is_never_overwritten(tmp_path):
    cli("run", "-o", tmp_path, "--", "true")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.sdp")}
    assert "--resume" in refusal(cli("run", "-o", tmp_path, "--", "true", status=2))
    cli("run", "-o", tmp_path, "--resume", "--", "true")
    assert len(list(tmp_path.rglob("*.sdp"))) == 2 * len(before)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_disk_that_fills_up_gives_one_warning(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    done = record(tmp_path, PLAIN, "--steps", 40, ranks=2, preexec_fn=limit_files, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.stdout.count("weights") == 2
    assert done.stderr.count("sdp-profile: warning") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")
def test_a_warning_is_not_repeated_once_the_process_that_gave_it_has_ended(tmp_path):
    warn = "from sdp_core.warn import warn_once; warn_once('disk', 'it is full')"
    done = cli("run", "-o", tmp_path, "--", "sh", "-c", '"$0" -c "$1"; "$0" -c "$1"', sys.executable, warn)
    assert done.stderr.count("it is full") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, which even root cannot write to")
def test_a_folder_that_cannot_be_written_gives_one_warning():
    done = cli("run", "-o", "/proc/job", "--", "echo", "trained")
    assert done.stdout == "trained\n"
    assert len(done.stderr.splitlines()) == 1 and "runs unrecorded" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no command"),
        (["--", "train.py"], "python train.py"),
        (["--rule", "Stragler", "--", "true"], "Did you mean Straggler?"),
        (["--dataset-size", "big", "--", "true"], "'big'"),
    ],
)
def test_bad_usage_is_refused_before_anything_starts(tmp_path, arguments, cause):
    assert cause in refusal(cli("run", "-o", tmp_path / "job", *arguments, status=2))
    assert not (tmp_path / "job").exists()
