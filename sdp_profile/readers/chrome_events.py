"""Parses the events of a Chrome trace into Spans, a batch at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import count, islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from sdp_profile.model.notices import Notice
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.chrome_text import INVALID, EventText
from sdp_profile.readers.sources import Source, Unreadable
from sdp_profile.readers.spans import NO_ARGS, NO_RAW, Args, Label, SpanKind, Spans, valid_times, whole_number
from sdp_profile.text.wording import counted

_EXACT_US = 2.0**43  # up to here a double holds microseconds to the nanosecond
_MOST_RANKS = 10**6
_BATCH_BYTES = 1 << 18  # its events stay in the processor's cache, and the next batch's take their memory
_RANK_STRIDE = 16  # a merged file has a rank on nearly every event, so these few show whether to look at all
_KIND_OF_EVENT = attrgetter("name", "cat", "pid", "tid")
# Arguments are kept for these events only: collectives, Debugger's steps and loaders, and Horovod's tensors.
_DETAILED = re.compile(
    r"nccl|rccl|gloo:|smddp|record_param_comms|^Step:|^_\w+LoaderIter|^(all|adasum|broadcast|reduce|barrier|gather|scatter)",
    re.I,
)


class _Event(msgspec.Struct, gc=False):
    ph: str
    name: Label = ""
    cat: str | None = ""
    pid: Label = None
    tid: Label = None
    ts: int | float | None = None
    dur: float | None = None
    args: Args | None = None


class _ExactTime(msgspec.Struct, gc=False):
    ph: str
    ts: Decimal | None = None


_ONE = msgspec.json.Decoder(_Event, strict=False)
_MANY = msgspec.json.Decoder(list[_Event], strict=False)
_EXACT = msgspec.json.Decoder(list[_ExactTime], strict=False)


def read_spans(source: Source) -> Spans:
    text, columns = EventText(source.utf8_chunks(_BATCH_BYTES), _ONE), _Columns()
    for batch in text.batches():
        try:
            events = _MANY.decode(batch)
        except INVALID:
            batch = text.mended(batch)
            events = _MANY.decode(batch)
        columns.add(events, batch)
    return columns.finished(text, cut=source.cut or not text.closed)


class _Columns:
    def __init__(self) -> None:
        self.parts: list[tuple[Array, ...]] = []
        self.codes: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self.detailed = np.zeros(0, bool)  # for each code
        self.details = [NO_ARGS]
        self.input_codes: dict[bytes, int] = defaultdict(count(1).__next__, {b"": 0})
        self.processes: dict[Label, str] = {}
        self.epoch_us: int | None = None
        self.open: dict[tuple[Label, Label], list[_Event]] = defaultdict(list)

    def add(self, events: list[_Event], batch: bytes) -> None:
        spans = [event for event in events if event.ph == "X"]
        whole = len(spans)
        spans += self._paired([event for event in events if event.ph in "BEM"])
        if not spans:
            return
        codes, known = self.codes, len(self.codes)
        kind = np.fromiter(map(codes.__getitem__, map(_KIND_OF_EVENT, spans)), np.int32, len(spans))
        new = list(islice(reversed(codes), len(codes) - known))
        wanted = np.array([bool(_DETAILED.search(str(key[0]))) for key in reversed(new)], bool)
        self.detailed = np.concatenate([self.detailed, wanted])
        args = [event.args or NO_ARGS for event in spans]
        detail, rows = np.zeros(len(spans), np.int32), np.flatnonzero(self.detailed[kind])
        detail[rows] = len(self.details) + np.arange(len(rows))
        for row in rows.tolist():
            # A Raw points into its batch, and would keep all of it in memory.
            args[row].dims, args[row].types = args[row].dims.copy(), args[row].types.copy()
            args[row].values = NO_RAW
            self.details.append(args[row])
        correlation, stream, sequence = (_numbers(args, name) for name in ("correlation", "stream", "sequence"))
        rank = np.full(len(spans), -1, np.int32)
        if any(arg.rank is not None for arg in args[::_RANK_STRIDE]):
            rank = _ranks([arg.rank for arg in args])
        duration_us = np.fromiter(map(attrgetter("dur"), spans), float, len(spans))
        of_args = correlation, stream, rank, detail, sequence, self._inputs(args)
        self.parts.append((*_times(spans, whole, batch), duration_us, kind, *of_args))

    def _inputs(self, args: list[Args]) -> Array:
        codes, join = self.input_codes, b"\0".join
        found = [0 if arg.dims is NO_RAW else codes[join((arg.dims, arg.types, arg.values))] for arg in args]
        return np.array(found, np.int32)

    def _paired(self, events: Iterable[_Event]) -> Iterator[_Event]:
        for event in events:
            lane, args = (event.pid, event.tid), event.args or NO_ARGS
            if event.ph == "B":
                self.open[lane].append(event)
            elif event.ph == "E" and self.open[lane]:
                begun = self.open[lane].pop()
                known = [time for time in (begun.ts, event.ts) if time is not None and abs(time) < 2**62]
                begun.dur = known[1] - known[0] if len(known) == 2 else None
                begun.args = event.args or begun.args
                yield begun
            elif event.ph == "M" and args.start_time_since_epoch_in_micros is not None:
                self.epoch_us = whole_number(args.start_time_since_epoch_in_micros)
            elif event.name == "process_name":
                self.processes[event.pid] = str(args.name)

    def finished(self, text: EventText, cut: bool) -> Spans:
        if not self.parts:
            raise Unreadable("it holds no whole event with a duration")
        columns = map(np.concatenate, zip(*self.parts, strict=True))
        us, ns, duration_us, kind, correlation, stream, rank, detail, sequence, inputs = columns
        self.parts.clear()
        # The profiler gives a time of 0 to a kernel whose record it lost.
        rows = valid_times(us, duration_us, may_be_zero=stream < 0)
        if not len(rows):
            raise Unreadable("none of its events has a valid time")
        origin_us = int(us[rows].min())
        start = (us[rows] - origin_us) * 1000 + ns[rows]
        order = np.argsort(start, kind="stable")
        start, rows = start[order], rows[order]
        return Spans(
            origin_ns=origin_us * 1000,
            start=start,
            end=start + np.rint(duration_us[rows] * 1000).astype(np.int64),
            kind=kind[rows].astype(np.intp),  # as an index, any other type would be converted each time
            correlation=correlation[rows],
            stream=stream[rows],
            rank=rank[rows],
            position=rows.astype(np.uint32),
            detail=detail[rows],
            sequence=sequence[rows],
            inputs=inputs[rows],
            input_texts=list(self.input_codes),
            kinds=[
                SpanKind(str(name), (cat or "").lower(), _label(pid), _label(tid)) for name, cat, pid, tid in self.codes
            ],
            details=self.details,
            processes={_label(pid): name for pid, name in self.processes.items()},
            epoch_us=self.epoch_us,
            outside=text.outside.decode(errors="replace"),
            cut=cut,
            notices=[Notice("damaged", damage) for damage in self._damage(text, cut, untimed=len(us) - len(rows))],
        )

    def _damage(self, text: EventText, cut: bool, untimed: int) -> Iterator[str]:
        if cut:
            yield "it is cut short, and was read up to its last whole event"
        if text.repaired:
            yield f"repaired {counted(text.repaired, 'event')} with invalid JSON"
        if text.dropped:
            yield f"dropped {counted(text.dropped, 'damaged event')}"
        if untimed:
            yield f"dropped {counted(untimed, 'event')} with a zero or invalid time"
        if unclosed := sum(map(len, self.open.values())):
            yield f"left out {counted(unclosed, 'span')} that never ended"


def _label(value: Label) -> Label:
    return value if (number := whole_number(value)) is None else number


def _numbers(args: list[Args], name: str) -> Array:
    """-1 for what is not a whole number, such as the address that ROCm gives as a launch's stream."""
    try:
        return np.fromiter(map(attrgetter(name), args), np.int64, len(args))
    except (TypeError, ValueError, OverflowError):
        numbers = [whole_number(getattr(arg, name)) for arg in args]
        return np.array([-1 if number is None else number for number in numbers], np.int64)


def _ranks(values: list[Any]) -> Array:
    return np.array([value if type(value) is int and 0 <= value < _MOST_RANKS else -1 for value in values], np.int32)


def _times(spans: list[_Event], whole: int, batch: bytes) -> tuple[Array, Array]:
    """Whole microseconds, -1 where there is no time, and the nanoseconds beyond them."""
    times: list[Any] = [event.ts for event in spans]
    values = np.array(times)
    if values.dtype == np.int64:
        return values, np.zeros(len(values), np.int16)
    if values.dtype == np.float64 and (np.abs(values) < _EXACT_US).all():
        us = np.floor(values)
        return us.astype(np.int64), np.rint((values - us) * 1000).astype(np.int16)
    times[:whole] = [event.ts for event in _EXACT.decode(batch) if event.ph == "X"]
    pairs = [divmod(int(time * 1000), 1000) if _is_time(time) else (-1, 0) for time in times]
    return np.array([pair[0] for pair in pairs], np.int64), np.array([pair[1] for pair in pairs], np.int16)


def _is_time(value: Any) -> bool:
    return value is not None and value == value and 0 <= value < 2**62
