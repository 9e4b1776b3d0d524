"""System samples, as series that line up."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from sdp_profile.analysis.grid import Grid, Matrix
from sdp_profile.model.run import Run, end_ns, stack
from sdp_profile.readers.intervals import Intervals

GROWTH_SAMPLES = 4  # one for each quarter
_SHARP_FALL = 0.7  # of the sample before
_LONE_SAMPLE_NS = 10**9  # for how long a single sample is taken to hold
_LONG_VALIDATION_S = 1.0  # it then spans several samples


def while_training(run: Run, grid: Grid | None) -> pd.DataFrame:
    """The counters from the first steady step to the last, by each node's own clock. All of them without steps."""
    if grid is None or run.counters.empty:
        return run.counters
    periods = training_periods(run, grid)
    node = run.counters["node"].astype("category")
    names = node.cat.categories
    # A node that no rank names, such as that of an imported log, goes by the whole job's period.
    first = periods["first_ns"].reindex(names, fill_value=periods["first_ns"].min())
    last = periods["last_ns"].reindex(names, fill_value=periods["last_ns"].max())
    time_ns, codes = run.counters["time_ns"].to_numpy(), node.cat.codes.to_numpy()
    return run.counters[(time_ns >= first.to_numpy()[codes]) & (time_ns <= last.to_numpy()[codes])]


def outside_validation(run: Run, counters: pd.DataFrame) -> pd.DataFrame:
    """Without the samples from steps that validated for long."""
    steps = run.steps[run.steps["validation_s"] > _LONG_VALIDATION_S]
    validation_ns = (steps["validation_s"].to_numpy(float) * 1e9).astype(np.int64)
    periods = Intervals.of(steps["start_ns"].to_numpy(), np.asarray(end_ns(steps, "step_s")) + validation_ns)
    return counters[~periods.holds(counters["time_ns"].to_numpy())]


def training_periods(run: Run, grid: Grid) -> pd.DataFrame:
    """For each node, `first_ns` and `last_ns` of the steady steps."""
    is_edge = run.steps["step"].isin(grid.index["step"].iloc[[0, -1]])
    steps = run.steps.loc[is_edge, ["attempt", "rank", "step", "start_ns", "step_s"]]
    steps = steps.merge(grid.index[["attempt", "step"]]).merge(run.ranks[["attempt", "rank", "node"]])
    steps = steps.assign(end_ns=end_ns(steps, "step_s"))
    return steps.groupby("node").agg(first_ns=("start_ns", "min"), last_ns=("end_ns", "max"))


@dataclass(frozen=True, slots=True)
class Readings:
    """One counter of one device, in the order of time. A large job has thousands, too many to make a Series of each."""

    time_ns: Matrix
    values: Matrix

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> "Readings":
        return Readings(self.time_ns[part], self.values[part])

    def during(self, other: "Readings") -> "Readings":
        first = self.time_ns.searchsorted(other.time_ns[0])
        return self[first : self.time_ns.searchsorted(other.time_ns[-1], side="right")]

    def to_series(self) -> pd.Series:
        return pd.Series(self.values, pd.Index(self.time_ns, name="time_ns"), name="value")


def readings(counters: pd.DataFrame, name: str) -> dict[tuple[str, int], Readings]:
    """One counter, for each node and device."""
    rows = counters if counters.empty else counters[counters["name"] == name]
    if rows.empty:
        return {}
    node, nodes = pd.factorize(rows["node"])
    time_ns, device = rows["time_ns"].to_numpy(), rows["device"].to_numpy()
    order = np.lexsort((time_ns, device, node))
    node, device = node[order], device[order]
    whole = Readings(time_ns[order], rows["value"].to_numpy(float)[order])
    starts = np.flatnonzero((np.diff(node, prepend=-1) != 0) | (np.diff(device, prepend=-1) != 0))
    keys = zip(np.asarray(nodes, str)[node[starts]].tolist(), device[starts].tolist(), strict=True)
    edges = pairwise([*starts.tolist(), len(whole)])
    return {key: whole[start:end] for key, (start, end) in sorted(zip(keys, edges, strict=True))}


def series(counters: pd.DataFrame, name: str) -> dict[tuple[str, int], pd.Series]:
    """As `readings`, indexed by time."""
    return {device: own.to_series() for device, own in readings(counters, name).items()}


def quantiles(values: Matrix, shares: float | Sequence[float] | Matrix) -> Any:
    """As numpy gives them, in a fifth of the time where the values are few. NaN if there are none."""
    if not len(values):
        return np.multiply(shares, np.nan)
    return np.interp(np.multiply(shares, len(values) - 1), np.arange(len(values)), np.sort(values))


def gpu_memory_filled(counters: pd.DataFrame) -> dict[tuple[str, int], Readings]:
    """Percent, for each GPU whose used and total memory were both sampled."""
    totals = readings(counters, "gpu_memory_total_bytes")
    return {
        gpu: Readings(used.time_ns, 100 * used.values / total_bytes)
        for gpu, used in readings(counters, "gpu_memory_used_bytes").items()
        if gpu in totals and (total_bytes := totals[gpu].values.max()) > 0
    }


def steady_growth(values: pd.Series | Readings, least: float, per: float = 1e9) -> float:
    """Growth in `per` of the index, which is a second, if the series rises in each quarter and by `least` in all.

    Otherwise 0.
    """
    if len(values) < GROWTH_SAMPLES:
        return 0.0
    starts = [round(len(values) * quarter / GROWTH_SAMPLES) for quarter in range(GROWTH_SAMPLES)]
    # Minima, so that memory which each epoch or step gives back does not count.
    levels = np.fmin.reduceat(np.asarray(values.values), starts)
    if levels[-1] - levels[0] < least:
        return 0.0
    index = values.time_ns if isinstance(values, Readings) else values.index.to_numpy()
    rises, lengths = np.diff(levels), np.maximum(np.diff(index[starts]) / per, 1e-9)
    rate = float(rises.sum() / lengths.sum())
    if (rises / lengths).min() < rate / 3:
        return 0.0
    return rate


def longest_rise(counter: Readings) -> Readings:
    """The longest stretch in which it never falls sharply."""
    falls = np.flatnonzero(counter.values[1:] < _SHARP_FALL * counter.values[:-1]) + 1
    start, end = max(pairwise([0, *falls.tolist(), len(counter)]), key=lambda edges: edges[1] - edges[0])
    return counter[start:end]


def beside_gpus(counters: pd.DataFrame, name: str) -> pd.DataFrame:
    """A row for each GPU sample, with `node`, `gpu_percent` and the host counter `name` nearest in time."""
    host = readings(counters, name)
    parts = []
    for (node, _), gpu in readings(counters, "gpu_percent").items():
        if (node, -1) in host:
            nearest = _nearest(host[node, -1], gpu.time_ns)
            parts.append({"node": np.full(len(gpu), node, object), "gpu_percent": gpu.values, name: nearest})
    return pd.DataFrame(stack(parts), columns=["node", "gpu_percent", name]).dropna()


def windows(counter: Readings, length: int) -> list[Readings]:
    """Consecutive windows of at least `length` samples. Fewer samples are one window."""
    count = max(len(counter) // length, 1)
    return [counter[len(counter) * number // count : len(counter) * (number + 1) // count] for number in range(count)]


def mean_by_node(counters: pd.DataFrame, name: str) -> pd.Series:
    return counters[counters["name"] == name].groupby("node", observed=True)["value"].mean().astype(float)


def _nearest(counter: Readings, times_ns: Matrix) -> Matrix:
    """For each time, the value nearest to it. NaN if that is further away than samples usually are apart."""
    own_ns = counter.time_ns
    gap_ns = quantiles(np.diff(own_ns), 0.5) if len(own_ns) > 1 else _LONE_SAMPLE_NS
    midpoints_ns = own_ns[:-1] + np.diff(own_ns) // 2
    nearest = np.searchsorted(midpoints_ns, times_ns, side="right")
    return np.where(np.abs(own_ns[nearest] - times_ns) <= gap_ns, counter.values[nearest], np.nan)
