"""A profile's events as columns, whichever of its two forms they were read from."""

import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from sdp_profile.model.notices import Notice
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.timeline import LONG_CALL_NS, NamedCalls
from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.sources import Unreadable, Unsupported
from sdp_profile.readers.spans import valid_times, whole_number
from sdp_profile.text.wording import counted

HOST = -1
MOST_EVENTS = 20_000_000  # of those that are kept; they take minutes to read
_LONGEST_NAME = 2_000  # so that no search in a name takes long
_FARTHEST_NS = 2**62
_GPU_PLANE = re.compile(r"/(?:device:)?GPU:([0-9]{1,4})", re.IGNORECASE)
# A profile is full of these, and they say nothing of where time goes.
_UNUSED = re.compile(r"ThreadpoolListener::|Memory(Dea|A)llocation$|ExecutorPropagateOutputs|TensorHandle::|TFE_Delete")


class Stats(NamedTuple):
    """Those of an event's stats that many events share, under the profiler's names, as text."""

    annotation: str = ""  # of a kernel: the operator that launched it, up to TensorFlow 2.4
    tf_op: str = ""  # the same since then
    name: str = ""  # of one of XLA's kernels: the path of the operator that it was compiled from
    hlo_op: str = ""
    hlo_module: str = ""
    device_ordinal: str = ""  # among XLA's devices on a CPU
    step_num: str = ""
    graph_type: str = ""  # whether such a step trains
    tf_function_call: str = ""  # whether the function was traced first
    iter_num: str = ""  # of the graph's loop
    group_size: str = ""
    parallelism: str = ""
    memcpy_details: str = ""
    memset_details: str = ""


USED_STATS = frozenset([*Stats._fields, "correlation_id", "id", "run_id"])


class Lane(NamedTuple):
    """A thread of the host, or a stream of a GPU."""

    gpu: int  # or HOST
    name: str


class Kind(NamedTuple):
    lane: Lane
    name: str
    stats: Stats


@dataclass(frozen=True, eq=False)
class Events:
    """In order of start. Times count from `origin_ns`."""

    start: Array
    end: Array
    kind: Array  # an index into `kinds`
    thread: Array  # a number for each lane
    correlation: Array  # what a kernel shares with its launch, or -1
    run: Array  # what the events of one run of a function share, or -1
    kinds: list[Kind]
    origin_ns: int
    saw_gpus: bool  # the process had some, whether or not they have events
    host_name: str = ""
    gpu_name: str | None = None
    compiled_from: Mapping[tuple[str, str], str] = field(default_factory=dict)  # by `hlo_module` and `hlo_op`
    is_cut: bool = False
    damage: Sequence[Notice] = ()

    @cached_property
    def gpu(self) -> Array:
        return self.of_kinds(kind.lane.gpu for kind in self.kinds)

    def of_kinds(self, values: Iterable[int]) -> Array:
        column: Array = np.fromiter(values, np.int64, len(self.kinds))[self.kind]
        return column

    def where(self, matches: Callable[[Kind], object]) -> Array:
        mask: Array = np.array([bool(matches(kind)) for kind in self.kinds], bool)[self.kind]
        return mask

    def named(self, pattern: str) -> Array:
        """Among the host's events."""
        search = cache(re.compile(pattern).search)
        return self.where(lambda kind: kind.lane.gpu == HOST and search(kind.name))

    def kind_of(self, row: int) -> Kind:
        return self.kinds[int(self.kind[row])]

    def kinds_among(self, rows: Array) -> list[Kind]:
        return [self.kinds[code] for code in np.unique(self.kind[rows]).tolist()]

    def intervals(self, rows: Array) -> Intervals:
        return Intervals.of(self.start[rows], self.end[rows])

    def calls(self, mask: Array) -> NamedCalls:
        names = [self.kinds[code].name.removeprefix("$") for code in self.kind[mask].tolist()]
        return NamedCalls(self.start[mask], self.end[mask], names)

    def within(self, inner: Array, outer: Array) -> Array:
        """A mask of those of `inner` that begin during one of `outer` on the same thread."""
        found = np.zeros(len(inner), bool)
        inner_rows, outer_rows = np.flatnonzero(inner), np.flatnonzero(outer)
        inner_threads, outer_threads = self.thread[inner_rows], self.thread[outer_rows]
        for thread in np.intersect1d(inner_threads, outer_threads).tolist():
            rows = inner_rows[inner_threads == thread]
            around = outer_rows[outer_threads == thread]
            found[rows] = Intervals.of(self.start[around], self.end[around] - 1).holds(self.start[rows])
        return found

    def only(self, mask: Array) -> "Events":
        names = ("start", "end", "kind", "thread", "correlation", "run")
        columns: dict[str, Any] = {name: getattr(self, name)[mask] for name in names}
        return replace(self, **columns)


def gpu_of_plane(name: str) -> int | None:
    found = _GPU_PLANE.search(name)
    return int(found[1]) if found else None


def refuse_tpu(plane: str) -> None:
    """Its host alone would give step times that are only those of dispatch."""
    if "/device:TPU:" in plane:
        raise Unsupported("it is a profile of a TPU, and only those of GPUs and CPUs are read. Open it in XProf")


def is_used(name: str, duration_ns: float) -> bool:
    """Python's tracer marks its events with `$`. Only its long ones can explain a gap."""
    if name.startswith("$"):
        return duration_ns > LONG_CALL_NS or name.endswith("next__")
    return _UNUSED.match(name) is None


class EventCollector:
    def __init__(self) -> None:
        self._codes: dict[tuple[Any, ...], int] = {}
        self._columns = array("q")
        self._untimed = 0

    def add(self, thread: int, name: str, start_ns: int, duration_ns: int, stats: dict[str, Any]) -> None:
        """`stats` holds only `USED_STATS`, and is used up."""
        if not (0 <= start_ns < _FARTHEST_NS and 0 <= duration_ns < _FARTHEST_NS):
            self._untimed += 1
            return
        correlation = whole_number(stats.pop("correlation_id", None))
        run = stats.pop("run_id", stats.pop("id", -1))
        code = self._codes.setdefault((thread, name, *stats.items()), len(self._codes))
        run_code = -1 if run in (-1, "-1") else hash(str(run)) % _FARTHEST_NS
        self._columns.extend(
            (start_ns, duration_ns, code, thread, -1 if correlation is None else correlation, run_code)
        )
        if len(self._columns) > 6 * MOST_EVENTS:
            raise Unreadable(f"it holds more than {MOST_EVENTS:,} events. Profile fewer steps")

    def finished(self, lanes: Sequence[Lane | None], saw_gpus: bool, damage: Sequence[str]) -> Events:
        """A thread without a lane is left out."""
        table = np.frombuffer(self._columns, np.int64).reshape(-1, 6)
        table = table[np.array([lane is not None for lane in lanes], bool)[table[:, 3]]]
        rows = valid_times(table[:, 0] // 1000, table[:, 1] / 1000, may_be_zero=True)
        if not len(rows):
            raise Unreadable("it holds no event with a time. Run some steps between the profiler's start and its stop")
        if untimed := self._untimed + len(table) - len(rows):
            damage = [*damage, f"dropped {counted(untimed, 'event')} with an invalid time"]
        rows = rows[np.lexsort((-table[rows, 1], table[rows, 0]))]
        start, duration, kind, thread, correlation, run = table[rows].T.copy()
        kinds = [
            Kind(lanes[own] or Lane(HOST, ""), name[:_LONGEST_NAME], _stats(pairs)) for own, name, *pairs in self._codes
        ]
        origin_ns = int(start[0])
        start -= origin_ns
        notices = [Notice("damaged", text) for text in damage]
        return Events(
            start, start + duration, kind, thread, correlation, run, kinds, origin_ns, saw_gpus, damage=notices
        )


def _stats(pairs: Iterable[tuple[str, Any]]) -> Stats:
    return Stats(**{name: str(value)[:_LONGEST_NAME] for name, value in pairs})
