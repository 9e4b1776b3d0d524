"""A remedy for a wait for input."""

from dataclasses import dataclass

from sdp_profile.replay.edits import Edit
from sdp_rules.rule import Cause

AT_MOST = "The saving is the most that this could give."
TELLING_SHARE = 1 / 3  # of the wait; a setting that removes less is not worth naming
NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Remedy:
    advice: str
    fix: Edit
    evidence: tuple[str, ...] = ()
    why: str | None = None  # completes "Training waits for input: ...", where the cause alone says too little
    cause: Cause | None = None  # where it is neither the loader's CPU work nor its reads
    location: str | None = None  # where it is not the line that makes the batches
