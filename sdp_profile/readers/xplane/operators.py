"""A profile's operators, summed by their name, layer and phase. It has no shapes, so FLOPs are not counted."""

import numpy as np

from sdp_profile.model.operators import ARITHMETIC_KINDS, PHASES, OperatorProfile
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import MOST_MISSING
from sdp_profile.readers.gpu_timeline.steps import choose_steps
from sdp_profile.readers.gpu_timeline.timeline import GpuTimeline
from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.xplane.events import Events
from sdp_profile.readers.xplane.operator_names import kind_of_work, module_of
from sdp_profile.readers.xplane.steps import Steps, compiles_within
from sdp_profile.readers.xplane.work import Work

_KEYS = ("name", "kind", "phase", "module", "in_steps")


def read_operators(
    events: Events, work: Work, timeline: GpuTimeline, all_steps: Steps, is_capture: bool
) -> OperatorProfile:
    host = timeline.host
    kept = choose_steps(host, timeline.gpu, timeline.is_cut).kept
    kept &= ~compiles_within(events, host.step_start, host.step_end)
    if is_capture:
        kept &= np.logical_not(all_steps.validates)
    steps = Intervals.of(host.step_start[kept], host.step_end[kept] - 1)
    totals = _totals(events, work, steps.holds(work.asked))
    columns = {name: np.array([key[place] for key in totals], object) for place, name in enumerate(_KEYS)}
    calls, time_s = np.array(list(totals.values()), float).reshape(-1, 2).T
    nothing, never = np.zeros(len(totals)), np.zeros(len(totals), bool)
    return OperatorProfile(
        columns=columns
        | {"in_steps": columns["in_steps"].astype(bool), "calls": calls, "time_s": time_s, "least_s": time_s}
        | {"shapes": [()] * len(totals), "dtype": np.full(len(totals), "", object), "bytes": nothing + np.nan}
        | {"flops": np.where(np.isin(columns["kind"], ARITHMETIC_KINDS), np.nan, 0.0)}
        | {"recomputed": never, "on_scores": never, "fusable_s": nothing, "fusable_calls": nothing},
        steps=tuple(host.step_numbers[kept].tolist()),
        backwards=int(steps.holds(host.backward.start).sum()),
        on_gpu=len(timeline.gpu) > 0,
        lacks_kernels=timeline.gpu.missing_share > MOST_MISSING,
        has_shapes=False,
        has_patterns=False,
        is_compiled=any(operator.is_compiled for operator in work.operators.values()),
        is_capture=is_capture,
    )


def _totals(events: Events, work: Work, in_steps: Array) -> dict[tuple[str, str, str, str, bool], Array]:
    """Calls and seconds, by `_KEYS`."""
    alike = (events.kind[work.rows] * len(PHASES) + work.phase) * 2 + in_steps
    _, first, group = np.unique(alike, return_index=True, return_inverse=True)
    sums = np.stack([np.bincount(group), np.bincount(group, (work.end - work.start) / 1e9)], axis=1)
    paths = {operator.path for operator in work.operators.values()}
    totals: dict[tuple[str, str, str, str, bool], Array] = {}
    for place, own_sums in zip(first.tolist(), sums, strict=True):
        code = int(events.kind[work.rows[place]])
        operator, phase = work.operators[code], PHASES[work.phase[place]]
        module = "" if phase == "optimizer" else module_of(operator.path, paths)
        kind = kind_of_work(operator, events.kinds[code].name)
        if work.is_transfer[place]:
            kind = "transfer"
        elif phase == "optimizer":
            kind = "optimizer"
        key = (operator.name, kind, phase, module, bool(in_steps[place]))
        totals[key] = totals.get(key, 0) + own_sums
    return totals
