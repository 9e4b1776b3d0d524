"""Where a profile's steps begin and end, by the host's clock."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.intervals import Intervals, first_at_or_after, last_at_or_before
from sdp_profile.readers.spans import whole_number
from sdp_profile.readers.xplane.events import HOST, Events, Kind
from sdp_profile.readers.xplane.work import BACKWARD, OPTIMIZER, Work

_CALL = r"^(Pjit|Pmap|JaxCompiled)Function\(|^Eager(Local)?Execute: __inference_|^SessionRun$"
_FUNCTION_NAME = re.compile(r"Function\((.*)\)|__inference_(.*)_[0-9]+$")
_TRAINS = re.compile(r"(?i)train|update")
_VALIDATES = re.compile(r"(?i)(?<![a-z])(test|eval|valid|val(?![a-z])|predict)")
_LEAST_SHARE = 0.8  # of all work; a function that does less, and shows no training, is only a part of the step
_LEAST_ALIKE = 0.6  # of its calls; those at either end of a profile can be incomplete
_MOST_TRAILING = 0.5  # of all work
_MOST_STEP = 10**9


@dataclass(frozen=True, eq=False)
class Steps:
    start: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    end: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    numbers: Array | None = None  # the job's own
    taken_from: str | None = None  # unless the job has marked them
    validates: Array | bool = False  # for each, as a step that the recorder marks can

    def __len__(self) -> int:
        return len(self.start)

    @property
    def periods(self) -> Intervals:
        return Intervals.of(self.start, self.end - 1)


@dataclass(frozen=True, eq=False)
class Calls:
    """Of compiled functions, from Python. They follow each other."""

    start: Array
    end: Array
    name: Array  # as Python knows the function
    graph: Array  # one function has a graph for each kind of input, and Keras gives training and validation one name

    def __len__(self) -> int:
        return len(self.start)

    def only(self, mask: Array) -> "Calls":
        return Calls(self.start[mask], self.end[mask], self.name[mask], self.graph[mask])

    def sums(self, times: Array, values: Array) -> Array:
        """For each call, of the values whose time lies between its start and the next call's."""
        return np.bincount(np.searchsorted(self.start, times, "right"), values, len(self) + 1)[1:]


def read_calls(events: Events, work: Work) -> Calls:
    on_cpu = (events.gpu[work.rows] == HOST).all() and not events.saw_gpus
    if on_cpu and len(runs := _runs_of_xla(events, work)):
        return runs
    is_graph = events.named(_CALL)
    is_call = is_graph | events.where(lambda kind: kind.stats.tf_function_call)
    is_call &= ~events.where(lambda kind: kind.lane.name.startswith("tf_data"))
    rows = _outermost(events, np.flatnonzero(is_call))
    graphs = np.flatnonzero(is_graph)
    first_graph = np.append(graphs, rows[:1])[np.searchsorted(events.start[graphs], events.start[rows])]
    return Calls(
        events.start[rows],
        events.end[rows],
        np.array([_function_name(events.kind_of(row).name) for row in rows.tolist()], object),
        np.array([events.kind_of(row).name for row in first_graph.tolist()], object),
    )


def _function_name(event_name: str) -> str:
    found = _FUNCTION_NAME.search(event_name)
    return (found[1] or found[2] or event_name) if found else event_name


def _outermost(events: Events, rows: Array) -> Array:
    busy_until = np.maximum.accumulate(np.append(-1, events.end[rows]))[:-1]
    outermost: Array = rows[events.start[rows] >= busy_until]
    return outermost


def _runs_of_xla(events: Events, work: Work) -> Calls:
    """On a CPU, JAX's calls return at once and no launch ties them to their work, so the runs themselves are taken."""
    is_jax = events.where(lambda kind: kind.stats.hlo_module.startswith(("jit_", "pmap_")))
    counted = is_jax[work.rows] & (events.run[work.rows] >= 0)
    rows = work.rows[counted]
    _, first, run = np.unique(events.run[rows], return_index=True, return_inverse=True)
    end = np.zeros(len(first), np.int64)
    np.maximum.at(end, run, work.end[counted])
    order = np.argsort(first)
    pieces = np.bincount(run)[order]
    if len(order) > 1 and pieces[0] < pieces[1]:  # it began before the profiler did
        order = order[1:]
    first_rows = rows[first[order]]
    names = np.array([events.kind_of(row).stats.hlo_module.partition("_")[2] for row in first_rows.tolist()], object)
    return Calls(events.start[first_rows], np.maximum.accumulate(end[order]), names, names)


def compiles_within(events: Events, start: Array, end: Array) -> Array:
    """For each period, whether a function was traced or compiled in it."""
    traces = events.where(lambda kind: kind.stats.tf_function_call.startswith("traced"))
    compiles = traces | events.named(r"backend_compile|^XlaCompile(Backend)?$")
    mask: Array = first_at_or_after(events.start[compiles], start) < end
    return mask


def read_steps(events: Events, work: Work, calls: Calls, fetches: Array, replicas: int) -> Steps:
    """`fetches` are the rows at which training asks for a batch, which it does once for each of the `replicas`."""
    trains = _training_calls(calls, work)
    name = calls.name[trains][0] if trains.any() else None
    named_so = np.array([own == name or bool(_VALIDATES.search(own)) for own in calls.name], bool)
    validation = calls.only(named_so & ~trains)
    loops = _loops(name, events, fetches)
    if not loops and (steps := _marked_steps(events, work, validation)):  # Keras marks a whole call as one step
        return steps
    if trains.any():
        steps = _from_call_to_call(calls.only(trains), validation, events.start[fetches])
        return _divided(steps, events, fetches, replicas) if loops else steps
    return _from_batch_to_batch(events, work, fetches)


def _training_calls(calls: Calls, work: Work) -> Array:
    """A mask of the calls of one function: the longest of those that train, or else the one that does most work."""
    if not len(calls):
        return np.zeros(0, bool)
    lengths = work.end - work.start
    weights = calls.sums(work.asked, lengths) if len(work) else calls.end - calls.start
    in_call = Intervals.of(calls.start, calls.end).holds(work.asked)
    learns = calls.sums(work.asked, np.isin(work.phase, [BACKWARD, OPTIMIZER]) & in_call) > 0
    for candidates in (learns, np.array([bool(_TRAINS.search(name)) for name in calls.name])):
        if candidates.any():
            trains: Array = candidates & (calls.name == _heaviest(calls.name[candidates], weights[candidates]))
            return trains
    trains = calls.graph == _heaviest(calls.graph, weights)
    is_main = weights[trains].sum() >= _LEAST_SHARE * weights.sum()
    if len(work):  # an eager loop may call a small function
        is_main &= lengths[in_call].sum() >= _LEAST_SHARE * lengths.sum()
    # JAX calls an operator such as matmul in the same way, but then not with the same work each time.
    pieces = calls.sums(work.asked, np.ones(len(work)))[trains]
    repeats = (pieces == np.median(pieces)).mean() >= _LEAST_ALIKE and (trains.sum() > 1 or len(calls) == 1)
    return trains if is_main and repeats else np.zeros(len(calls), bool)


def _heaviest(names: Array, weights: Array) -> str:
    totals: dict[str, float] = defaultdict(float)
    for name, weight in zip(names.tolist(), weights.tolist(), strict=True):
        totals[name] += weight
    return max(totals, key=totals.__getitem__)


def _marked_steps(events: Events, work: Work, validation: Calls) -> Steps:
    """Keras, `tf.profiler.experimental.Trace` and JAX's `StepTraceAnnotation` give an event a `step_num`."""
    rows = _outermost(events, np.flatnonzero(events.where(_marks_training)))
    if not len(rows):
        return Steps()
    numbers = np.array([whole_number(events.kind_of(row).stats.step_num) for row in rows.tolist()], np.int64)
    start, end = events.start[rows], events.end[rows]
    goes_on = (np.diff(numbers) == 1) & (first_at_or_after(validation.start, end[:-1]) >= start[1:])
    end[:-1] = np.where(goes_on, start[1:], end[:-1])
    if not (np.diff(numbers) > 0).all():  # they start again in each epoch
        numbers = numbers[0] + np.arange(len(rows))
    steps = Steps(start, end, numbers, validates=first_at_or_after(validation.start, start) < end)
    # Marks around calls that return at once, with nothing to tie them to the work, time only those calls.
    lengths = work.end - work.start
    trails_ns = lengths[work.asked > end[-1]].sum()
    is_jax = any(kind.stats.hlo_module.startswith("jit_") for kind in events.kinds)
    return Steps() if is_jax and trails_ns > _MOST_TRAILING * lengths.sum() else steps


def _marks_training(kind: Kind) -> bool:
    number = whole_number(kind.stats.step_num)
    if kind.lane.gpu != HOST or number is None or number >= _MOST_STEP:
        return False
    return not _VALIDATES.search(kind.stats.graph_type or kind.name)


def _from_call_to_call(calls: Calls, validation: Calls, fetch_starts: Array) -> Steps:
    """As in a recording, a step ends with its call, and so holds the fetch of its batch. Validation is left out."""
    first = last_at_or_before(fetch_starts, calls.start[:1], default=int(calls.start[0]))
    start = np.maximum(np.append(first, calls.end[:-1]), last_at_or_before(validation.end, calls.start))
    return Steps(start, calls.end, taken_from=f"the calls of {calls.name[0]}")


def _loops(name: str | None, events: Events, fetches: Array) -> bool:
    """With `steps_per_execution`, one call of Keras's function runs several steps."""
    in_loop = any(whole_number(kind.stats.iter_num) for kind in events.kinds_among(fetches))
    return name == "multi_step_on_iterator" or (name == "train_function" and in_loop)


def _divided(steps: Steps, events: Events, fetches: Array, replicas: int) -> Steps:
    times = events.start[fetches]
    starts, ends = [], []
    for start, end in zip(steps.start.tolist(), steps.end.tolist(), strict=True):
        later = times[np.searchsorted(times, start) : np.searchsorted(times, end)][replicas::replicas].tolist()
        starts += [start, *later]
        ends += [*later, end]
    return replace(steps, start=np.array(starts, np.int64), end=np.array(ends, np.int64))


def _from_batch_to_batch(events: Events, work: Work, fetches: Array) -> Steps:
    """For an eager loop, which fetches on its own thread. Nothing shows where its last step ends."""
    in_graph = events.where(lambda kind: kind.lane.name.startswith("tf_data"))
    times = events.start[fetches[~in_graph[fetches]]]
    has_work = first_at_or_after(np.sort(work.asked), times[:-1]) < times[1:]
    edges = np.append(times[:-1][has_work], times[-1:])
    return Steps(edges[:-1], edges[1:], taken_from="the fetches of batches")
