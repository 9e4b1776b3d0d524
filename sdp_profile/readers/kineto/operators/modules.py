"""The module that each call belongs to. Backward's go by the number that they share with their forward operator."""

import numpy as np

from sdp_core.trace.captures import MODULE_PREFIX
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.kineto.operators.calls import Calls
from sdp_profile.readers.kineto.operators.nesting import NONE, Nesting, nearest, take
from sdp_profile.readers.spans import Spans

_WRAPPERS = ("DistributedDataParallel_", "DataParallel_", "FullyShardedDataParallel_", "CheckpointWrapper_")


def read_modules(spans: Spans, calls: Calls, threads: Array) -> tuple[Array, list[str]]:
    """For each call, an index into the names. The first name is empty, for calls outside any module."""
    is_range = spans.named(f"^{MODULE_PREFIX}") & ~spans.in_categories(["gpu_user_annotation"])
    if not is_range.any():
        return np.zeros(len(calls), np.int64), [""]
    ranges = Nesting(spans, is_range, threads)
    numbers = {"": 0}
    codes = np.array([numbers.setdefault(name, len(numbers)) for name in _range_names(spans, ranges)])
    module = take(codes, ranges.innermost(calls.start, calls.thread), 0)
    in_backward = (calls.outer_node != NONE) & (module == 0)
    return np.where(in_backward, _modules_of_nodes(calls, module), module), list(numbers)


def _range_names(spans: Spans, ranges: Nesting) -> list[str]:
    """A capture's ranges bear their whole path. Those of `with_stack` bear a class and a number, as `Linear_3`."""
    has_no_path = spans.in_categories(["python_function"])[ranges.rows]
    names: list[str] = []
    whole: dict[str, str] = {}  # a module that backward runs again has nothing around it then
    for position in range(len(ranges.rows)):
        name, parent = spans.name(ranges.rows[position]).removeprefix(MODULE_PREFIX), ranges.parent[position]
        if has_no_path[position]:
            around = "" if parent == NONE else names[parent]
            own = "" if name.startswith(_WRAPPERS) else name
            name = whole.setdefault(name, ".".join(filter(None, [around, own])))
        names.append(name)
    return names


def _modules_of_nodes(calls: Calls, module: Array) -> Array:
    """For each call, the module of the node that it lies in."""
    in_backward = calls.outer_node != NONE
    numbered = calls.sequence != NONE
    nodes = np.flatnonzero(calls.is_node)
    # Reentrant checkpointing runs forward and backward again within a node, and each thread counts for itself.
    first_calls = np.flatnonzero(numbered & ~calls.is_node & ~in_backward)
    repeated_calls = np.flatnonzero(numbered & ~calls.is_node & in_backward)
    is_nested = calls.sequence[nodes] != calls.sequence[calls.outer_node[nodes]]
    maker = np.where(is_nested, _makers(calls, nodes, repeated_calls), _makers(calls, nodes, first_calls))
    # A node without a number stores a gradient, which the one before it has worked out.
    before = np.maximum.accumulate(np.where(numbered[nodes], np.arange(len(nodes)), NONE))
    of_nodes = np.zeros(len(calls), np.int64)
    of_nodes[nodes] = take(take(module, maker, 0), before, 0)
    return take(of_nodes, nearest(calls.parent, calls.is_node), 0)


def _makers(calls: Calls, nodes: Array, candidates: Array) -> Array:
    """An operator bears the number that the next node will get, so the last with a number is the one that made it."""
    ordered = candidates[np.lexsort((calls.start[candidates], calls.sequence[candidates]))]
    last = take(ordered, np.searchsorted(calls.sequence[ordered], calls.sequence[nodes], "right") - 1, NONE)
    return np.where(take(calls.sequence, last, NONE) == calls.sequence[nodes], last, NONE)
