"""Which stage of a tf.data pipeline training waits for.

An event `Iterator::Root::Prefetch::Map` lasts while that stage is asked for an element. A moment of the wait goes to
the deepest stage that is being asked then, along with all the stages above it. That holds on whichever threads they
run, so it sees through `prefetch`. A parallel `map` has no event for its function: that is the time for which it is
asked and does not ask its input.
"""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.spans import whole_number
from sdp_profile.readers.xplane.events import HOST, Events

Path = tuple[str, ...]

_MOST_STAGES = 200  # real pipelines have tens
_INPUT_NUMBER = re.compile(r"\[\d+\]")
_ONLY_PASSES_ON = re.compile(r"Root|Model|Prefetch|MaxIntraOpParallelism|PrivateThreadPool|Options")
_WORKS_AHEAD = re.compile(r"Parallel|MapAndBatch")
# A distribution strategy gives each device this small pipeline, whose generator waits for the real one.
_OF_A_DEVICE = re.compile(
    r"Iterator::((Root|Model)::)?(MaxIntraOpParallelism::|PrivateThreadPool::)*Prefetch::Generator$"
)


def read_input_stages(events: Events, waits: Intervals, steps: Intervals, step_count: int) -> list[dict[str, Any]]:
    """Rows of `Run.input_stages`. `waits` are the periods in which training waits for a batch."""
    codes = _codes_by_stage(events)
    if not len(steps) or len(codes) > _MOST_STAGES:
        return []
    asked = {path: events.intervals(np.isin(events.kind, own)) for path, own in codes.items()}
    waits &= steps
    rows, unclaimed = [], waits
    for path in sorted(asked, key=lambda path: (-len(path), path)):
        if _ONLY_PASSES_ON.fullmatch(path[-1]):
            continue
        own = _own_time(path, asked) & steps
        claim = own & unclaimed
        for above in _stages_above(path, asked):
            claim &= asked[above]
        unclaimed -= claim
        stated = [whole_number(events.kinds[code].stats.parallelism) for code in codes[path]]
        rows.append(
            {
                "stage": "::".join(path),
                "own_share": own.seconds / steps.seconds,
                "wait_s": claim.seconds / step_count,
                "input_s": waits.seconds / step_count,
                "parallelism": float(max(filter(None, stated), default=np.nan)),
            }
        )
    return rows


def _codes_by_stage(events: Events) -> dict[Path, list[int]]:
    """The inputs of an `interleave` or a `zip` count as one."""
    is_distributed = any("GetNextFromShard" in kind.name for kind in events.kinds)
    codes = defaultdict(list)
    for code in np.unique(events.kind).tolist():
        lane, name, _ = events.kinds[code]
        if lane.gpu == HOST and name.startswith("Iterator::") and not (is_distributed and _OF_A_DEVICE.match(name)):
            codes[tuple(_INPUT_NUMBER.sub("", name).split("::")[1:])].append(code)
    return codes


def _own_time(path: Path, asked: dict[Path, Intervals]) -> Intervals:
    below = [other for other in asked if len(other) > len(path) and other[: len(path)] == path]
    inputs = Intervals.of()
    for other in below:
        if not any(other[:depth] in asked for depth in range(len(path) + 1, len(other))):
            inputs |= asked[other]
    own = asked[path] - inputs
    if not _WORKS_AHEAD.search(path[-1]):
        return own
    # The profiler has no event of a call that began before it did. Until the first, the input may have been at work.
    return own & Intervals.of(inputs.start[:1], asked[path].end[-1:]) if len(inputs) and len(own) else Intervals.of()


def _stages_above(path: Path, asked: dict[Path, Intervals]) -> list[Path]:
    """From the first that does any work. A distribution strategy's own stages above that do not last as long."""
    above = [path[:depth] for depth in range(1, len(path)) if path[:depth] in asked]
    while above and _ONLY_PASSES_ON.fullmatch(above[0][-1]):
        above.pop(0)
    return above
