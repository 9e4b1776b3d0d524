"""Cuts the trace of a script that trained several models in turn, so that each looks like a process of its own."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from sdp_profile.model.facts import Facts
from sdp_profile.readers.trace_file import TraceFile, process_of

_LEAST_STEPS = 10  # where no training has so many, each is one turn of a loop, and too short for a report


def trainings_of(file: TraceFile) -> list[TraceFile]:
    """In their order. A trace with one training is returned as it is."""
    starts = [start for start in process_of(file).facts.training_starts if start[0] < file.step_count]
    lengths = np.diff([0, *(step for step, _ in starts), file.step_count])
    if not starts or lengths.max() < _LEAST_STEPS:
        return [file]
    firsts = [(0, int(process_of(file).header["monotonic_ns"])), *starts]
    return [_training(file, first, following) for first, following in zip(firsts, [*starts, None], strict=True)]


def _training(file: TraceFile, first: tuple[int, int], following: tuple[int, int] | None) -> TraceFile:
    """Each edge is a step, and its start on the process's own clock."""
    whole = process_of(file)
    first_step, first_ns = first
    stop_step, stop_ns = following or (math.inf, math.inf)
    part = copy.copy(file)
    part.derived = {}
    part.tables = {}
    for name, rows in file.tables.items():
        part.tables[name] = own = rows.compress((rows["step"] >= first_step) & (rows["step"] < stop_step))
        own["step"] -= first_step
    part.step_count = int(min(file.step_count, stop_step)) - first_step
    part.step_rows = part.step_count - _missing(part.tables["steps"]["step"])

    part.process = process = whole.since(first_ns + whole.to_wall_ns)
    process.notes = [
        _renumbered(note, first_step)
        for note in whole.notes
        if note["kind"] == "stack" or _is_within(note, first_step, stop_step, first_ns, stop_ns)
    ]
    process.facts = whole.facts_until(stop_ns)
    if first_step:
        process.facts = _without_earlier(process.facts, whole.facts_until(first_ns))
    if following is not None:
        part.stepped_until_ns = process.end_ns = following[1] + whole.to_wall_ns
        part.unread_bytes = 0
        process.closing = {"kind": "close", "time_ns": following[1], "step": part.step_count}
        process.notes.append(process.closing)
    return part


def _missing(steps: Any) -> int:
    """Between the first and the last that are there."""
    return int(np.ptp(steps)) + 1 - len(steps) if len(steps) else 0


def _is_within(note: dict[str, Any], first_step: int, stop_step: float, first_ns: int, stop_ns: float) -> bool:
    """A note may be written well after the step that it is about."""
    if note.get("step") is not None:
        return bool(first_step <= note["step"] < stop_step)
    return bool(first_ns <= note["time_ns"] < stop_ns)


def _renumbered(note: dict[str, Any], first_step: int) -> dict[str, Any]:
    if note.get("step") is None:
        return note
    return note | {"step": note["step"] - first_step}


def _without_earlier(facts: Facts, earlier: Facts) -> Facts:
    """The recorder lists all models and optimizers that are alive, the newest last."""
    models = tuple(model for model in facts.models if model not in earlier.models)
    optimizers = tuple(optimizer for optimizer in facts.optimizers if optimizer not in earlier.optimizers)
    return replace(
        facts,
        models=models or facts.models[-1:],
        optimizers=optimizers or facts.optimizers[-1:],
        age_s=0.0,
        initial_idle_s=None,
        first_pass_batches=None,
    )
