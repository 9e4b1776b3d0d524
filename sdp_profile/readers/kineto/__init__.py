"""Traces of the PyTorch profiler (Kineto). `convert.py` makes the shared GPU timeline of one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sdp_profile.readers.chrome import Dialect
from sdp_profile.readers.gpu_timeline.summary import TraceSummary, summarize_each
from sdp_profile.readers.kineto.convert import to_gpu_timelines
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Spans

if TYPE_CHECKING:
    from sdp_profile.model.run import Run


class KinetoDialect(Dialect[list[TraceSummary]]):
    def detects(self, source: Source, spans: Spans) -> bool:
        """Old traces, and those that were cut short, bear no mark of the profiler."""
        return True

    def reduce(self, source: Source, spans: Spans, most_spans: int) -> list[TraceSummary]:
        return summarize_each(source.name, to_gpu_timelines(spans), most_spans)

    def assemble(self, parts: Sequence[list[TraceSummary]]) -> "Run":
        from sdp_profile.readers.gpu_timeline.assembly import assemble  # start-up time: pandas

        return assemble(parts, idle_advice="Profile with with_stack=True to see what the host does then")
