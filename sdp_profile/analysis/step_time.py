"""How long steps take, and where that time goes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdp_profile.analysis.grid import CATEGORIES, Grid, Matrix
from sdp_profile.analysis.inference import infers_in_every_step
from sdp_profile.analysis.pauses import total_s, validation_passes
from sdp_profile.analysis.warmup import first_steady_step, is_steady
from sdp_profile.model.run import Run, step_weights
from sdp_profile.text.wording import measured


@dataclass(frozen=True)
class StepTime:
    mean: float
    p50: float
    p95: float


def step_series(grid: Grid) -> Matrix:
    """The job's time for each step: the mean over ranks, which finish a step together."""
    series: Matrix = grid["step_s"].mean(axis=1, dtype=np.float64)
    return series


def step_time(grid: Grid) -> StepTime:
    series = step_series(grid)
    return StepTime(grid.mean(series), grid.quantile(series, 0.5), grid.quantile(series, 0.95))


def step_history(run: Run, grid: Grid) -> pd.Series:
    """The time of every steady step in order, by attempt and step, for judging how the time varies.

    The steps that thinning left out of the grid have the time of the one rank that keeps them all.
    """
    key = ["attempt", "step"]
    in_grid = pd.Series(step_series(grid), pd.MultiIndex.from_frame(grid.index[key]))
    analysed = is_steady(run) & run.steps["attempt"].isin(grid.index["attempt"].unique())
    left_out = run.steps[analysed & (step_weights(run.steps) == 0)].drop_duplicates(key).set_index(key)
    if left_out.empty:
        return in_grid
    left_out_s = left_out["step_s"].astype(float)
    if infers_in_every_step(run):
        left_out_s += left_out["validation_s"]
    else:
        # As in the grid, waiting for a peer to finish validating is no part of the step.
        waited_s = left_out[["gradient_wait_s", "collective_wait_s"]].sum(axis=1)
        validated = left_out["validation_s"] > 0
        usual_wait_s = waited_s.where(~validated).median()
        left_out_s -= (waited_s - usual_wait_s).clip(lower=0).where(validated).fillna(0)
    return pd.concat([in_grid, left_out_s]).sort_index()


def seconds_by_rank(grid: Grid) -> pd.DataFrame:
    """Mean seconds a step in each category, indexed by rank."""
    seconds = pd.DataFrame(np.nan, index=pd.Index(grid.ranks, name="rank"), columns=list(grid.categories))
    for name, times in grid.categories.items():
        if times is not None:
            seconds[name] = grid.rank_means(times)
    return seconds


def breakdown(grid: Grid) -> dict[str, float | None]:
    seconds = seconds_by_rank(grid).mean()
    if not seconds.sum():
        return dict.fromkeys(CATEGORIES)
    return {name: measured(seconds[name] / seconds.sum()) for name in grid.categories}


def step_count(run: Run) -> int | None:
    """Optimizer iterations over all attempts. Under `join` ranks differ, and the longest counts."""
    if run.steps.empty and not run.facts.framework_release:
        return None
    return int(run.ranks.groupby("attempt")["steps"].max().sum())


def global_batch(grid: Grid, unit: str = "samples") -> float | None:
    """Samples or tokens a step over all ranks. Ranks without a trace are taken to be like the others."""
    if not grid.has(unit):
        return None
    if grid.ranks_a_batch > 1:  # whether one of them loads it or all do
        return grid.measured_mean(grid[unit]) * grid.world_size / grid.ranks_a_batch
    # A rank that has a loader and takes nothing from it is fed by another, which has counted its samples.
    fed = np.isnan(grid[unit]).all(axis=0) & ~np.isnan(grid["input_s"]).all(axis=0)
    return grid.measured_mean(grid[unit]) * float(1 - fed.mean()) * grid.world_size


def warmup(run: Run) -> tuple[int, float]:
    """The number of warm-up steps, and their total seconds."""
    first = run.steps["attempt"].map(first_steady_step(run))
    times = run.steps[run.steps["step"] < first].groupby(["attempt", "step"])["step_s"].mean()
    return len(times), float(times.sum())


def validation_s(run: Run) -> float | None:
    """Total seconds in validation passes, on the rank that took longest over each."""
    if run.steps["validation_s"].isna().all():
        return None
    return total_s(validation_passes(run))


def steps_per_epoch(run: Run) -> float | None:
    """From the whole epochs that were seen, or else from the sampler's length."""
    if run.steps.empty:
        return None
    own = run.steps[run.steps["attempt"] == run.steps["attempt"].iloc[0]]
    own = own[own["rank"] == own["rank"].value_counts(sort=False).idxmax()]
    starts = own[own["epoch"] >= 0].groupby("epoch")["step"].min()
    starts = starts[(starts == 0) | (starts - 1).isin(own["step"])]  # a window of steps can open inside an epoch
    if len(starts) > 1:
        epochs_between = starts.index.to_series().diff()
        return float((starts.diff() / epochs_between).median())
    loader = run.facts.loader
    if loader is None or not loader.samples_per_epoch or own["samples"].isna().all():
        return None
    return float(np.ceil(loader.samples_per_epoch / own["samples"].median()))


def compute_phases_s(grid: Grid | None) -> dict[str, float | None]:
    """Mean seconds a step in each part of compute."""
    seconds: dict[str, float | None] = dict.fromkeys(("forward", "backward", "optimizer"))
    if grid is None or grid.is_fused:
        return seconds
    for phase in seconds:
        if grid.has(f"{phase}_s"):
            seconds[phase] = grid.phase_means_s[phase]
    return seconds
