"""Reads the profilers' `trace.json`, in which a process is a plane, and the `timeline.json` of TensorFlow 1."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from sdp_profile.readers.chrome_text import INVALID, EventText
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Label
from sdp_profile.readers.xplane.events import (
    HOST,
    USED_STATS,
    EventCollector,
    Events,
    Lane,
    gpu_of_plane,
    is_used,
    refuse_tpu,
)
from sdp_profile.text.wording import counted

_BATCH_BYTES = 1 << 18
_PROFILERS_LIMIT = 1_000_000  # they leave later events out of the JSON
_FARTHEST_US = 2**52
_TAIL_BYTES = 512
_FILLER = re.compile(rb",\s*\{\s*\}(?=\s*\])")
_OLD_STREAM = re.compile(r"/stream:[0-9]|/memcpy")  # `stream:all` repeats the numbered ones


class _Event(msgspec.Struct, gc=False):
    ph: str
    name: Label = ""
    cat: str | None = ""
    pid: Label = None
    tid: Label = None
    ts: float | None = None
    dur: float | None = None
    args: dict[str, Any] | None = None


_ONE = msgspec.json.Decoder(_Event, strict=False)
_MANY = msgspec.json.Decoder(list[_Event], strict=False)


def read_trace_json(source: Source) -> Events:
    text, collector = EventText(_without_filler(source.utf8_chunks(_BATCH_BYTES)), _ONE), EventCollector()
    threads: dict[tuple[str, str], int] = defaultdict(count().__next__)
    planes: dict[str, str] = {}
    lines: dict[tuple[str, str], str] = {}
    spans, old_spans = 0, []
    for event in _decoded(text):
        pid, tid, args = str(event.pid), str(event.tid), event.args or {}
        if event.ph == "X":
            spans += 1
            _collect(event, args, threads[pid, tid], collector)
            if event.cat == "Op" and (start_ns := _nanoseconds(event.ts)) > 0:
                old_spans.append((start_ns, start_ns + _nanoseconds(event.dur)))
        elif event.name == "process_name":
            planes[pid] = str(args.get("name"))
        elif event.name == "thread_name":
            lines[pid, tid] = str(args.get("name"))
    if old_spans:  # a timeline of TensorFlow 1 is of one call, which it does not show
        start_ns, end_ns = min(start for start, _ in old_spans), max(end for _, end in old_spans)
        collector.add(threads["", ""], "SessionRun", start_ns, end_ns - start_ns, {})
    for pid in {pid for pid, _ in threads}:
        refuse_tpu(planes.get(pid, ""))
    is_cut, is_limited = source.cut or not text.closed, spans == _PROFILERS_LIMIT
    events = collector.finished(
        [_lane(planes.get(pid, ""), lines.get((pid, tid), "")) for pid, tid in threads],
        saw_gpus=any(gpu_of_plane(name) is not None for name in planes.values()),
        damage=list(_damage(text, is_cut, is_limited)),
    )
    return replace(events, is_cut=is_cut or is_limited)


def _without_filler(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The profilers end their list with an empty object, which is no event."""
    tail = b""
    for chunk in chunks:
        text = tail + chunk
        tail = text[-_TAIL_BYTES:]
        yield text[:-_TAIL_BYTES]
    yield _FILLER.sub(b"", tail)


def _decoded(text: EventText) -> Iterator[_Event]:
    for batch in text.batches():
        try:
            yield from _MANY.decode(batch)
        except INVALID:
            yield from _MANY.decode(text.mended(batch))


def _collect(event: _Event, args: dict[str, Any], thread: int, collector: EventCollector) -> None:
    name = str(args.get("long_name") or event.name)
    stats = {key: value for key, value in args.items() if key in USED_STATS and isinstance(value, str | int)}
    if event.cat == "Op":  # TensorFlow 1 gives a kernel its operator's name
        name = f"{args.get('name')}:{args.get('op')}"
        stats = {"memcpy_details" if "MEMCPY" in name else "tf_op": name}
    duration_ns = _nanoseconds(event.dur)
    if is_used(name, duration_ns):
        collector.add(thread, name, _nanoseconds(event.ts), duration_ns, stats)


def _nanoseconds(us: float | None) -> int:
    """-1 for what is no time."""
    if us is None or not 0 <= us < _FARTHEST_US:
        return -1
    return int(us) * 1000 + round(us % 1 * 1000)


def _lane(plane: str, line: str) -> Lane | None:
    gpu = gpu_of_plane(plane)
    if gpu is None or ("/job:" in plane and "/stream:" not in plane):  # there, the host's side of a GPU's operators
        return Lane(HOST, line)
    if line.startswith("Stream") or _OLD_STREAM.search(plane):
        return Lane(gpu, line)
    return None


def _damage(text: EventText, is_cut: bool, is_limited: bool) -> Iterator[str]:
    if is_cut:
        yield "it is cut short, and was read up to its last whole event"
    if is_limited:
        yield f"the profiler kept only its first {_PROFILERS_LIMIT:,} events. The .xplane.pb has all"
    if text.repaired:
        yield f"repaired {counted(text.repaired, 'event')} with invalid JSON"
    if text.dropped:
        yield f"dropped {counted(text.dropped, 'damaged event')}"
