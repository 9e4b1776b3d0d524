"""Horovod's timeline, which rank 0 writes: a lane for each tensor, with a tick as each rank has it ready."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdp_profile.model.facts import Facts
from sdp_profile.model.notices import Notice
from sdp_profile.model.run import Run, nodes_of, table
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.horovod import EXCHANGE
from sdp_profile.readers.intervals import Intervals
from sdp_profile.readers.notices import by_files
from sdp_profile.readers.reader import MOST_SPANS
from sdp_profile.readers.spans import Args, Spans
from sdp_profile.readers.tensors import DTYPE_BYTES, dtype_named, operation_named
from sdp_profile.text.wording import counted, rank_list

_TICK = "[0-9]{1,5}"
_METRIC_BYTES = 8  # one number, such as a loss that is averaged after the optimizer or in validation


@dataclass(frozen=True, eq=False)
class HorovodTimeline:
    source: str
    events: pd.DataFrame
    notices: list[Notice]


def read_timeline(name: str, spans: Spans) -> HorovodTimeline:
    events = pd.DataFrame(spans.lane_columns())
    events["dtype"] = np.array([dtype_named(str(args.dtype)) for args in spans.details], object)[spans.detail]
    events["bytes"] = np.array([_bytes(args) for args in spans.details])[spans.detail]
    # Debugger's copy gives ticks a duration of days.
    events["end_ns"] = events["end_ns"].where(~spans.named(f"^{_TICK}$"), events["start_ns"])
    return HorovodTimeline(name, events, spans.notices)


def assemble(timelines: Sequence[HorovodTimeline]) -> Run:
    events = pd.concat([timeline.events for timeline in timelines]).drop_duplicates(["kind", "name", "start_ns"])
    events = events.sort_values("start_ns", kind="stable", ignore_index=True)
    is_tick = events["name"].str.fullmatch(_TICK)
    ticks = events.loc[is_tick, ["kind", "start_ns"]].assign(rank=events.loc[is_tick, "name"].astype(int))
    world_size = int(ticks["rank"].max()) + 1 if len(ticks) else None
    exchanges = _exchanges(events)
    negotiated = _within(ticks, exchanges, "asked_ns", "agreed_ns")
    negotiated = negotiated[negotiated.groupby("exchange")["rank"].transform("nunique") > 1]
    # Once Horovod has cached a tensor it no longer negotiates it, and then only rank 0's view is left.
    cached = exchanges[~exchanges["exchange"].isin(negotiated["exchange"])]
    by_rank = _shows_ranks(exchanges, cached)
    ready = exchanges.assign(rank=0, start_ns=exchanges["ready_ns"])
    if by_rank:
        ready = pd.concat([negotiated, _alike_on_all_ranks(cached, negotiated)], ignore_index=True)
    collectives = ready[["rank", "step", "operation", "dtype", "bytes", "start_ns"]].assign(
        sequence=ready["exchange"],
        duration_s=(ready["end_ns"] - ready["start_ns"]) / 1e9,
        in_backward=ready["operation"] == "all_reduce",
        group_size=world_size or 0,
    )
    steps = _steps(ready, exchanges)
    if world_size is None:  # so there is no saying whether rank 0 had peers to wait for
        steps = steps.drop(columns="gradient_wait_s")

    file_notices = by_files((timeline.source, notice) for timeline in timelines for notice in timeline.notices)
    period = {"start_ns": events["start_ns"].min(), "end_ns": events["end_ns"].max(), "world_size": world_size or 1}
    count = steps["step"].nunique()
    ranks = table("ranks", [{"rank": rank, "steps": count, **period} for rank in sorted({0, *ticks["rank"]})])
    spans = events.loc[~is_tick, ["kind", "name", "start_ns", "bytes"]].iloc[:MOST_SPANS]
    backend = "horovod+nccl" if events["name"].str.startswith("NCCL").any() else "horovod"
    return Run(
        world_size=world_size,
        facts=Facts(backend=backend, phases_hidden=True),
        nodes=nodes_of(ranks),
        ranks=ranks,
        steps=table("steps", steps),
        collectives=table("collectives", collectives.reset_index(drop=True)),
        spans=table("spans", spans.assign(duration_s=(events["end_ns"] - events["start_ns"])[spans.index] / 1e9)),
        notices=(*file_notices, *_notices(steps, exchanges, cached, by_rank), *_unanswered(ticks, exchanges)),
    )


def _shows_ranks(exchanges: pd.DataFrame, cached: pd.DataFrame) -> bool:
    """Horovod negotiates a cached tensor again once it has stalled, so a few exchanges can hold most of the waiting."""
    if len(cached) * 2 < len(exchanges):
        return True

    def lasted_s(rows: pd.DataFrame) -> float:
        after_start_up = rows[rows["step"] > 0]
        return Intervals.of(after_start_up["asked_ns"], after_start_up["end_ns"]).seconds

    return lasted_s(cached) * 2 < lasted_s(exchanges)


def _alike_on_all_ranks(cached: pd.DataFrame, negotiated: pd.DataFrame) -> pd.DataFrame:
    return cached.assign(start_ns=cached["ready_ns"]).merge(negotiated[["rank"]].drop_duplicates(), how="cross")


def _bytes(args: Args) -> float:
    if args.shape is None:
        return math.nan
    elements = math.prod(map(float, re.findall("[0-9]{1,15}", str(args.shape))[:16]))
    return elements * DTYPE_BYTES.get(dtype_named(str(args.dtype)), math.nan)


def _exchanges(events: pd.DataFrame) -> pd.DataFrame:
    """One row each time that a tensor was exchanged: its negotiation, the operation that follows it, or both."""
    rows = events[events["name"].str.fullmatch(EXCHANGE)]
    negotiates = rows["name"].str.startswith("NEGOTIATE").astype(bool)
    begins = negotiates | ~negotiates.groupby(rows["kind"]).shift(fill_value=False)
    rows = rows.assign(turn=begins.groupby(rows["kind"]).cumsum())
    exchanges = rows.groupby(["kind", "turn"], as_index=False, sort=False).agg(
        name=("name", "first"),
        asked_ns=("start_ns", "first"),
        agreed_ns=("end_ns", "first"),
        end_ns=("end_ns", "last"),
        dtype=("dtype", "last"),
        bytes=("bytes", "last"),
    )
    exchanges["operation"] = exchanges.pop("name").map(operation_named)
    exchanges["exchange"] = np.arange(len(exchanges))
    exchanges["step"] = _rounds(exchanges)
    # The host hands a tensor over before the GPU has computed it.
    waits = events.assign(computed_ns=events["end_ns"]).loc[events["name"] == "WAIT_FOR_DATA"]
    waits = waits[["kind", "start_ns", "computed_ns"]]
    computed = _within(waits, exchanges, "asked_ns", "end_ns").groupby("exchange")["computed_ns"].max()
    exchanges["ready_ns"] = np.maximum(exchanges["asked_ns"], computed.reindex(exchanges.index, fill_value=0))
    return exchanges


def _rounds(exchanges: pd.DataFrame) -> Array:
    """A step ends where a gradient that it has already reduced comes again."""
    steps = np.zeros(len(exchanges), np.int64)
    seen: set[str] = set()
    for row, (tensor, operation) in enumerate(zip(exchanges["kind"], exchanges["operation"], strict=True)):
        if operation == "all_reduce":
            if tensor in seen:
                steps[row] = 1
                seen.clear()
            seen.add(tensor)
    return steps.cumsum()


def _within(rows: pd.DataFrame, exchanges: pd.DataFrame, since: str, until: str) -> pd.DataFrame:
    """The rows that fall in an exchange of their tensor, with its columns."""
    tensors = pd.Index(exchanges["kind"].unique())
    nearest = pd.merge_asof(
        pd.DataFrame({"tensor": tensors.get_indexer(rows["kind"]), "time": rows["start_ns"].to_numpy(np.int64)}),
        pd.DataFrame({"tensor": tensors.get_indexer(exchanges["kind"]), "time": exchanges[since].to_numpy(np.int64)})
        .reset_index(names="exchange"),
        on="time",
        by="tensor",
    )["exchange"]  # fmt: skip
    joined = rows.drop(columns="kind").assign(exchange=nearest.fillna(-1).to_numpy(np.int64)).merge(exchanges)
    return joined[joined["start_ns"] <= joined[until]]


def _steps(ready: pd.DataFrame, exchanges: pd.DataFrame) -> pd.DataFrame:
    """A rank works until its last gradient is ready, and then waits. The first round has no start."""
    sums = exchanges[exchanges["operation"] == "all_reduce"]
    gradients = sums[~(sums["bytes"] <= _METRIC_BYTES)]
    ends = sums.groupby("step")["end_ns"].max().cummax()
    rounds = gradients.groupby("step")["end_ns"].agg(["max", "size"])
    whole = rounds.index[(rounds.index > 0) & (rounds["size"] >= rounds["size"].quantile(0.5, "lower"))]
    ready = ready[ready["step"].isin(whole) & ready["exchange"].isin(gradients["exchange"])]
    last = ready.groupby(["rank", "step"], as_index=False)["start_ns"].max()
    start, end = ends[last["step"] - 1].to_numpy(), ends[last["step"]].to_numpy()
    done = np.clip(last["start_ns"].to_numpy(), start, end)
    wait_s = (np.clip(rounds["max"][last["step"]].to_numpy(), done, end) - done) / 1e9
    return last.assign(
        start_ns=start, step_s=(end - start) / 1e9, forward_s=(end - start) / 1e9 - wait_s, gradient_wait_s=wait_s
    )


def _notices(steps: pd.DataFrame, exchanges: pd.DataFrame, cached: pd.DataFrame, by_rank: bool) -> Iterator[Notice]:
    if steps.empty:
        found = counted(len(exchanges), "whole exchange")
        yield Notice("not_measured", f"the Horovod timeline has {found} and no whole step. Record for longer")
        return
    yield Notice("not_measured", "Horovod shows only when gradients are ready, so input wait counts as compute")
    if not by_rank:
        text = "it shows rank 0 alone, so waiting looks like communication. Set HOROVOD_CACHE_CAPACITY=0"
        yield Notice("missing_ranks", text)
    elif len(cached):
        text = (
            f"{len(cached):,} of {counted(len(exchanges), 'exchange')} show rank 0 alone, so waiting in those looks "
            "like communication. Set HOROVOD_CACHE_CAPACITY=0"
        )
        yield Notice("assumption", text)


def _unanswered(ticks: pd.DataFrame, exchanges: pd.DataFrame) -> Iterator[Notice]:
    """Ticks after a tensor's last exchange: the timeline ends within its negotiation."""
    last_ns = exchanges.groupby("kind")["agreed_ns"].max().reindex(ticks["kind"], fill_value=0).to_numpy()
    waiting = ticks[ticks["start_ns"] > last_ns]
    if waiting.empty:
        return
    tensor = waiting["kind"].iloc[0]
    if absent := set(range(ticks["rank"].max() + 1)) - set(waiting.loc[waiting["kind"] == tensor, "rank"]):
        text = f"the timeline ends while {tensor} waits for {rank_list(absent)}. If the job hung, look there"
        yield Notice("interrupted", text)
