"""SageMaker Debugger's `profiler-output` folders: system metrics, and the timelines under `framework/`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sdp_profile.readers.chrome import Dialect
from sdp_profile.readers.reader import FormatReader, Head, ReadRequest
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Spans

if TYPE_CHECKING:
    from sdp_profile.model.run import Run
    from sdp_profile.readers.debugger.timeline import WorkerTimeline


class SystemMetricsReader(FormatReader):
    def detects(self, head: Head) -> bool:
        return head.is_json and all(f'"{key}"' in head.text for key in ("Dimension", "Timestamp", "Value"))

    def read(self, sources: Sequence[Source], request: ReadRequest) -> "list[Run | None]":
        from sdp_profile.readers.debugger.system import read_system_metrics  # start-up time: pandas

        return [read_system_metrics(sources, request.problems)]


class DebuggerDialect(Dialect["WorkerTimeline"]):
    def detects(self, source: Source, spans: Spans) -> bool:
        return spans.epoch_us is not None

    def reduce(self, source: Source, spans: Spans, most_spans: int) -> "WorkerTimeline":
        from sdp_profile.readers.debugger.timeline import read_timeline  # start-up time: pandas

        return read_timeline(source.name, spans)

    def assemble(self, parts: "Sequence[WorkerTimeline]") -> "Run":
        from sdp_profile.readers.debugger.timeline import assemble  # start-up time: pandas

        return assemble(parts)
