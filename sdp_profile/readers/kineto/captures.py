"""The traces that the recorder takes itself."""

from sdp_profile.readers.kineto import KinetoDialect
from sdp_profile.readers.kineto.operators import captured_steps
from sdp_profile.readers.sources import Source
from sdp_profile.readers.spans import Spans


class CaptureDialect(KinetoDialect):
    """They make a Run of their own, apart from the job's other traces, since a recording takes only their operators."""

    def detects(self, source: Source, spans: Spans) -> bool:
        return captured_steps(spans) is not None
