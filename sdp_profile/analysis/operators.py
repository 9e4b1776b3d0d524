"""One rank's operators and modules in a step, and its FLOPs, from a capture or another trace of the profiler."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sdp_profile.analysis.grid import Grid
from sdp_profile.model.operators import ARITHMETIC_KINDS, OperatorProfile
from sdp_profile.model.run import Run

_SUMS = ["calls", "time_s", "least_s", "flops", "bytes", "fusable_s", "fusable_calls"]
_IN_MODEL = ("forward", "backward")
# Of the time in arithmetic. With more of it uncounted, a total would mislead.
_MOST_MISSED = 0.25
_CLOCK_SLACK_NS = 10**9  # the profiler starts within the first step that it sees


@dataclass(frozen=True, eq=False)
class Operators:
    profile: OperatorProfile
    model_scale: float = 1.0  # the work of the job's mean step, against that of a profiled one
    is_timed: bool = True  # not where the trace lacks a GPU's kernels
    most_in_model_s: float = np.inf  # for a capture on a CPU: what the job's own steps have room for

    @property
    def is_per_step(self) -> bool:
        """Otherwise the trace has no steps, and the figures are for all of it."""
        return bool(self.profile.steps)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The profile's columns, for one step."""
        rows = pd.DataFrame(self.profile.columns)
        if self.is_per_step:
            rows = rows[rows["in_steps"]].copy()
            rows[_SUMS] /= len(self.profile.steps)
        in_model = rows["phase"].isin(_IN_MODEL)
        rows.loc[in_model, ["time_s", "least_s", "flops", "bytes", "fusable_s"]] *= self.model_scale
        undisturbed = _undisturbed_share(rows[in_model], self.most_in_model_s)
        for column in ("time_s", "fusable_s"):
            rows.loc[in_model, column] *= undisturbed
        return rows

    @cached_property
    def computing(self) -> pd.DataFrame:
        """Without a GPU's transfers, so that the times add up to the time for which kernels ran."""
        return self.rows[self.rows["kind"] != "transfer"]

    @cached_property
    def in_model(self) -> pd.DataFrame:
        return self.computing[self.computing["phase"].isin(_IN_MODEL)]

    @property
    def time_s(self) -> float:
        return float(self.computing["time_s"].sum())

    @cached_property
    def flops(self) -> float | None:
        """The model's, without recomputation."""
        rows = self.in_model
        if not self.is_per_step or self.missed_share > _MOST_MISSED:
            return None
        return float(rows.loc[~rows["recomputed"], "flops"].sum()) or None

    @property
    def recomputed_flops(self) -> float | None:
        if self.flops is None:
            return None
        return float(self.in_model.loc[self.in_model["recomputed"], "flops"].sum())

    @property
    def uncounted_share(self) -> float:
        """Of the operators' time: in those that have no FLOPs, such as element-wise ones."""
        return self.share(self.computing.loc[~(self.computing["flops"] > 0), "time_s"].sum())

    @cached_property
    def missed_share(self) -> float:
        """Of the time in products, attention, convolutions and recurrent layers: where FLOPs could not be counted."""
        rows = self.in_model
        missed_s = rows.loc[rows["flops"].isna(), "time_s"].sum()
        arithmetic_s = missed_s + rows.loc[rows["flops"] > 0, "time_s"].sum()
        return float(missed_s / arithmetic_s) if missed_s else 0.0

    @property
    def main_type(self) -> str | None:
        """The one in which most FLOPs are done."""
        flops = self.in_model.groupby("dtype")["flops"].sum()
        return str(flops.idxmax()) if flops.any() else None

    @property
    def module_share(self) -> float:
        """Of forward and backward: the time that is charged to a module."""
        total_s = self.in_model["time_s"].sum()
        return float(self.by_module["time_s"].sum() / total_s) if total_s else 0.0

    def share(self, seconds: float) -> float:
        return float(seconds / self.time_s) if self.time_s else np.nan

    @cached_property
    def by_operator(self) -> pd.DataFrame:
        """By name and shapes, longest first. Its type and kind are those with most of its time."""
        rows = self.computing.sort_values("time_s", ascending=False, kind="stable")
        groups = rows.groupby(["name", "shapes"], sort=False)
        totals = groups[["calls", "time_s", "flops", "bytes"]].sum(min_count=1).join(groups[["dtype", "kind"]].first())
        return totals.reset_index().sort_values("time_s", ascending=False, kind="stable")

    @cached_property
    def by_module(self) -> pd.DataFrame:
        """Each one's own time, longest first."""
        rows = self.in_model[self.in_model["module"] != ""]
        phases = {f"{phase}_s": rows["time_s"] * (rows["phase"] == phase) for phase in _IN_MODEL}
        totals = rows[["module", "time_s"]].assign(**phases).groupby("module").sum()
        return totals.sort_values("time_s", ascending=False, kind="stable")

    @cached_property
    def by_kind(self) -> pd.Series:
        """Seconds, longest first."""
        kinds = self.rows["kind"].replace("transfer", "copy")
        return self.rows.groupby(kinds)["time_s"].sum().sort_values(ascending=False)

    @property
    def arithmetic(self) -> pd.DataFrame:
        return self.in_model[self.in_model["kind"].isin(ARITHMETIC_KINDS) & (self.in_model["flops"] != 0)]


def _undisturbed_share(rows: pd.DataFrame, most_s: float) -> pd.Series | float:
    """Of each row's time.

    The profiler's records fragment the heap, so some calls with large results fault in new pages, and take many times
    as long as others like them. Time for which the job's own steps have no room is taken from such calls.
    """
    excess_s, uneven_s = rows["time_s"].sum() - most_s, rows["time_s"] - rows["least_s"]
    if excess_s <= 0 or uneven_s.sum() <= 0:
        return 1.0
    removed_s = uneven_s * min(excess_s / uneven_s.sum(), 1.0)
    return (1 - removed_s / rows["time_s"]).fillna(1.0)


def operators_by_rank(run: Run, grid: Grid | None) -> dict[int, Operators]:
    """Of a rank's several traces, the latest of those that show most."""
    ordered = sorted(run.profiles, key=lambda one: (one.rank, bool(one.steps), one.has_shapes, one.start_ns))
    chosen = {profile.rank: profile for profile in ordered}
    return {
        rank: Operators(
            profile, _model_scale(run, grid, profile), _is_timed(run, profile), _most_in_model_s(grid, profile)
        )
        for rank, profile in chosen.items()
    }


def _is_timed(run: Run, profile: OperatorProfile) -> bool:
    return not profile.lacks_kernels and (profile.on_gpu or run.facts.device == "cpu")


def _most_in_model_s(grid: Grid | None, profile: OperatorProfile) -> float:
    if grid is None or profile.rank not in grid.ranks:
        return np.inf
    if profile.on_gpu or not (profile.is_capture and profile.has_shapes):
        return np.inf
    in_model_s = grid.sum_of(f"{grid.phase_of_forward}_s", "backward_s")
    return grid.mean(in_model_s[:, grid.positions([profile.rank])])


def _model_scale(run: Run, grid: Grid | None, profile: OperatorProfile) -> float:
    if grid is None or not run.facts.torch or profile.rank not in grid.ranks or not profile.steps:
        return 1.0
    column = grid.positions([profile.rank])
    if not profile.is_capture:  # the job may call its profiler's `step()` after each micro-batch
        backwards = grid.median(grid.known("backwards")[:, column])
        return max(backwards, 1.0) if profile.backwards == len(profile.steps) else 1.0
    # Batches may differ in size.
    own = run.steps[(run.steps["rank"] == profile.rank) & (run.steps["start_ns"] >= profile.start_ns - _CLOCK_SLACK_NS)]
    captured = own[own["step"].isin(profile.steps)].drop_duplicates("step")
    for size in ("tokens", "batch_elements"):
        scale = grid.measured_mean(grid[size][:, column]) / captured[size].mean(skipna=False)
        if 0 < scale < np.inf:
            return float(scale)
    return 1.0


@dataclass(frozen=True)
class Difference:
    """An operator or a module in two profiles."""

    name: str
    first_s: float
    second_s: float

    @property
    def change_s(self) -> float:
        return self.second_s - self.first_s


def differences(first: pd.Series, second: pd.Series) -> list[Difference]:
    """Between seconds by name, the largest first. What one side lacks takes no time there."""
    both = pd.concat([first, second], axis=1).fillna(0.0)
    found = [Difference(str(name), float(one), float(other)) for name, one, other in both.itertuples()]
    return sorted(found, key=lambda difference: -abs(difference.change_s))


def seconds_by_name(operators: Operators) -> pd.Series:
    """Without shapes, which differ wherever the batches do."""
    return operators.computing.groupby("name")["time_s"].sum()
