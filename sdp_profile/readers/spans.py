"""A trace's events as columns. The readers of Chrome traces and of Nsight Systems both make them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sdp_profile.model.notices import Notice
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.sources import Unreadable

Label = int | str | None

_FARTHEST_US = 30 * 86400 * 10**6  # from the median time; what lies beyond has a broken timestamp
NO_RAW = msgspec.Raw(b"null")


class Args(msgspec.Struct, gc=False):
    """Only what is used, because skipping the rest is what makes parsing quick."""

    correlation: int | None = -1
    stream: Label = -1
    rank: Any = None
    name: Any = None
    dtype: Any = None
    shape: Any = None
    pid: Any = None
    bytes_fetched: Any = None
    step_num: Any = None
    num_workers: Any = None
    start_time_since_epoch_in_micros: Any = None
    dims: msgspec.Raw = msgspec.field(default=NO_RAW, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=NO_RAW, name="Input type")
    values: msgspec.Raw = msgspec.field(default=NO_RAW, name="Concrete Inputs")
    sequence: Label = msgspec.field(default=-1, name="Sequence number")
    collective: Any = msgspec.field(default=None, name="Collective name")
    elements_in: Any = msgspec.field(default=None, name="In msg nelems")
    elements_out: Any = msgspec.field(default=None, name="Out msg nelems")
    group_size: Any = msgspec.field(default=None, name="Group size")
    group_name: Any = msgspec.field(default=None, name="Process Group Name")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")


NO_ARGS = Args()


class SpanKind(NamedTuple):
    name: str
    category: str
    pid: Label
    tid: Label

    @property
    def thread(self) -> tuple[Label, Label]:
        return self.pid, self.tid


@dataclass(frozen=True, eq=False)
class Spans:
    """A file's spans in order of start: `X` events, and `B` events with their `E`. Times count from `origin_ns`."""

    origin_ns: int
    start: Array
    end: Array
    kind: Array  # an index into `kinds`
    correlation: Array  # -1 without one
    stream: Array  # -1 without one
    rank: Array  # -1 without one; tools that merge traces add it
    position: Array  # in the file
    detail: Array  # an index into `details`
    sequence: Array  # autograd's number for an operator, or -1
    inputs: Array  # an index into `input_texts`
    input_texts: list[bytes]  # an operator's shapes, types and values as JSON, parted by NUL; the first is empty
    kinds: list[SpanKind]
    details: list[Args]
    processes: dict[Label, str]
    epoch_us: int | None  # what Debugger's and Horovod's times count from
    outside: str  # the JSON around the events
    cut: bool
    notices: list[Notice]

    @classmethod
    def without_arguments(cls, **known: Any) -> "Spans":
        """For a format whose events are like Chrome's, but have only a correlation and a stream."""
        position = np.arange(len(known["start"]))
        none, first = np.full(len(position), -1, np.int32), np.zeros(len(position), np.int32)
        blanks: dict[str, Any] = {"rank": none, "position": position, "detail": first, "details": [NO_ARGS]}
        blanks |= {"sequence": none, "inputs": first, "input_texts": [b""]}
        return cls(**known, **blanks, processes={}, epoch_us=None, outside="", cut=False)

    def where(self, matches: Iterable[object]) -> Array:
        """A mask over spans, from a truth value for each of `kinds`."""
        of_kinds = np.fromiter(map(bool, matches), bool, len(self.kinds))
        return of_kinds.take(self.kind) if of_kinds.any() else np.zeros(len(self.kind), bool)

    def named(self, pattern: str, among: Array | None = None) -> Array:
        """Never a kernel: their names are long, and `kernel_names.py` tells what they are."""
        search = re.compile(pattern).search
        mask = self.where(kind.category != "kernel" and search(kind.name) for kind in self.kinds)
        return mask if among is None else mask & among

    def only(self, mask: Array) -> "Spans":
        if mask.all():
            return self
        columns: dict[str, Any] = {name: value[mask] for name, value in vars(self).items() if type(value) is np.ndarray}
        return replace(self, **columns)

    def in_categories(self, categories: Collection[str]) -> Array:
        return self.where(kind.category in categories for kind in self.kinds)

    def name(self, row: int) -> str:
        return self.kinds[int(self.kind[row])].name

    def args(self, row: int) -> Args:
        return self.details[int(self.detail[row])]

    def lane_columns(self) -> dict[str, Array]:
        """For timelines in which a `pid` is a named lane, as Debugger and Horovod write them.

        Each span has its lane's name as `kind`, and is on the wall clock where the file has a start time.
        """
        zero_ns = self.origin_ns + (self.epoch_us or 0) * 1000
        if zero_ns > 2**61:
            raise Unreadable("its times lie beyond any date")
        lanes = [self.processes.get(kind.pid, str(kind.pid)) for kind in self.kinds]
        names = [kind.name for kind in self.kinds]
        return {
            "kind": np.array(lanes, object)[self.kind],
            "name": np.array(names, object)[self.kind],
            "start_ns": self.start + zero_ns,
            "end_ns": self.end + zero_ns,
        }


def valid_times(us: Array, duration_us: Array, may_be_zero: Array | bool) -> Array:
    """The rows of those events whose start and duration can be true."""
    timed = (us >= 0) & (duration_us >= 0) & (duration_us < _FARTHEST_US) & ((us > 0) | may_be_zero)
    if not timed.any():
        return np.flatnonzero(timed)
    middle_us = int(np.partition(us[timed], timed.sum() // 2)[timed.sum() // 2])
    return np.flatnonzero(timed & (np.abs(us - middle_us) < _FARTHEST_US))


def whole_number(value: Any) -> int | None:
    """From an argument, which may hold anything."""
    if type(value) is int:
        return value if 0 <= value < 10**18 else None
    if type(value) not in (float, str):
        return None
    found = re.fullmatch(r"([0-9]{1,18})(\.0)?", str(value))
    return int(found[1]) if found else None
