"""What each call does: its kind, FLOPs and bytes, and whether activation checkpointing repeats it."""

import re
from dataclasses import dataclass

import numpy as np

from sdp_profile.model.operators import ARITHMETIC_KINDS, KINDS
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.kineto.operators.calls import Calls
from sdp_profile.readers.kineto.operators.formulas import flops_and_bytes, streamed_bytes
from sdp_profile.readers.kineto.operators.inputs import Inputs, parse_inputs
from sdp_profile.readers.kineto.operators.kinds import kind_of_kernel, kind_of_operator
from sdp_profile.readers.kineto.operators.nesting import NONE, heaviest, outermost
from sdp_profile.readers.spans import Spans

_ARITHMETIC = [KINDS.index(kind) for kind in ARITHMETIC_KINDS]
_OTHER = KINDS.index("other")
_GRADIENTS = 2  # of a product: backward has at most one product for each of its factors


@dataclass(frozen=True, eq=False)
class CallWork:
    forms: list[tuple[str, Inputs]]  # each distinct operator with its inputs
    form: Array  # an index into `forms`
    kind: Array  # an index into KINDS
    flops: Array  # as in OperatorProfile
    bytes: Array
    recomputed: Array


def read_work(spans: Spans, calls: Calls) -> CallWork:
    keys, form = np.unique(calls.name.astype(np.int64) << 32 | calls.inputs, return_inverse=True)
    parsed = {code: parse_inputs(spans.input_texts[code]) for code in set((keys & 0xFFFFFFFF).tolist())}
    forms = [(calls.names[key >> 32], parsed[key & 0xFFFFFFFF]) for key in keys.tolist()]
    form_kinds = [kind_of_operator(name) for name, _ in forms]
    own_flops, own_bytes = np.array([flops_and_bytes(*one) for one in forms]).T[:, form]
    streamed = np.array(
        [streamed_bytes(name, kind, inputs) for (name, inputs), kind in zip(forms, form_kinds, strict=True)]
    )
    kind = _with_kernels(calls, np.array([KINDS.index(name) for name in form_kinds])[form])

    # `convolution` has the shapes, and `cudnn_convolution` within it has the time, so that one gets the FLOPs.
    counted = outermost(calls.parent, ~np.isnan(own_flops))
    is_arithmetic = np.isin(kind, _ARITHMETIC)
    worker = heaviest(np.where(is_arithmetic, counted, NONE), calls.time_s)
    flops, moved = np.zeros(len(calls)), streamed[form]
    flops[worker], moved[worker] = own_flops[counted[worker]], own_bytes[counted[worker]]
    flops[is_arithmetic & (counted == NONE) & ~_leads_to(calls, counted != NONE)] = np.nan

    is_counted = counted == np.arange(len(calls))
    counted_flops, by_autograd = np.where(is_counted, own_flops, 0), _repeated_by_autograd(calls)
    unmarked = _repeated_by_compiler(calls, counted_flops) | _repeated_by_functions(calls, counted_flops * ~by_autograd)
    return CallWork(forms, form, kind, flops, moved, by_autograd | calls.within(unmarked))


def _with_kernels(calls: Calls, kind: Array) -> Array:
    """Where an operator's name says nothing, that of its kernel may."""
    unknown = np.flatnonzero((kind == _OTHER) & (calls.kernel != NONE))
    codes, which = np.unique(calls.kernel[unknown], return_inverse=True)
    by_kernel = np.array([KINDS.index(kind_of_kernel(calls.names[code])) for code in codes.tolist()], np.int64)[which]
    # Indexing and embeddings run element-wise kernels too, but read only a part of their inputs.
    is_foreign = ~calls.named("^aten::")[unknown]
    kind[unknown[is_foreign]] = by_kernel[is_foreign]
    return kind


def _leads_to(calls: Calls, mask: Array) -> Array:
    """The ancestors of those in the mask, as `linear` is of `addmm`."""
    leads = np.zeros(len(calls) + 1, bool)
    level = calls.parent[mask]
    while len(level := np.unique(level[level != NONE])):
        leads[level] = True
        level = calls.parent[level]
    return leads[:-1]


def _repeated_by_autograd(calls: Calls) -> Array:
    """Backward runs without gradients, so an operator in it that autograd has numbered is forward, run again.

    A backward with `create_graph` numbers all its operators, and repeats none.
    """
    in_backward = calls.outer_node != NONE
    numbered = calls.within(in_backward & (calls.sequence != NONE) & ~calls.is_node)
    is_plain = in_backward & ~numbered & (calls.outer_operator != NONE)
    repeated: Array = numbered & np.isin(calls.outer_node, calls.outer_node[is_plain])
    return repeated


def _repeated_by_compiler(calls: Calls, flops: Array) -> Array:
    """A compiled backward marks nothing. Recomputation in it is what forward also ran, beyond its gradients' needs."""
    in_backward = calls.within(calls.named("^CompiledFunctionBackward$"))
    repeated = np.zeros(len(calls), bool)
    if not in_backward.any():
        return repeated
    forward = np.flatnonzero((flops > 0) & (calls.outer_node == NONE))
    backward = np.flatnonzero((flops > 0) & in_backward)
    may_be_gradient = calls.named("^aten::b?mm$")[backward]
    repeated[backward] = ~may_be_gradient & np.isin(_signatures(calls, backward), _signatures(calls, forward))
    return repeated | _beyond_gradients(backward[may_be_gradient], forward, flops)


def _repeated_by_functions(calls: Calls, flops: Array) -> Array:
    """A user's autograd Function may work a result out again in its backward, as a chunked loss does its logits."""
    repeated = np.zeros(len(calls), bool)
    names = set(calls.names) - {"CompiledFunction"}
    is_product = calls.named("^aten::(addmm|mm|baddbmm|bmm)_?$") & (flops > 0)
    for function in [name for name in names if f"{name}Backward" in names]:
        forward = calls.within(calls.named(f"^{re.escape(function)}$")) & (calls.outer_node == NONE) & is_product
        backward = calls.within(calls.named(f"^{re.escape(function)}Backward$")) & is_product
        repeated |= _beyond_gradients(np.flatnonzero(backward), np.flatnonzero(forward), flops)
    return repeated


def _beyond_gradients(products: Array, forward: Array, flops: Array) -> Array:
    """A mask of the products in backward that the gradients of those in forward do not account for."""
    repeated = np.zeros(len(flops), bool)
    for size in np.unique(flops[products]):
        alike, forward_count = products[flops[products] == size], int((flops[forward] == size).sum())
        excess = min(len(alike) - _GRADIENTS * forward_count, forward_count)
        if excess > 0:  # spread over the file, whose steps are all alike
            repeated[alike[np.arange(excess) * len(alike) // excess]] = True
    return repeated


def _signatures(calls: Calls, positions: Array) -> Array:
    """The same for the same operator and inputs, on whichever thread."""
    return np.array([f"{calls.names[calls.name[position]]} {calls.inputs[position]}" for position in positions])
