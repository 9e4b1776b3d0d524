"""Divides a file into which the traces of several ranks were merged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.kernel_names import collective_of
from sdp_profile.readers.kineto.categories import RUNTIME_CATEGORIES, on_gpu
from sdp_profile.readers.sources import Unreadable
from sdp_profile.readers.spans import Label, Spans

_RANK_IN_LABEL = re.compile(r"(?<![a-z])rank[-_ =:]*([0-9]{1,5})(?![0-9])", re.IGNORECASE)
_LEAST_LABELLED = 0.9  # of spans; a `rank` on fewer is some operator's own argument
_MOST_REPEATED = 0.25  # of launches. Within one process, no two have the same id.
_TRAINS = r"^ProfilerStep#|^Optimizer\.step#"
_MIXED = "it holds several ranks whose events cannot be told apart. Give the traces from before they were merged"


@dataclass(frozen=True, eq=False)
class RankSpans:
    spans: Spans
    rank: int | None = None  # where the events themselves say it


def split_by_rank(spans: Spans) -> list[RankSpans]:
    labels = _stated_ranks(spans)
    if (labels >= 0).mean() >= _LEAST_LABELLED:
        return [RankSpans(spans.only(labels == rank), rank) for rank in np.unique(labels[labels >= 0]).tolist()]
    parts = []
    for process in _split_by_process(spans):
        _refuse_repeated_launches(process)
        parts += split_by_gpu(process, _communicating_gpus(process))
    return [RankSpans(part) for part in parts]


def split_by_gpu(spans: Spans, gpus: Sequence[Label]) -> list[Spans]:
    """For one process that drives several GPUs. Each gets the host's spans, without the launches for the others."""
    if len(gpus) < 2:
        return [spans]
    is_gpu = on_gpu(spans)
    parts = []
    for gpu in gpus:
        elsewhere = is_gpu & ~_of_pid(spans, gpu)
        their_ids = spans.correlation[elsewhere & (spans.correlation >= 0)]
        parts.append(spans.only(~elsewhere & (is_gpu | ~np.isin(spans.correlation, their_ids))))
    return parts


def _stated_ranks(spans: Spans) -> Array:
    """Tools that merge traces note the rank in each event's arguments, or in the name of its process. Else -1."""
    by_pid = {}
    for pid in {kind.pid for kind in spans.kinds}:
        found = _RANK_IN_LABEL.search(f"{spans.processes.get(pid, '')} {pid}")
        by_pid[pid] = int(found[1]) if found else -1
    by_kind = np.array([by_pid[kind.pid] for kind in spans.kinds])
    return np.where(spans.rank >= 0, spans.rank, by_kind[spans.kind])


def _split_by_process(spans: Spans) -> list[Spans]:
    is_runtime = spans.in_categories(RUNTIME_CATEGORIES)
    telling = is_runtime if is_runtime.any() else spans.named(_TRAINS) & spans.in_categories(["user_annotation"])
    pids = _pids(spans, telling)
    if len(pids) < 2:
        return [spans]
    owner = np.full(len(spans.start), -1)
    for number, pid in enumerate(pids):
        owner[_of_pid(spans, pid)] = number
    owner = np.where(on_gpu(spans), _launching_process(spans, owner, is_runtime), owner)
    return [spans.only(owner == number) for number in range(len(pids))]


def _launching_process(spans: Spans, owner: Array, is_runtime: Array) -> Array:
    """A GPU's events name no process."""
    processes = range(owner.max() + 1)
    first = np.array([spans.position[owner == number].min() for number in processes])
    last = np.array([spans.position[owner == number].max() for number in processes])
    order = np.argsort(first)
    if (first[order][1:] > last[order][:-1]).all():  # one file was appended to another
        appended: Array = order[np.maximum(np.searchsorted(first[order], spans.position) - 1, 0)]
        return appended

    is_gpu, launcher = on_gpu(spans), np.full(len(owner), -1)
    for pid in _pids(spans, is_gpu):
        events = is_gpu & _of_pid(spans, pid)
        launcher[events] = min(processes, key=lambda number: _misfit(spans, events, is_runtime & (owner == number)))
    if is_gpu.any() and not set(processes) <= set(launcher.tolist()):
        raise Unreadable(_MIXED)
    return launcher


def _misfit(spans: Spans, events: Array, launches: Array) -> tuple[int, int]:
    """Ranks that run the same code have the same ids, but only its own launches come just before a GPU's events."""
    _, event, launch = np.intersect1d(spans.correlation[events], spans.correlation[launches], return_indices=True)
    delays = spans.start[events][event] - spans.start[launches][launch]
    delays = delays[delays >= 0]
    return -len(delays), int(delays.min(initial=2**62))


def _refuse_repeated_launches(spans: Spans) -> None:
    """As when ranks in containers have the same pid."""
    launches = spans.in_categories(RUNTIME_CATEGORIES) & spans.named("LaunchKernel") & (spans.correlation > 0)
    ids, starts = spans.correlation[launches], spans.start[launches]
    order = np.argsort(ids, kind="stable")
    repeats = (np.diff(ids[order]) == 0) & (starts[order][1:] >= spans.end[launches][order][:-1])
    if repeats.sum() > _MOST_REPEATED * len(ids):
        raise Unreadable(_MIXED)


def _communicating_gpus(spans: Spans) -> list[Label]:
    """GPUs that run collectives with each other are ranks, even within one process."""
    is_gpu = on_gpu(spans)
    if len(_pids(spans, is_gpu)) < 2:
        return []
    kinds = [spans.kinds[code] for code in np.unique(spans.kind[is_gpu]).tolist()]
    return _in_order({kind.pid for kind in kinds if collective_of(kind.name) is not None})


def _pids(spans: Spans, mask: Array) -> list[Label]:
    return _in_order({spans.kinds[code].pid for code in np.flatnonzero(np.bincount(spans.kind[mask])).tolist()})


def _in_order(pids: set[Label]) -> list[Label]:
    return sorted(pids, key=lambda pid: str(pid).zfill(20))


def _of_pid(spans: Spans, pid: Label) -> Array:
    return spans.where(kind.pid == pid for kind in spans.kinds)
