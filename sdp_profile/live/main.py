"""The process beside a job. It samples its host and watches its ranks; that of rank 0 also runs the rules."""

import os
import pickle
import select
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sdp_core.trace import schema
from sdp_core.trace.writer import TraceWriter
from sdp_profile.live.local_processes import LocalProcesses
from sdp_profile.live.process import LENGTH_BYTES, STAYING, Ending
from sdp_profile.live.rule_thread import RuleThread
from sdp_profile.live.settings import MonitorSettings
from sdp_profile.live.stopping import StopRequests
from sdp_profile.monitor.crowding import CrowdingSampler
from sdp_profile.monitor.gpus import GpuSampler
from sdp_profile.monitor.host import HostSampler
from sdp_profile.monitor.trainers import TrainerSampler

INTERVAL_S = 0.5
_LAST_RANKS_S = 3  # ranks that end together are this far apart at most
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_SINKS_LIBRARIES = r"(mlflow|alembic|sqlalchemy|pydantic|tensorboard|wandb|requests|urllib3)\b"


def main() -> None:
    _, _tag, node_folder, parent_pid = sys.argv
    # Whatever a user's rule prints must not be taken for a finding.
    to_parent = os.fdopen(os.dup(_STDOUT), "wb", buffering=0)
    os.dup2(_STDERR, _STDOUT)
    # Before any thread starts: a filter that one adds while it imports is lost if another is within `catch_warnings`.
    warnings.filterwarnings("ignore", module=_SINKS_LIBRARIES)
    length = int.from_bytes(_read_from_parent(LENGTH_BYTES))
    settings = pickle.loads(_read_from_parent(length))

    monitor = Monitor(Path(node_folder), settings, to_parent)
    ending = monitor.follow_parent(int(parent_pid))
    monitor.finish(ending)
    os._exit(0)  # an action that never returns must not keep this process


class Monitor:
    def __init__(self, node_folder: Path, settings: MonitorSettings, to_parent: BinaryIO) -> None:
        tables = schema.MONITOR_TABLES if settings.samples_host else ()
        self._writer = TraceWriter(node_folder, "monitor", tables)
        self._processes = LocalProcesses(self._writer, settings.samples_host, settings.since_ns)
        self._rule_thread = RuleThread(settings, self._processes, self._writer, to_parent)
        self._has_sinks = bool(settings.sinks)
        self._failed_tasks: set[str] = set()
        self._tasks: dict[str, Callable[[], None]] = {"process": self._processes.refresh}
        self._stop_requests: StopRequests | None = None
        if settings.samples_host:
            self._add_samplers()

    def follow_parent(self, parent_pid: int) -> Ending:
        # At once, so that a rank which is already in trouble is known before the rules first run.
        with self._isolated("process"):
            self._processes.refresh()
        # Forked loader workers hold the pipe open, so a parent's death need not close it.
        while os.getppid() == parent_pid:
            if self._wait(pipes=[_STDIN]):
                return Ending(_read_from_parent(1))
            self._tick()
        return Ending.DIED

    def finish(self, ending: Ending) -> None:
        self._processes.stop_admitting()
        if ending != Ending.DETACHED:
            self._outlast_other_ranks(ending)
        self._processes.note_exits()
        if self._stop_requests is not None:
            self._stop_requests.end_orphans()
        self._writer.flush()
        self._rule_thread.hand_over()
        self._rule_thread.conclude(failed=ending in (Ending.FAILED, Ending.DIED))
        self._rule_thread.close_sinks()
        self._writer.close()

    def _outlast_other_ranks(self, ending: Ending) -> None:
        """A rank that ends early, or dies, leaves the others in just the trouble that is worth reporting."""
        # A container may end with its command, so the sinks need their final values before the parent is let go.
        patience_ends = time.monotonic() + (_LAST_RANKS_S if self._has_sinks else 0)
        while time.monotonic() < patience_ends and self._ranks_still_run():
            self._wait(pipes=[])
            self._tick()
        if ending != Ending.DIED and self._ranks_still_run():
            self._rule_thread.conclude(failed=ending == Ending.FAILED)
            self._rule_thread.tell_parent(STAYING)
        while self._ranks_still_run():
            self._wait(pipes=[])
            self._tick()

    def _ranks_still_run(self) -> bool:
        return self._processes.has_running() or self._rule_thread.sees_running_ranks()

    def _add_samplers(self) -> None:
        makers: dict[str, Callable[[], Callable[[], None]]] = {
            "host": lambda: HostSampler(self._writer).sample,
            "trainer": lambda: TrainerSampler(self._writer, self._processes.running_trainers).sample,
            "crowding": lambda: CrowdingSampler(self._writer, self._processes.running_trainers).sample,
            "GPU": lambda: GpuSampler(self._writer).sample,
            "stop request": self._follow_stop_requests,
        }
        for name, make in makers.items():
            with self._isolated(name):
                self._tasks[name] = make()

    def _follow_stop_requests(self) -> Callable[[], None]:
        self._stop_requests = StopRequests(self._writer, self._processes)
        return self._stop_requests.look

    def _wait(self, pipes: list[int]) -> bool:
        """Wait for one interval, or until a pipe can be read, and say whether one can."""
        deadline = time.monotonic() + INTERVAL_S
        while True:
            left_s = max(deadline - time.monotonic(), 0)
            ready, _, _ = select.select([*pipes, *self._processes.exit_handles], [], [], left_s)
            if not ready:
                return False
            self._processes.note_exits(ready)  # at once, while the status can still be read
            if any(pipe in ready for pipe in pipes):
                return True

    def _tick(self) -> None:
        for name, task in self._tasks.items():
            with self._isolated(name):
                task()
        self._rule_thread.start_when_due()

    @contextmanager
    def _isolated(self, task: str) -> Iterator[None]:
        """One task that fails must not end the others."""
        try:
            yield
        except Exception as error:
            if task not in self._failed_tasks:
                self._failed_tasks.add(task)
                self._writer.note("notice", text=f"{task} samples are incomplete: {error!r}")


def _read_from_parent(count: int) -> bytes:
    """Fewer bytes if the pipe has closed. It is unbuffered, so that `select` sees what is left."""
    data = b""
    while len(data) < count and (piece := os.read(_STDIN, count - len(data))):
        data += piece
    return data
