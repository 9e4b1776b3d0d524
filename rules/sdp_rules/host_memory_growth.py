import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sdp_profile.analysis.grid import Matrix
from sdp_profile.analysis.inference import infers_in_every_step
from sdp_profile.analysis.system import (
    GROWTH_SAMPLES,
    Readings,
    longest_rise,
    outside_validation,
    quantiles,
    readings,
    steady_growth,
)
from sdp_profile.job import Job
from sdp_profile.text.wording import duration, rank_list, size
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, parameter

_LEAST_BYTES = 50e6  # allocators and caches grow this much in any job
_FEW_SAMPLES = 8  # with fewer, chance can line up an allocator's swings
_LEAST_BYTES_IN_FEW = 120e6
_WARM_UP_SAMPLES = 120  # a minute, after which an allocator's warm-up no longer fills the recording
_LEAST_LATE_GROWTH = 0.05  # of all growth, in the last quarter: an even leak has a quarter there
_LEAST_COPIED_SHARE = 0.1  # of the trainer's memory; any worker copies some of the interpreter's
_CRITICAL_S = 3600  # with less time left, someone has to act now
_BYTES_AN_ELEMENT = (3, 5)  # around float32's

_Place = Literal["trainer", "workers", "copies", "host"]
_ANY_LEAK = (
    "Look for a list, sum or cache that grows with every step. A loss or output that is kept holds on to its graph: "
    "keep loss.item() or output.detach(), and validate under torch.no_grad(). itertools.cycle(loader) keeps every "
    "batch."
)
_ADVICE: dict[_Place, str] = {
    "trainer": _ANY_LEAK,
    "host": _ANY_LEAK,
    "workers": "Bound any cache or list that the dataset fills, since each worker keeps one of its own.",
    "copies": "Keep the dataset's index in numpy arrays, tensors or an Arrow table, not in Python lists or dicts. "
    "Reading a Python object changes its reference count, which copies its page into the worker.",
}
_NO_COLLECTOR = (
    "The garbage collector is off, so reference cycles are never freed: remove gc.disable(), or call gc.collect() now "
    "and then."
)
_IN_TENSORFLOW = (
    "Look for a list that grows with every step, a function that is traced again and again, or a cache() or shuffle "
    "buffer that is still filling. cache() takes a file name, and then needs no memory."
)
_KEPT_BATCHES = (
    "Look for what keeps each batch: itertools.cycle(loader) does, so restart the loader when it runs out instead. So "
    "does a list of inputs, a dataset's cache, or a loss that is kept without .item()."
)


@dataclass(frozen=True)
class _Source:
    place: _Place
    rank: int | None
    bytes_s: float
    most_bytes: float = math.inf  # that it can still add


@dataclass(frozen=True)
class _Growth:
    node: str
    free_bytes: float
    sources: list[_Source]
    times_ns: Matrix  # of the node's samples

    @property
    def bytes_s(self) -> float:
        return sum(source.bytes_s for source in self.sources)

    @property
    def most_bytes(self) -> float:
        return sum(source.most_bytes for source in self.sources)

    @property
    def left_s(self) -> float:
        if self.most_bytes < self.free_bytes:
            return math.inf
        return self.free_bytes / self.bytes_s

    @property
    def largest(self) -> _Source:
        return max(self.sources, key=lambda source: source.bytes_s)


@dataclass(frozen=True, kw_only=True)
class HostMemoryGrowth(Rule):
    """Host memory keeps growing.

    It fires when the memory of a node's trainers or loader workers rises through every quarter of the recording, and
    at that rate the host or its cgroup is full within `hours`. Mapped files do not count. A cache that is still filling
    looks the same, as in the first epoch of a dataset that keeps what it has read. It also fires when workers steadily
    copy the memory that they share with the trainer, which their RSS does not show.

    Look for a list that grows with every step. In loader workers, keep the dataset's index in numpy arrays, because
    touching Python objects copies their pages into each worker.
    """

    hours: float = parameter(24, "warn if memory would be full within this time")

    def check(self, job: Job) -> Verdict:
        used, limits = readings(job.counters, "memory_used_bytes"), readings(job.counters, "memory_limit_bytes")
        used = {host: values for host, values in used.items() if host in limits and len(values) >= GROWTH_SAMPLES}
        if not used:
            return Skipped(f"it needs {GROWTH_SAMPLES} samples of the host's memory")
        sources = _sources_by_node(job)
        growing = []
        for (node, _), values in used.items():
            own = sources.get(node, [])
            # Other programs move the host's figure, so the job's own processes are the witness in our recordings.
            if node not in sources and not len(job.ranks):
                own = [_Source("host", None, _rate(values))]
            if own := [source for source in own if source.bytes_s > 0]:
                free_bytes = max(float(limits[node, -1].values[-1] - values.values[-1]), 0.0)
                growing.append(_Growth(node, free_bytes, own, values.time_ns))
        if not growing:
            return Passed("memory is not growing")
        growing.sort(key=lambda growth: (growth.left_s, growth.node))
        urgent = list(filter(self._is_urgent, growing))
        if not urgent:
            return Passed(f"memory would last {duration(growing[0].left_s)}")
        return _finding(job, urgent)

    def _is_urgent(self, growth: _Growth) -> bool:
        return growth.left_s < self.hours * 3600 or growth.largest.place == "copies"


def _sources_by_node(job: Job) -> dict[str, list[_Source]]:
    # The first release recorded RSS alone.
    trainers = readings(job.counters, "trainer_anonymous_bytes") or readings(job.counters, "trainer_rss_bytes")
    # A validation loader's workers grow while they start. What they keep still shows after the pass.
    calm = job.counters if infers_in_every_step(job.run) else outside_validation(job.run, job.counters)
    workers = readings(calm, "loader_anonymous_bytes") or readings(calm, "loader_rss_bytes")
    private = readings(job.counters, "loader_private_bytes")
    sources: dict[str, list[_Source]] = {}
    for (node, rank), own in trainers.items():
        sources.setdefault(node, []).append(_Source("trainer", rank, _rate(own)))
    for (node, rank), resident in workers.items():
        sources.setdefault(node, []).append(_Source("workers", rank, _rate(resident)))
        if (node, rank) in private and (node, rank) in trainers:
            trainer_bytes = quantiles(trainers[node, rank].values, 0.5)
            sources[node].append(_copies(rank, private[node, rank], resident, trainer_bytes))
    return sources


def _rate(values: Readings) -> float:
    if len(values) < _FEW_SAMPLES:
        return steady_growth(values, _LEAST_BYTES_IN_FEW)
    if len(values) < _WARM_UP_SAMPLES and _has_levelled_off(values):
        return 0.0
    return steady_growth(values, _LEAST_BYTES)


def _has_levelled_off(memory: Readings) -> bool:
    """An allocator grows until it has seen the largest batch. A leak sets new peaks to the end."""
    levels, quarter = memory.values, len(memory) // 4
    third_peak, last_peak = levels[-2 * quarter : -quarter].max(), levels[-quarter:].max()
    return bool(last_peak - third_peak < _LEAST_LATE_GROWTH * (last_peak - levels[0]))


def _copies(rank: int, private: Readings, resident: Readings, trainer_bytes: float) -> _Source:
    """A page that a worker copies becomes private, and was resident already. One that it allocates adds to both."""
    private = longest_rise(private)  # new workers start afresh in each epoch
    times_ns, in_private, in_resident = np.intersect1d(private.time_ns, resident.time_ns, return_indices=True)
    shared = resident.values[in_resident] - private.values[in_private]
    if not len(shared):
        return _Source("copies", rank, 0.0)
    least_bytes = max(_LEAST_BYTES, _LEAST_COPIED_SHARE * trainer_bytes)
    bytes_s = steady_growth(Readings(times_ns, -shared), least_bytes)
    return _Source("copies", rank, bytes_s, most_bytes=float(shared[-1]))


def _finding(job: Job, urgent: list[_Growth]) -> Finding:
    """It names the ranks of all urgent nodes, and gives the figures of the first."""
    worst = urgent[0]
    place, host = worst.largest.place, job.node_label(worst.node)
    ranks = {source.rank for growth in urgent for source in growth.sources if source.rank is not None}
    if place == "copies":  # ranks have the same dataset, but their workers are counted in turns, and some too seldom
        ranks.update(job.ranks_on(growth.node for growth in urgent))
    summary = f"Memory on {host} will be full in about {duration(worst.left_s)}."
    if math.isinf(worst.left_s):
        most = size(worst.most_bytes)
        summary = f"Loader workers on {host} keep copying the trainer's memory, and may take up to {most} more."
    keeps_batches = place == "trainer" and _grows_by_a_batch(job, worst.largest)
    return Finding(
        severity="critical" if worst.left_s < _CRITICAL_S else "warning",
        cause="memory",
        ranks=tuple(ranks) or job.ranks_on(growth.node for growth in urgent),
        summary=summary,
        evidence=tuple(_evidence(job, worst, ranks, keeps_batches)),
        advice=_advice(job, place, keeps_batches),
        location=job.loader.dataset_location if place in ("workers", "copies") else None,
        fails_in_s=worst.left_s,
    )


def _advice(job: Job, place: _Place, keeps_batches: bool) -> str:
    advice = _KEPT_BATCHES if keeps_batches else _ADVICE[place]
    if job.uses_tensorflow:
        advice = _IN_TENSORFLOW
    if place == "trainer" and job.run.audits and job.run.audits[-1].gc_disabled:
        return f"{_NO_COLLECTOR} Otherwise: {advice}"
    return advice


def _grows_by_a_batch(job: Job, source: _Source) -> bool:
    if job.grid is None or job.step_time is None:
        return False
    elements = job.grid.mean(job.grid.known("batch_elements"))
    fewest, most = _BYTES_AN_ELEMENT
    return fewest * elements < source.bytes_s * job.step_time.mean < most * elements


def _evidence(job: Job, worst: _Growth, ranks: set[int], keeps_batches: bool) -> Iterator[str]:
    place = worst.largest.place
    yield f"It grows by {size(worst.bytes_s * 60)} a minute, and {size(worst.free_bytes)} is free."
    if len(worst.times_ns) < _WARM_UP_SAMPLES and place != "copies":
        seen_s = float(np.ptp(worst.times_ns)) / 1e9
        yield f"That rate is from only {duration(seen_s)}, and may be an allocator warming up. Record more to be sure."
    if ranks:
        where = "training process" if place == "trainer" else "loader workers"
        yield f"The growth is in the {where} of {rank_list(ranks)}."
    if place == "copies":
        yield "Their private memory grows while their RSS stays level, which is copy-on-write."
    if place == "trainer" and job.step_time is not None:
        likeness = ", about the size of a batch" if keeps_batches else ""
        yield f"A rank adds {size(worst.largest.bytes_s * job.step_time.mean)} a step{likeness}."
