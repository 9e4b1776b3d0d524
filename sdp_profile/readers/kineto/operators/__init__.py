"""A trace's operators, summed by their inputs, module and phase."""

import re
from typing import Any

import numpy as np

from sdp_core.trace.captures import TRACE_KEY
from sdp_profile.model.operators import ARITHMETIC_KINDS, KINDS, PHASES, OperatorProfile
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import MOST_MISSING
from sdp_profile.readers.gpu_timeline.steps import choose_steps
from sdp_profile.readers.gpu_timeline.timeline import GpuTimeline, HostActivity
from sdp_profile.readers.intervals import Intervals, first_at_or_after
from sdp_profile.readers.kineto.operators.calls import Calls, read_calls
from sdp_profile.readers.kineto.operators.kinds import TF32_KERNEL
from sdp_profile.readers.kineto.operators.modules import read_modules
from sdp_profile.readers.kineto.operators.nesting import NONE, thread_numbers
from sdp_profile.readers.kineto.operators.patterns import fusable, on_attention_scores
from sdp_profile.readers.kineto.operators.synchronisations import read_synchronisations
from sdp_profile.readers.kineto.operators.work import CallWork, read_work
from sdp_profile.readers.spans import Spans

_COMPILING = r"^(_compile\.compile_inner|entire_frame_compile|compile_fx_inner|backward\._backward_impl)"
_COMPILED = r"^(CompiledFunction|Torch-Compiled Region|triton_)"
_OPTIMIZER = re.compile(r"Optimizer\.step#(\w+)")
_FORWARD, _BACKWARD, _IN_OPTIMIZER = map(PHASES.index, ("forward", "backward", "optimizer"))


def read_operators(spans: Spans, timeline: GpuTimeline) -> OperatorProfile | None:
    """None for a trace without operators."""
    host, threads = timeline.host, thread_numbers(spans)
    calls = read_calls(spans, timeline.gpu, threads)
    if not len(calls.nesting.rows):
        return None
    work, phase = read_work(spans, calls), _phases(calls, host)
    module, module_names = read_modules(spans, calls, threads)
    module = np.where(phase == _IN_OPTIMIZER, 0, module)
    on_scores = on_attention_scores(calls, work) & (phase != _IN_OPTIMIZER)
    kind = np.where(on_scores, KINDS.index("attention"), work.kind)
    kind = np.where(phase == _IN_OPTIMIZER, KINDS.index("optimizer"), kind)
    is_fusable = fusable(calls, kind, (phase == _FORWARD) | (phase == _BACKWARD))

    captured = captured_steps(spans)
    kept = _ordinary_steps(spans, timeline, captured)
    steps = Intervals.of(host.step_start[kept], host.step_end[kept] - 1)
    in_steps = steps.holds(calls.start)
    keys = {
        "form": work.form,
        "kind": kind,
        "phase": phase,
        "module": module,
        "in_steps": in_steps,
        "recomputed": work.recomputed,
        "on_scores": on_scores,
        "on_tensor_cores": calls.where(TF32_KERNEL.search, of=calls.kernel),
    }
    sums = {
        "calls": np.ones(len(calls)),
        "time_s": calls.time_s,
        "least_s": _quickest_alike_s(calls, work, in_steps),
        "flops": work.flops,
        "bytes": work.bytes,
        "fusable_s": calls.time_s * is_fusable,
        "fusable_calls": is_fusable & (calls.outer_operator == np.arange(len(calls))),
    }
    on_gpu = len(timeline.gpu) > 0
    shown = (calls.time_s > 0) | (work.flops > 0)
    if not on_gpu:
        shown &= _on_training_threads(calls, phase) & ~host.loading.holds(calls.start)
    parts = [_summed(keys, sums, shown), _transfers(keys, sums, calls)]
    module_of_each = np.array(module_names, object)
    return OperatorProfile(
        columns=_spelled_out({key: np.concatenate([part[key] for part in parts]) for key in parts[0]}, work)
        | {"module": module_of_each[np.concatenate([part["module"] for part in parts])]},
        steps=tuple(host.step_numbers[kept].tolist()),
        backwards=int(steps.holds(host.backward.start).sum()),
        is_capture=captured is not None,
        on_gpu=on_gpu,
        lacks_kernels=timeline.gpu.missing_share > MOST_MISSING,
        has_shapes=bool(calls.inputs.any()),
        is_compiled=bool(calls.named(_COMPILED).any()),
        optimizer=next((found[1] for kind in spans.kinds if (found := _OPTIMIZER.match(kind.name))), None),
        synchronisations=read_synchronisations(
            spans, timeline, calls, threads, module_of_each[module], steps, int(kept.sum())
        ),
    )


def captured_steps(spans: Spans) -> set[int] | None:
    """Those that the recorder saw from start to end, with no validation. None where the trace is not its capture."""
    found = re.search(rf'"{TRACE_KEY}"\s*:\s*\[([^\]]*)', spans.outside)
    return None if found is None else set(map(int, re.findall(r"[0-9]{1,9}", found[1])))


def _phases(calls: Calls, host: HostActivity) -> Array:
    """A closure runs forward and backward within the optimizer's call."""
    in_backward = calls.outer_node != NONE
    closure_end = host.backward.end[host.optimizer.holds(host.backward.end)]
    closures = Intervals.of(host.optimizer.start[host.optimizer.index_of(closure_end)], closure_end)
    in_optimizer = (host.optimizer - closures).holds(calls.start)
    in_forward = (host.forward | closures).holds(calls.start) if len(host.backward) else True
    # A kernel whose launch no operator made can still lie in backward.
    in_backward |= host.backward.holds(calls.start) & (np.arange(len(calls)) >= len(calls.nesting.rows))
    return np.select([in_optimizer, in_backward, in_forward], [_IN_OPTIMIZER, _BACKWARD, _FORWARD], 0)


def _ordinary_steps(spans: Spans, timeline: GpuTimeline, captured: set[int] | None) -> Array:
    """A compiler runs operators on stand-ins for tensors, and the trace cannot tell those from real ones."""
    host = timeline.host
    compiles = first_at_or_after(spans.start[spans.named(_COMPILING)], host.step_start) < host.step_end
    kept: Array = choose_steps(host, timeline.gpu, timeline.is_cut).kept & ~compiles
    if captured is not None:
        kept &= np.isin(host.step_numbers, list(captured))
    return kept


def _quickest_alike_s(calls: Calls, work: CallWork, in_steps: Array) -> Array:
    """For each call, the time of the quickest with its name and inputs."""
    quickest_s = np.full(len(work.forms), np.inf)
    np.minimum.at(quickest_s, work.form[in_steps], calls.time_s[in_steps])
    least_s: Array = np.minimum(quickest_s[work.form], calls.time_s)
    return least_s


def _on_training_threads(calls: Calls, phase: Array) -> Array:
    """Others load data or serve collectives beside the step, and take none of its time."""
    trains = (calls.sequence != NONE) | (phase == _BACKWARD)
    return np.isin(calls.thread, calls.thread[trains] if trains.any() else calls.thread)


def _summed(keys: dict[str, Array], sums: dict[str, Array], mask: Array) -> dict[str, Array]:
    rows = np.flatnonzero(mask)
    group = np.zeros(len(rows), np.int64)
    for column in keys.values():
        group = group * (int(column.max()) + 1) + column[rows]
    _, first, group = np.unique(group, return_index=True, return_inverse=True)
    totals = {name: np.bincount(group, column[rows], len(first)) for name, column in sums.items()}
    return {name: column[rows[first]] for name, column in keys.items()} | totals


def _transfers(keys: dict[str, Array], sums: dict[str, Array], calls: Calls) -> dict[str, Array]:
    nothing = np.zeros(len(calls))
    own_sums = dict.fromkeys(sums, nothing) | {"calls": nothing + 1, "time_s": calls.transfer_s}
    own_sums["bytes"] = nothing + np.nan
    return _summed(keys | {"kind": np.full(len(calls), KINDS.index("transfer"))}, own_sums, calls.transfer_s > 0)


def _spelled_out(columns: dict[str, Array], work: CallWork) -> dict[str, Any]:
    forms = [work.forms[form] for form in columns.pop("form").tolist()]
    kind = np.array(KINDS, object)[columns["kind"]]
    dtype = np.array([inputs.dtype for _, inputs in forms], object)
    dtype[columns.pop("on_tensor_cores") & (dtype == "float32") & np.isin(kind, ARITHMETIC_KINDS)] = "tf32"
    return columns | {
        "name": [name for name, _ in forms],
        "shapes": [inputs.tensors for _, inputs in forms],
        "dtype": dtype,
        "kind": kind,
        "phase": np.array(PHASES, object)[columns["phase"]],
    }
