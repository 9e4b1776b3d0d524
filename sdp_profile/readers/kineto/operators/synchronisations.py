"""Where the host waited for the GPU within a step, and how long the GPU then stood idle."""

import re
from collections import defaultdict

import numpy as np

from sdp_profile.model.operators import Synchronisation
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.kernel_names import COMMUNICATION
from sdp_profile.readers.gpu_timeline.timeline import GpuTimeline
from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.kineto.categories import RUNTIME_CATEGORIES
from sdp_profile.readers.kineto.operators.calls import Calls
from sdp_profile.readers.kineto.operators.nesting import NONE, Nesting, take
from sdp_profile.readers.spans import Spans

_WAIT = r"^(cuda|hip|cu)((Device|Stream|Event|Ctx)Synchronize|MemcpyWithStream$|Memcpy$)"
_FRAME = re.compile(r"(.+\.py)\((\d+)\): ")
# The profiler cuts the installation's folder off a library's path.
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python|^(torch|torchvision|transformers|accelerate|lightning)/")
_CLOCKS_AGREE_NS = 20_000


def read_synchronisations(
    spans: Spans, timeline: GpuTimeline, calls: Calls, threads: Array, modules: Array, steps: Intervals, step_count: int
) -> tuple[Synchronisation, ...]:
    """`modules` has each call's, by name."""
    gpu, host = timeline.gpu, timeline.host
    rows = np.flatnonzero(spans.named(_WAIT) & spans.in_categories(RUNTIME_CATEGORIES))
    rows = rows[steps.holds(spans.start[rows]) & ~host.loading.holds(spans.start[rows])]
    if not len(rows) or not len(gpu):
        return ()
    start, thread = spans.start[rows], threads[spans.kind[rows]]
    call = calls.nesting.innermost(start, thread)
    operator = take(np.where(calls.outer_operator == NONE, np.arange(len(calls)), calls.outer_operator), call, NONE)

    # A gap is charged to the first wait that ended in it. Loading and other long work of the host's are not its doing.
    gaps = gpu.intervals(~gpu.events.is_sync).gaps
    gap = gaps.index_of(spans.end[rows])
    gap = np.where(gap == NONE, gaps.index_of(spans.end[rows] + _CLOCKS_AGREE_NS), gap)
    charged = np.unique(gap, return_index=True)[1]
    charged = charged[gap[charged] != NONE]
    idle_s = np.zeros(len(rows))
    own_gaps = gaps - host.loading - host.quiet - gpu.intervals(gpu.kind == COMMUNICATION)
    idle_s[charged] = own_gaps.seconds_within(gaps.start[gap[charged]], gaps.end[gap[charged]])

    places: dict[tuple[str, str, str | None], list[float]] = defaultdict(list)
    for index, location in enumerate(_locations(spans, threads, start, thread)):
        if operator[index] == NONE:
            place = spans.name(rows[index]), "", location
        else:
            place = calls.names[calls.name[operator[index]]], modules[operator[index]], location
        places[place].append(float(idle_s[index]))
    found = [Synchronisation(*place, len(idle) / step_count, sum(idle) / step_count) for place, idle in places.items()]
    return tuple(sorted(found, key=lambda one: -one.idle_s))


def _locations(spans: Spans, threads: Array, times: Array, on_threads: Array) -> list[str | None]:
    """The innermost of the user's frames. Only a trace made with `with_stack` has any."""
    is_users = spans.where(
        kind.category == "python_function" and _FRAME.match(kind.name) and not _LIBRARY.search(kind.name)
        for kind in spans.kinds
    )
    frames = Nesting(spans, is_users, threads)
    rows = take(frames.rows, frames.innermost(times, on_threads), NONE)
    matches = (None if row == NONE else _FRAME.match(spans.name(row)) for row in rows.tolist())
    return [None if found is None else f"{found[1]}:{found[2]}" for found in matches]
