"""Horovod's timeline, as Horovod writes it or as Debugger copies it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sdp_profile.readers.chrome import Dialect
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Spans

if TYPE_CHECKING:
    from sdp_profile.model.run import Run
    from sdp_profile.readers.horovod.timeline import HorovodTimeline

EXCHANGE = "(?:NEGOTIATE_)?(?:ALLREDUCE|ADASUM|ALLGATHER|BROADCAST|ALLTOALL|REDUCESCATTER)"


class HorovodDialect(Dialect["HorovodTimeline"]):
    def detects(self, source: Source, spans: Spans) -> bool:
        if spans.epoch_us is not None and "horovod_" in source.base_name:
            return True
        if "smdataparallel" in source.base_name:  # SMDDP uses the same names
            return False
        return any(not kind.category and re.fullmatch(EXCHANGE, kind.name) for kind in spans.kinds)

    def reduce(self, source: Source, spans: Spans, most_spans: int) -> "HorovodTimeline":
        from sdp_profile.readers.horovod.timeline import read_timeline  # start-up time: pandas

        return read_timeline(source.name, spans)

    def assemble(self, parts: "Sequence[HorovodTimeline]") -> "Run":
        from sdp_profile.readers.horovod.timeline import assemble  # start-up time: pandas

        return assemble(parts)
