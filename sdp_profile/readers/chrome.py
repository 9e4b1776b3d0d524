"""Reads Chrome traces. The PyTorch profiler, Debugger and Horovod each write them in a dialect."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sdp_profile.readers.chrome_events import read_spans
from sdp_profile.readers.parallel import read_each
from sdp_profile.readers.reader import MOST_SPANS, FormatReader, Head, ReadRequest
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Spans

if TYPE_CHECKING:
    from sdp_profile.model.run import Run

Part = TypeVar("Part")

EXPORT_KEY = "sdpProfileExport"  # marks our own timelines, which often lie in the folder that they were made from
_TOP_LEVEL_KEY = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:')
_EVENT_KEY = re.compile(r'"ph"\s*:')
_XLA_DEVICE = re.compile(r'"name"\s*:\s*"([^"\s]{0,200} ?)\\?/(host:CPU|device:[CGT]PU:|[cg]pu:[0-9])')


class Dialect(ABC, Generic[Part]):
    """One tool's way to write Chrome traces. It shows only in the events, so these are parsed first."""

    @abstractmethod
    def detects(self, source: Source, spans: Spans) -> bool: ...

    @abstractmethod
    def reduce(self, source: Source, spans: Spans, most_spans: int) -> Part:
        """What a Run needs of one file. This runs in a worker, and raises `Unreadable` for a file of no use."""

    @abstractmethod
    def assemble(self, parts: Sequence[Part]) -> "Run": ...


class ChromeReader(FormatReader):
    """A file goes to the last dialect that detects it, so the first one must take any."""

    def __init__(self, dialects: Sequence[Dialect[Any]]) -> None:
        self._dialects = dialects

    def detects(self, head: Head) -> bool:
        if not head.is_json or is_export(head) or is_xla_trace(head):
            return False
        if head.text.startswith("{") and _TOP_LEVEL_KEY.search(head.text):
            return True
        return _EVENT_KEY.search(head.text) is not None

    def read(self, sources: Sequence[Source], request: ReadRequest) -> "list[Run]":
        reduce = partial(self._reduce, most_spans=MOST_SPANS // len(sources))
        parts = defaultdict(list)
        for number, part in read_each(reduce, sources, request.problems, meanwhile=request.meanwhile):
            parts[number].append(part)
        return [self._dialects[number].assemble(parts[number]) for number in sorted(parts)]

    def _reduce(self, source: Source, most_spans: int) -> tuple[int, object]:
        spans = read_spans(source)
        number = max(number for number, dialect in enumerate(self._dialects) if dialect.detects(source, spans))
        return number, self._dialects[number].reduce(source, spans, most_spans)


def is_export(head: Head) -> bool:
    return EXPORT_KEY in head.text[:100]


def is_xla_trace(head: Head) -> bool:
    """The profilers of TensorFlow and JAX begin with their devices. Debugger copies those into its own timelines."""
    is_of_debugger = "start_time_since_epoch_in_micros" in head.text
    return head.is_json and not (is_export(head) or is_of_debugger) and _XLA_DEVICE.search(head.text) is not None
