"""Where a trace's steps begin and end, by the host's clock."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.spans import Spans

PROFILER_STEP = r"^ProfilerStep#\d{1,9}$"
# As people name a range around an iteration: `step`, `iteration_12`, `Train batch 3/50`.
_OWN_STEP = re.compile(r"(?P<stem>.{0,80}(?<![a-z])(step|iter|iteration|batch))[\W_]*(?P<number>\d{1,9})?(/\d+)?\W*")
_PART_OF_A_STEP = re.compile(r"optim|sched|scaler|micro|load|get|next|fetch|data|transfer|backward|bwd|val|warm|::")
_LEAST_COVERED = 0.5  # of the time from the first such range to the last; what covers less is a part of the step


@dataclass(frozen=True, eq=False)
class StepMarks:
    numbers: Array
    start: Array
    end: Array
    taken_from: str | None = None  # unless they are the profiler's own

    def __len__(self) -> int:
        return len(self.numbers)


def profiler_steps(spans: Spans, host: Array) -> StepMarks:
    rows = np.flatnonzero(spans.named(PROFILER_STEP) & host)
    numbers = np.array([int(spans.name(row).partition("#")[2]) for row in rows.tolist()], np.int64)
    first = np.sort(np.unique(numbers, return_index=True)[1])  # a second copy is the GPU's
    return _from_start_to_start(spans, rows[first], numbers[first], taken_from=None)


def optimizer_steps(optimizer: Intervals, backward: Intervals, work: Intervals) -> StepMarks:
    """As in a recording: from the end of one iteration to the end of the next, however many optimizers step."""
    passes = np.searchsorted(backward.start, optimizer.start)
    end = optimizer.end[(np.diff(passes, append=-1) != 0) & (passes > 0)]
    start = np.append(min(work.start[:1], default=0), end)[:-1]
    return StepMarks(np.arange(len(end)), start, end, taken_from="the optimizer")


def named_steps(spans: Spans, annotations: Array) -> StepMarks:
    """From the job's own ranges that are named like steps. Of several such, the outermost."""
    codes: dict[str, list[int]] = defaultdict(list)
    for code in np.unique(spans.kind[annotations]).tolist():
        found = _OWN_STEP.fullmatch(spans.kinds[code].name.lower())
        if found and not _PART_OF_A_STEP.search(found["stem"]):
            codes[found["stem"]].append(code)
    series = [np.flatnonzero(annotations & np.isin(spans.kind, same)) for same in codes.values()]
    series = [rows for rows in series if _are_iterations(spans, rows)]
    if not series:
        return StepMarks(*np.zeros((3, 0), np.int64))
    rows = max(series, key=lambda rows: int((spans.end[rows] - spans.start[rows]).sum()))
    return _from_start_to_start(spans, rows, _own_numbers(spans, rows), f"ranges such as {spans.name(rows[0])!r}")


def _are_iterations(spans: Spans, rows: Array) -> bool:
    start, end = spans.start[rows], spans.end[rows]
    follow_each_other = len(rows) > 1 and (start[1:] >= end[:-1]).all()
    return bool(follow_each_other and (end - start).sum() >= _LEAST_COVERED * (end[-1] - start[0]))


def _own_numbers(spans: Spans, rows: Array) -> Array:
    """Those in the names, unless they start again, as in each epoch."""
    names = [_OWN_STEP.fullmatch(spans.name(row).lower()) for row in rows.tolist()]
    numbers = np.array([int(name["number"] or 0) for name in names if name])
    return numbers if (np.diff(numbers) > 0).all() else np.arange(len(rows))


def _from_start_to_start(spans: Spans, rows: Array, numbers: Array, taken_from: str | None) -> StepMarks:
    start, end = spans.start[rows], spans.end[rows]
    end[:-1] = np.where(np.diff(numbers) == 1, start[1:], np.minimum(end[:-1], start[1:]))
    return StepMarks(numbers, start, end, taken_from)
