"""Each call of an operator with its own time: the host's, or on a GPU that of the kernels which it launched."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import GpuActivity
from sdp_profile.readers.gpu_timeline.kernel_names import COMPUTE, MEMORY
from sdp_profile.readers.kineto.categories import OPERATOR_CATEGORIES, RUNTIME_CATEGORIES
from sdp_profile.readers.kineto.operators.nesting import NONE, Nesting, heaviest, nearest, outermost, take
from sdp_profile.readers.spans import Spans

_ANNOTATION = r"\w#|\.forward$"  # old traces file these as operators
_COMMUNICATION = r"^(c10d::|_c10d_functional\w*::|gloo:|nccl:|smddp:|mpi:|record_param_comms)"
# Before 2022 there was no span around a backward function, only the function's own.
_NODE = r"^autograd::engine::evaluate_function|^\w+Backward\d*$|^torch::autograd::"


@dataclass(frozen=True, eq=False)
class Calls:
    """In the order of `nesting`. After those come the kernels that no operator launched, each as a call of its own."""

    nesting: Nesting
    names: list[str]
    name: Array  # an index into `names`
    start: Array
    thread: Array
    parent: Array
    inputs: Array  # an index into `Spans.input_texts`
    sequence: Array  # autograd's number, or NONE
    time_s: Array
    transfer_s: Array  # of a GPU's copies that are no kernels
    kernel: Array  # the name of its longest, as an index into `names`, or NONE

    def __len__(self) -> int:
        return len(self.name)

    def where(self, test: Callable[[str], object], of: Array | None = None) -> Array:
        """A mask, by each call's name, or by the names that `of` indexes."""
        codes = self.name if of is None else of
        results = np.zeros(len(self.names) + 1, bool)
        used = np.flatnonzero(np.bincount(codes[codes != NONE]))
        results[used] = [bool(test(self.names[code])) for code in used.tolist()]
        mask: Array = results[codes]
        return mask

    def named(self, pattern: str) -> Array:
        return self.where(re.compile(pattern).search)

    def within(self, mask: Array) -> Array:
        """Those in the mask, and all that they call."""
        inside: Array = nearest(self.parent, mask) != NONE
        return inside

    @cached_property
    def is_node(self) -> Array:
        """Of the autograd graph, as backward runs it."""
        return self.named(_NODE)

    @cached_property
    def outer_node(self) -> Array:
        """NONE outside backward."""
        return outermost(self.parent, self.is_node)

    @cached_property
    def outer_operator(self) -> Array:
        """The ATen operator that Python or a node called, and within which this call lies."""
        return outermost(self.parent, self.named("^aten::"))


def read_calls(spans: Spans, gpu: GpuActivity, threads: Array) -> Calls:
    nesting = Nesting(spans, spans.in_categories(OPERATOR_CATEGORIES) & ~spans.named(_ANNOTATION), threads)
    rows, names = nesting.rows, [kind.name for kind in spans.kinds]
    columns = {
        "name": spans.kind[rows],
        "start": spans.start[rows],
        "thread": threads[spans.kind[rows]],
        "parent": nesting.parent,
        "inputs": spans.inputs[rows],
        "sequence": spans.sequence[rows],
    }
    if not len(gpu):
        time_s = _own_time_s(spans, nesting)
        return Calls(
            nesting, names, **columns, time_s=time_s, transfer_s=np.zeros(len(rows)), kernel=np.full(len(rows), NONE)
        )

    events = np.flatnonzero((gpu.kind == COMPUTE) | (gpu.kind == MEMORY))
    thread = _launching_threads(spans, gpu.events.correlation[events], threads)
    owner = np.where(thread == NONE, NONE, nesting.innermost(gpu.launch[events], thread))
    kernel_name = gpu.events.name[events] + len(names)
    alone = np.flatnonzero(owner == NONE)
    owner[alone] = len(rows) + np.arange(len(alone))
    own = {"name": kernel_name[alone], "start": gpu.launch[events][alone], "thread": thread[alone]}
    own["inputs"] = np.zeros(len(alone), np.int32)
    columns = {key: np.append(column, own.get(key, np.full(len(alone), NONE))) for key, column in columns.items()}

    count, is_kernel = len(rows) + len(alone), gpu.kind[events] == COMPUTE
    start, end = gpu.start[events], gpu.end[events]
    kernel_s = np.zeros(len(events))
    kernel_s[is_kernel] = _shared_s(start[is_kernel], end[is_kernel])
    longest = heaviest(np.where(is_kernel, owner, NONE), kernel_s)
    kernel = np.full(count, NONE)
    kernel[owner[longest]] = kernel_name[longest]
    return Calls(
        nesting,
        [*names, *gpu.events.names],
        **columns,
        time_s=np.bincount(owner, kernel_s, count),
        transfer_s=np.bincount(owner, (end - start) * ~is_kernel / 1e9, count),
        kernel=kernel,
    )


def _own_time_s(spans: Spans, nesting: Nesting) -> Array:
    """Waiting in a collective is no compute."""
    length_s = (spans.end - spans.start)[nesting.rows] / 1e9
    children_s = np.bincount(nesting.parent + 1, length_s, len(length_s) + 1)[1:]
    computes = nearest(nesting.parent, spans.named(_COMMUNICATION)[nesting.rows]) == NONE
    own_s: Array = (length_s - children_s).clip(min=0) * computes
    return own_s


def _launching_threads(spans: Spans, correlations: Array, threads: Array) -> Array:
    """NONE where the launch is not in the trace."""
    launches = np.flatnonzero(spans.in_categories(RUNTIME_CATEGORIES) & (spans.correlation >= 0))
    launches = launches[np.argsort(spans.correlation[launches], kind="stable")]
    place = np.searchsorted(spans.correlation[launches], correlations, "right") - 1
    is_found = take(spans.correlation[launches], place, -2) == correlations
    return np.where(is_found, take(threads[spans.kind[launches]], place, NONE), NONE)


def _shared_s(start: Array, end: Array) -> Array:
    """Kernels that run at once share that time evenly, so that all add up to the time for which any ran."""
    edges = np.concatenate([start, end])
    order = np.argsort(edges, kind="stable")
    running = np.cumsum(np.where(order < len(start), 1, -1))
    share_s = np.diff(edges[order]) / np.maximum(running[:-1], 1) / 1e9
    reached_s = np.zeros(len(edges))
    reached_s[order[1:]] = np.cumsum(share_s)
    shared_s: Array = reached_s[len(start) :] - reached_s[: len(start)]
    return shared_s
