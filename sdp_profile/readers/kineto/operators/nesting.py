"""Which span lies within which, on each thread."""

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.spans import Spans

NONE = -1


def thread_numbers(spans: Spans) -> Array:
    """For each of the spans' kinds."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(kind.thread, len(numbers)) for kind in spans.kinds], np.int64)


class Nesting:
    """Some of a file's spans, ordered by thread and start, so that a parent comes before its children."""

    def __init__(self, spans: Spans, mask: Array, threads: Array) -> None:
        rows = np.flatnonzero(mask)
        # With the threads laid end to end on one axis, a single pass serves them all.
        self._thread_ns = int(spans.end.max()) + 2
        offset = threads[spans.kind[rows]] * self._thread_ns
        start, end = spans.start[rows] + offset, spans.end[rows] + offset
        order = np.lexsort((-end, start))
        self.rows = rows[order]
        self._start, self._end = start[order], np.append(end[order], np.iinfo(np.int64).max)  # NONE holds everything
        self.parent = np.arange(len(rows)) - 1
        # Each starts from the span before it, and all climb together.
        self._climb(self.parent, np.maximum(self._end[:-1], self._start + 1))

    def innermost(self, times: Array, threads: Array) -> Array:
        """For each moment on a thread, the position of the span that holds it, or NONE."""
        moments = times + threads * self._thread_ns
        found: Array = np.searchsorted(self._start, moments, "right") - 1
        self._climb(found, moments)
        return found

    def _climb(self, found: Array, reaches: Array) -> None:
        short = np.flatnonzero(self._end[found] < reaches)
        while len(short):
            found[short] = self.parent[found[short]]
            short = short[self._end[found[short]] < reaches[short]]


def nearest(parent: Array, mask: Array) -> Array:
    """For each span, itself if it is in the mask, or else its closest ancestor that is, or NONE."""
    found = np.append(np.where(mask, np.arange(len(parent)), parent), NONE)
    while not np.array_equal(further := found[found], found):
        found = further
    return found[:-1]


def outermost(parent: Array, mask: Array) -> Array:
    """For each span, the farthest that is in the mask among itself and its ancestors, or NONE."""
    has_one_above = take(nearest(parent, mask), parent, NONE) != NONE
    return nearest(parent, mask & ~has_one_above)


def take(values: Array, positions: Array, blank: object) -> Array:
    """`values[positions]`, with `blank` for NONE."""
    taken: Array = np.append(values, np.array([blank], values.dtype))[positions]
    return taken


def heaviest(groups: Array, weights: Array) -> Array:
    """The position of the largest weight in each group. NONE is no group."""
    members = np.flatnonzero(groups != NONE)
    order = members[np.lexsort((-weights[members], groups[members]))]
    first: Array = order[np.diff(groups[order], prepend=NONE) != 0]
    return first
