"""`sdp-profile run`: one launcher of one job."""

import errno
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import sdp_core
from sdp_core.placement import node_name, placement
from sdp_core.trace.codec import NotATrace
from sdp_core.trace.trackers import SOCKET_VARIABLE
from sdp_core.trace.writer import TraceWriter
from sdp_core.warn import keep_warnings_claimed, warn_once
from sdp_profile.aws.container import default_job_folder
from sdp_profile.errors import InputError
from sdp_profile.launch.supervisor import CommandExit, Supervisor
from sdp_profile.live.process import Ending, MonitorProcess
from sdp_profile.live.settings import MonitorSettings
from sdp_profile.live.sinks import parse_sinks
from sdp_profile.live.triggers import check_selectors, parse_actions
from sdp_profile.model.config import Config
from sdp_profile.readers.job_folder import holds_a_finished_job

_BOOT_FOLDER = Path(sdp_core.__file__).parent / "recording" / "_boot"
_DISK_TIMEOUT_S = 10
_CANNOT_EXECUTE = 126  # a shell's status for a command that it found but could not start


def new_job_folder() -> Path:
    """Ranks that each have their own `run` must all choose the same folder, so it is named after their launch."""
    place = placement()
    if (in_sagemaker := default_job_folder()) is not None:
        return in_sagemaker
    if place is not None and place.world_size > 1 and place.launch:
        return Path("runs") / f"job-{node_name().rpartition('-')[2]}"
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def record(command: Sequence[str], job: Path, config: Config, resume: bool = False, engine: bool = False) -> int:
    """Run the command, and return its exit status. If nothing can be written, it runs unrecorded."""
    if shutil.which(command[0]) is None:
        hint = f"Try `python {command[0]}`" if command[0].endswith(".py") else "Check its name and PATH"
        raise InputError(f"cannot run {command[0]!r}: it is not an executable command. {hint}")
    node = job.absolute() / node_name()
    settings = _monitor_settings(config)
    with Supervisor() as supervisor:
        if _prepare(job, node, resume):
            return _run_recorded(supervisor, command, job, node, settings, engine)
        _start(supervisor, command, _environment(None, engine))
        return supervisor.wait().status


def _run_recorded(
    supervisor: Supervisor, command: Sequence[str], job: Path, node: Path, settings: MonitorSettings, engine: bool
) -> int:
    os.environ["SDP_PROFILE_NODE"] = node.name
    keep_warnings_claimed()
    writer = TraceWriter(node, "launcher")
    # Arguments and the environment can hold secrets, so only the program's name is kept.
    _note(writer, "facts", program=Path(command[0]).name, settings=settings.config.to_store())
    place = placement()
    is_first_on_host = place is None or place.local_rank == 0
    clean_up = ExitStack()
    monitor = _start_monitor(node, settings, clean_up) if is_first_on_host else None
    ended = CommandExit(_CANNOT_EXECUTE)
    try:
        pid = _start(supervisor, command, _environment(job, engine))
        ended = supervisor.wait(on_stop=lambda name: _note(writer, "stop", reason=name))
        if ended.returncode:  # the command may itself be a rank
            writer.note("exit", pid=pid, status=ended.returncode)
            writer.flush()
    finally:
        if monitor is not None:
            monitor.stop(Ending.FAILED if ended.is_failure else Ending.FINISHED)
        clean_up.close()
        writer.close(status=ended.status, signal=ended.stop_signal)
    if monitor is not None and not writer.failed:
        print(f"sdp-profile: recorded. Next: sdp-profile report {job}", file=sys.stderr)
    return ended.status


def _start_monitor(node: Path, settings: MonitorSettings, clean_up: ExitStack) -> MonitorProcess:
    """Sinks that join the script's run listen for its rank 0, in a folder that only this user can enter."""
    if not settings.joins_script:
        return MonitorProcess(node, settings)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            folder = clean_up.enter_context(tempfile.TemporaryDirectory(prefix="sdp-", ignore_cleanup_errors=True))
            listener.bind(os.path.join(folder, "sinks"))
        except OSError as error:
            warn_once("trackers", f"the sinks cannot join the script's run, for want of a socket in TMPDIR: {error}")
            return MonitorProcess(node, settings)
        listener.listen()
        os.environ[SOCKET_VARIABLE] = listener.getsockname()
        return MonitorProcess(node, replace(settings, script_link=listener.fileno()))


def _monitor_settings(config: Config) -> MonitorSettings:
    triggers = parse_actions(config.actions)
    if any(trigger.names_a_rule for trigger in triggers):
        from sdp_profile.findings.selection import configured_rules  # start-up time: it needs pandas

        check_selectors(triggers, (rule.name for rule in configured_rules(config.rules)))
    return MonitorSettings(config, triggers, sinks=parse_sinks(config.sinks))


def _note(writer: TraceWriter, kind: str, **fields: object) -> None:
    writer.note(kind, **fields)
    writer.flush_soon()


def _start(supervisor: Supervisor, command: Sequence[str], environment: dict[str, str]) -> int:
    try:
        return supervisor.start(_keeping_our_path(command), environment)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None


def _keeping_our_path(command: Sequence[str]) -> list[str]:
    """`env PYTHONPATH=. python train.py` would take the recorder off the path."""
    words = list(command)
    if Path(words[0]).name != "env":
        return words
    for index, word in enumerate(words[1:], 1):
        name, equals, value = word.partition("=")
        if not equals:
            break
        if name == "PYTHONPATH":
            words[index] = f"PYTHONPATH={os.pathsep.join(filter(None, [str(_BOOT_FOLDER), value]))}"
    return words


def _environment(job: Path | None, engine: bool) -> dict[str, str]:
    """What `sitecustomize` needs in order to record into a job folder, to start the engine, or both."""
    ours = {}
    if job is not None:
        ours["SDP_PROFILE_JOB"] = str(job.absolute())
    if engine:
        ours["SDP_PROFILE_ENGINE"] = "1"
    if ours:
        ours["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT_FOLDER), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **ours}


def _prepare(job: Path, node: Path, resume: bool) -> bool:
    """Whether the job can be recorded. A thread does the looking, because a stalled disk may never answer."""
    done: Future[None] = Future()

    def look() -> None:
        try:
            _make_folder(job, node, resume)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=look, daemon=True).start()
    try:
        done.result(_DISK_TIMEOUT_S)
    except OSError as error:  # TimeoutError is one
        warn_once("disk", f"cannot write to {job} ({error.strerror or 'it does not answer'}); the job runs unrecorded")
        return False
    return True


def _make_folder(job: Path, node: Path, resume: bool) -> None:
    if job.exists() and not job.is_dir():
        raise InputError(f"{job} is a file. Give -o a folder")
    try:
        # Under mpirun or srun, the node's folder is this launch's own, and a quick rank may be done already.
        finished = not resume and not node.exists() and holds_a_finished_job(job)
    except NotATrace as error:
        raise InputError(f"{job} holds a file that cannot be added to: {error}. Give -o a new folder") from None
    if finished:
        raise InputError(f"{job} holds a finished job. Give -o a new folder, or add --resume to continue that job")
    node.mkdir(parents=True, exist_ok=True)
    if not os.access(node, os.W_OK):
        raise PermissionError(errno.EACCES, "Permission denied")
