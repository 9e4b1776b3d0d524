"""Debugger's timelines of PyTorch, TensorFlow and SMDDP. A `pid` there is a lane, and a worker writes many files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdp_profile.model.facts import Facts, LoaderFacts, merged
from sdp_profile.model.notices import Notice
from sdp_profile.model.run import Run, nodes_of, table
from sdp_profile.readers.intervals import Intervals, first_at_or_after, last_at_or_before
from sdp_profile.readers.notices import by_files, missing_ranks
from sdp_profile.readers.reader import MOST_SPANS
from sdp_profile.readers.spans import Spans, whole_number
from sdp_profile.readers.tensors import operation_named

TRAIN, EVAL = "Step:ModeKeys.TRAIN", "Step:ModeKeys.EVAL"
# Where two lanes claim a moment, the earlier one has it. Debugger writes the first three; our export adds the rest.
LANES = {
    "input_s": "DataLoaderIter",
    "forward_s": "Forward",
    "backward_s": "Backward(post-forward)",
    "gradient_wait_s": "GradientWait",
    "collective_wait_s": "CollectiveWait",
    "optimizer_s": "Optimizer",
    "checkpoint_s": "Checkpoint",
    "gc_s": "GarbageCollection",
}
_FILE_NAME = re.compile(r"\d+_([0-9]{1,9})(?:-([^_]+))?_")
_LEAST_PID = 4096  # a number this large in a file's name is taken for a pid, and not for a rank
_TENSORFLOW_INPUT = "IteratorGetNextOp::DoCompute"  # the step's own wait; `dataset::GetNext` runs in the background


@dataclass(frozen=True, eq=False)
class WorkerTimeline:
    source: str
    worker: tuple[str, int]  # its node, and its rank or else its pid
    is_pid: bool
    events: pd.DataFrame
    facts: Facts
    notices: list[Notice]


def read_timeline(name: str, spans: Spans) -> WorkerTimeline:
    parts = _FILE_NAME.match(name.rpartition("/")[2])
    number, node = 0, "algo-1"
    if parts:
        number, node = int(parts[1]), parts[2] or node
    events = pd.DataFrame(spans.lane_columns())
    details = [(whole_number(args.step_num), whole_number(args.bytes_fetched)) for args in spans.details]
    events[["step", "bytes"]] = np.array(details, float)[spans.detail]
    events["is_smddp"] = "smdataparallel" in name.rpartition("/")[2]
    workers = [count for args in spans.details if (count := whole_number(args.num_workers)) is not None]
    facts = Facts(loader=LoaderFacts(num_workers=workers[0]) if workers else None)
    # A job that is not distributed puts its pid where the rank would be.
    is_pid = number >= _LEAST_PID or any(whole_number(args.pid) == number > 0 for args in spans.details)
    return WorkerTimeline(name, (node, number), is_pid, events, facts, spans.notices)


def assemble(timelines: Sequence[WorkerTimeline]) -> Run:
    rank_of, rank_notices = _assign_ranks(timelines)
    world_size = max(rank_of.values()) + 1
    notices = list(by_files((timeline.source, notice) for timeline in timelines for notice in timeline.notices))
    notices += rank_notices
    steps, collectives, spans, ranks = [], [], [], []
    for worker, rank in sorted(rank_of.items(), key=lambda item: item[1]):
        events = pd.concat([timeline.events for timeline in timelines if timeline.worker == worker])
        events = events.sort_values("start_ns", kind="stable", ignore_index=True)
        own = _steps(events, alone=world_size == 1)
        position = np.searchsorted(own["start_ns"], events["start_ns"], "right")
        events = events.assign(rank=rank, step=np.append(-1, own["step"])[position])
        events["duration_s"] = (events["end_ns"] - events["start_ns"]) / 1e9
        steps.append(own.assign(rank=rank))
        final = events[(events["kind"] == EVAL) & (events["start_ns"] > own["start_ns"].max())]
        facts = Facts(final_validation_s=float(final["duration_s"].sum()))
        collectives.append(_collectives(events[events["is_smddp"]], world_size))
        shown = events[~events["kind"].isin([TRAIN, *LANES.values()]) & ~events["is_smddp"]]
        spans.append(shown.drop(columns=["end_ns", "is_smddp"]).iloc[: MOST_SPANS // len(rank_of)])
        period = {"start_ns": events["start_ns"].min(), "end_ns": events["end_ns"].max()}
        ranks.append({"rank": rank, "node": worker[0], "host": worker[0], "steps": len(own), "facts": facts, **period})
    all_steps = table("steps", pd.concat(steps, ignore_index=True))
    rank_table = table("ranks", ranks).assign(world_size=world_size)
    return Run(
        world_size=world_size,
        facts=merged(timeline.facts for timeline in timelines),
        nodes=nodes_of(rank_table),
        ranks=rank_table,
        steps=all_steps,
        collectives=table("collectives", pd.concat(collectives, ignore_index=True)),
        spans=table("spans", pd.concat(spans, ignore_index=True)),
        notices=(*notices, *_not_shown(all_steps, world_size), *missing_ranks(world_size, rank_of.values())),
    )


def _assign_ranks(timelines: Sequence[WorkerTimeline]) -> tuple[dict[tuple[str, int], int], list[Notice]]:
    workers = sorted({timeline.worker for timeline in timelines})
    numbers = {number for _, number in workers}
    has_pids = any(timeline.is_pid for timeline in timelines)
    if not has_pids and len(numbers) == len(workers):
        return {worker: worker[1] for worker in workers}, []
    in_order = {worker: rank for rank, worker in enumerate(workers)}
    if len(workers) == 1:
        return in_order, []
    return in_order, [Notice("assumption", "Debugger's file names give no ranks, so workers were numbered in order")]


def _not_shown(steps: pd.DataFrame, world_size: int) -> Iterator[Notice]:
    if steps.empty:
        return
    if steps["backward_s"].isna().all():
        text = "the timelines do not divide a step, so all of it but input wait counts as compute"
        yield Notice("not_measured", text)
    if world_size > 1 and steps["gradient_wait_s"].isna().all():
        text = "the timelines do not show waiting in collectives, so communication is not measured"
        yield Notice("not_measured", text)


def _steps(events: pd.DataFrame, alone: bool) -> pd.DataFrame:
    """From start to start, because Debugger's own span of a step leaves out the loader and the optimizer."""

    def intervals(rows: pd.Series) -> Intervals:
        return Intervals.of(events.loc[rows, "start_ns"], events.loc[rows, "end_ns"])

    lane = events["kind"]
    marks = events[lane == (TRAIN if (lane == TRAIN).any() else "Step:ModeKeys.GLOBAL")].drop_duplicates("start_ns")
    start, own_end = marks["start_ns"].to_numpy(), marks["end_ns"].to_numpy()
    usual_gap = max(int(np.median(start[1:] - own_end[:-1])), 0) if len(start) > 1 else 0
    numbers = marks["step"].to_numpy()
    numbered = bool((np.diff(numbers) > 0).all() and (numbers < 2**31).all())
    # Debugger can profile a job in windows, between which step numbers jump.
    followed = np.append(np.diff(numbers) == 1 if numbered else np.ones(len(start) - 1, bool), False)[: len(start)]
    end = np.where(followed, np.roll(start, -1), own_end + usual_gap)
    evaluating = intervals(lane.isin([EVAL, "Step:ModeKeys.PREDICT"]))
    first, last = first_at_or_after(evaluating.start, start), last_at_or_before(evaluating.end, end)
    taken = Intervals.of(first, last)
    columns = {"validation_s": taken.seconds_within(start, end)}
    for column, name in LANES.items():
        phase = intervals((lane == name) | ((events["name"] == _TENSORFLOW_INPUT) & (column == "input_s")))
        if column == "forward_s" and not len(phase):
            phase = Intervals.of(start, own_end)
        if len(phase) or (lane == name).any() or (alone and column.endswith("wait_s")):
            columns[column] = (phase - taken).seconds_within(start, end)
            taken |= phase
    return pd.DataFrame(columns).assign(
        step=numbers.astype(np.int64) if numbered else np.arange(len(start)),
        start_ns=start,
        step_s=(end - start) / 1e9 - columns["validation_s"],
    )


def _collectives(events: pd.DataFrame, world_size: int) -> pd.DataFrame:
    """SMDDP's event names are not documented, so any that names a collective counts."""
    operation = [operation_named(f"{name} {lane}") for name, lane in zip(events["name"], events["kind"], strict=True)]
    events = events.assign(operation=pd.Series(operation, events.index, object))
    events = events[(events["operation"] != "other") & (events["step"] >= 0)]
    bucket = events["kind"].astype(str).str.extract(r"^bucket ([0-9]{1,4})$")[0].fillna("-1").astype(int)
    return events[["rank", "step", "operation", "bytes", "start_ns", "duration_s"]].assign(
        sequence=events.groupby("step").cumcount(), bucket=bucket, in_backward=True, group_size=world_size
    )
