"""Samples each trainer of this node, and its loader workers apart."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from sdp_core.trace import schema
from sdp_core.trace.writer import TraceWriter
from sdp_profile.monitor import PROCESS_TAG
from sdp_profile.monitor.cgroup import read_words
from sdp_profile.monitor.cpu_budget import CpuBudget
from sdp_profile.monitor.traffic import total_or_nan
from sdp_profile.readers.job_folder import Process

_SAMPLES_PER_SEARCH = 4  # looking for children is the costly part
_FIRST_SAMPLES = 20  # of a trainer; it is done in each of these, while workers start
# Counting a worker's private pages walks all of its page tables. The reserve lets a short job have a few counts.
_PRIVATE_MEMORY_SHARE = 0.005  # of a core
_PRIVATE_MEMORY_RESERVE_S = 0.4
_PRIVATE_MEMORY_RESTS = (2, 20)  # in samples, at least and at most; it grows with each count of the same workers


class _Usage(NamedTuple):
    cpu_s: float
    ended_children_cpu_s: float
    kernel_s: float  # the part of `cpu_s` in system mode
    ended_children_kernel_s: float
    resident_bytes: float
    anonymous_bytes: float  # resident, without mapped files and shared memory
    read_bytes: float  # from any file system


class _TrainerTotals(NamedTuple):
    time_s: float
    own_cpu_s: float
    loader_cpu_s: float
    loader_kernel_s: float
    read_bytes: float


class TrainerSampler:
    def __init__(self, writer: TraceWriter, running_trainers: Callable[[], list[Process]]) -> None:
        self._writer = writer
        self._running_trainers = running_trainers
        self._seen: set[Path] = set()
        self._children: dict[psutil.Process, list[psutil.Process]] = {}
        self._previous: dict[psutil.Process, _TrainerTotals] = {}
        self._samples = 0
        self._ages: Counter[psutil.Process] = Counter()  # in samples
        self._budget = CpuBudget(_PRIVATE_MEMORY_SHARE, _PRIVATE_MEMORY_RESERVE_S)
        self._private_counted: dict[psutil.Process, int] = {}  # in which sample
        self._private_counts: Counter[psutil.Process] = Counter()  # since its children last changed

    def sample(self) -> None:
        self._samples += 1
        self._find_trainers()
        # Those whose workers' memory was counted longest ago come first, so that all get their turn.
        for trainer in sorted(self._children, key=lambda trainer: self._private_counted.get(trainer, 0)):
            self._ages[trainer] += 1
            age = self._ages[trainer]
            search = age <= _FIRST_SAMPLES or age % _SAMPLES_PER_SEARCH == 0
            try:
                if search:
                    self._find_children(trainer)
                self._sample_trainer(trainer, count_files=search)
            except psutil.Error:  # it has ended
                del self._children[trainer]
                self._previous.pop(trainer, None)
                self._private_counted.pop(trainer, None)
                del self._ages[trainer], self._private_counts[trainer]

    def _find_children(self, trainer: psutil.Process) -> None:
        children = [child for child in descendants(trainer) if not _is_monitor(child)]
        if set(children) != set(self._children[trainer]):
            self._private_counts[trainer] = 0
        self._children[trainer] = children

    def _find_trainers(self) -> None:
        for trainer in self._running_trainers():
            pid = trainer.header["process"]["pid"]
            if trainer.path not in self._seen and psutil.pid_exists(pid):
                self._seen.add(trainer.path)
                self._children[psutil.Process(pid)] = []

    def _sample_trainer(self, trainer: psutil.Process, count_files: bool) -> None:
        own = _usage(trainer)
        workers = []
        for child in self._children[trainer]:
            with contextlib.suppress(psutil.Error):  # a worker has ended with its epoch
                workers.append(_usage(child))
        # Linux adds the CPU time and reads of children that have ended to their parent's figures.
        workers_cpu_s = sum(worker.cpu_s + worker.ended_children_cpu_s for worker in workers)
        workers_kernel_s = sum(worker.kernel_s + worker.ended_children_kernel_s for worker in workers)
        now = _TrainerTotals(
            time_s=time.monotonic(),
            own_cpu_s=own.cpu_s,
            loader_cpu_s=own.ended_children_cpu_s + workers_cpu_s,
            loader_kernel_s=own.ended_children_kernel_s + workers_kernel_s,
            read_bytes=own.read_bytes + sum(worker.read_bytes for worker in workers),
        )
        then = self._previous.get(trainer)
        self._previous[trainer] = now
        if then is None:
            return
        interval_s = now.time_s - then.time_s
        open_files = _open_files(trainer) if count_files else (math.nan, math.nan)
        self._writer.row(
            schema.TRAINERS,
            time.monotonic_ns(),
            trainer.pid,
            max(now.own_cpu_s - then.own_cpu_s, 0) / interval_s,
            max(now.loader_cpu_s - then.loader_cpu_s, 0) / interval_s,
            own.resident_bytes,
            sum(worker.resident_bytes for worker in workers),
            max(now.read_bytes - then.read_bytes, 0) / interval_s,
            own.anonymous_bytes,
            sum(worker.anonymous_bytes for worker in workers),
            self._workers_private_bytes(trainer),
            *open_files,
            max(now.loader_kernel_s - then.loader_kernel_s, 0) / interval_s,
        )

    def _workers_private_bytes(self, trainer: psutil.Process) -> float:
        """What they add to the trainer's memory. The trainer's own pages are never walked, which would hold it up."""
        shortest, longest = _PRIVATE_MEMORY_RESTS
        rest = min(shortest + self._private_counts[trainer] // 2, longest)
        is_due = self._samples - self._private_counted.get(trainer, -longest) >= rest
        if not (self._children[trainer] and is_due and self._budget.allows(rest_s=0)):
            return math.nan
        self._private_counted[trainer] = self._samples
        self._private_counts[trainer] += 1
        with self._budget.spending():
            counts = [private_bytes(child.pid) for child in self._children[trainer]]
        return total_or_nan([count for count in counts if count is not None])


def private_bytes(pid: int) -> int | None:
    """Pages that only this process has. One that it copies from its parent adds to these, but not to its RSS."""
    words = read_words(Path(f"/proc/{pid}/smaps_rollup"))
    if "Private_Dirty:" not in words:  # it has ended, or this is not Linux
        return None
    return int(words[words.index("Private_Dirty:") + 1]) * 1024


def _open_files(process: psutil.Process) -> tuple[float, float]:
    """How many it has, and how many it may have."""
    if not hasattr(process, "rlimit"):  # not on macOS
        return math.nan, math.nan
    try:
        return process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)[0]
    except psutil.AccessDenied:
        return math.nan, math.nan


def descendants(process: psutil.Process) -> list[psutil.Process]:
    """From Linux's list for each thread. psutil reads every process of the host, and would do so for each rank."""
    tasks = f"/proc/{process.pid}/task"
    if not os.path.exists(f"{tasks}/{process.pid}/children"):  # another system, or a kernel built without it
        return list(process.children(recursive=True))
    found = []
    with contextlib.suppress(FileNotFoundError):  # it has just ended
        pids = [pid for task in os.listdir(tasks) for pid in read_words(Path(tasks, task, "children"))]
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                child = psutil.Process(int(pid))
                found += [child, *descendants(child)]
    return found


def _is_monitor(process: psutil.Process) -> bool:
    """Under `attach`, a monitor is a rank's child, as its loader's workers are."""
    try:
        return PROCESS_TAG in process.cmdline()
    except psutil.Error:
        return False


def _usage(process: psutil.Process) -> _Usage:
    with process.oneshot():
        cpu = process.cpu_times()
        memory = process.memory_info()
    try:
        read = float(process.io_counters().read_chars)
    except (AttributeError, psutil.AccessDenied):  # not on macOS, nor in some sandboxes
        read = math.nan
    anonymous_bytes = memory.rss - getattr(memory, "shared", math.nan)  # only Linux tells them apart
    return _Usage(
        cpu_s=cpu.user + cpu.system,
        ended_children_cpu_s=cpu.children_user + cpu.children_system,
        kernel_s=cpu.system,
        ended_children_kernel_s=cpu.children_system,
        resident_bytes=memory.rss,
        anonymous_bytes=anonymous_bytes,
        read_bytes=read,
    )
