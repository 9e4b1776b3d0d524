"""The steady steps of all ranks side by side, where waiting for a peer can be told from transfer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sdp_profile.analysis.corrections import count_excess_as_compilation, relabel_other
from sdp_profile.analysis.inference import infers_in_every_step
from sdp_profile.analysis.layout import waits_inside_compute
from sdp_profile.analysis.samples import steady_samples
from sdp_profile.analysis.untimed_waits import estimate_untimed_waits
from sdp_profile.analysis.warmup import is_steady
from sdp_profile.analysis.weights import Matrix as Matrix
from sdp_profile.analysis.weights import WeightedSteps
from sdp_profile.model.run import PHASE_COLUMNS, Run, end_ns, step_keys, step_weights

# The categories of the breakdown. A pipeline also has "bubble".
CATEGORIES = ("compute", "input", "communication", "peer_wait", "checkpoint", "gc", "other")
_WAITS = ("gradient_wait_s", "collective_wait_s")
_INDEX = ["attempt", "step", "epoch", "start_ns"]
_NOT_MEASUREMENTS = (*_INDEX, "rank", "in_sample", "weight")


@dataclass(frozen=True, eq=False)
class Grid(WeightedSteps):
    """`grid["input_s"]` is a matrix of steps by ranks. It has the columns of `Run.steps`, and `other_s`.

    In a large job the rows are a sample, so take figures over steps with `grid.mean`, `grid.count` and their like.
    `len(grid)` counts rows, and `grid.step_count` the steps that they stand for.
    """

    index: pd.DataFrame  # attempt, step, epoch and start_ns of each row
    ranks: NDArray[np.int64]
    world_size: int
    columns: dict[str, Matrix]
    samples: pd.DataFrame  # of stacks: see `steady_samples`
    lockstep: bool = False  # ranks meet before forward, and again at every layer, as those of a sharded model do
    stages: Matrix | None = None  # each rank's place in its pipeline
    pipelined: bool = False  # ranks wait for each other in turn, so the shortest wait is not transfer
    ranks_a_batch: int = 1  # so many share one copy of the model, and with it their samples
    # For each step, where ranks wait at so many moments that only a replay can say what for.
    exposed_transfer_s: Matrix | None = None
    bubble_s: Matrix | None = None

    def __getitem__(self, column: str) -> Matrix:
        return self.columns[column]

    def __len__(self) -> int:
        return len(self.index)

    def has(self, column: str) -> bool:
        return not np.isnan(self.columns[column]).all()

    def known(self, column: str) -> Matrix:
        """For sums. Time that was not measured as this phase is in `other_s`, so nothing is lost."""
        times = self.columns[column]
        if np.isfinite(times).all():  # this test is five times as quick as the replacing
            return times.copy()
        return np.nan_to_num(times)

    def sum_of(self, *columns: str) -> Matrix:
        total = self.known(columns[0])
        for column in columns[1:]:
            total += self.known(column)
        return total

    def positions(self, ranks: Any) -> NDArray[np.intp]:
        return np.flatnonzero(np.isin(self.ranks, list(ranks)))

    def peers_of(self, columns: Any) -> Matrix:
        """A mask of the other ranks that are meant to do the same work as these."""
        peers = np.ones(len(self.ranks), bool)
        if self.stages is not None:
            peers = np.isin(self.stages, self.stages[columns])
        peers[columns] = False
        return peers

    @property
    def has_peers(self) -> bool:
        """Whether any two ranks are meant to do the same work."""
        return len(self.ranks) > (1 if self.stages is None else len(np.unique(self.stages)))

    def transfer_s(self, wait: str) -> Matrix:
        """For each step. The last rank to arrive waits for nobody, so the shortest wait is all transfer."""
        shortest_s: Matrix = self.known(wait).min(axis=1)
        if self.exposed_transfer_s is not None:
            of_gradients_s: Matrix = np.minimum(self.known("gradient_wait_s").min(axis=1), self.exposed_transfer_s)
            return of_gradients_s if wait == "gradient_wait_s" else self.exposed_transfer_s - of_gradients_s
        if not self.lockstep or wait != "collective_wait_s":
            return shortest_s
        # Each may wait in turn: one for a peer's batch, and that peer for its slower layers.
        before_s = self.sum_of("input_s", "checkpoint_s", "gc_s", "other_s", "compile_s")
        layers_s = self.sum_of("forward_s", "backward_s")
        taken_s = (before_s + layers_s + self.known(wait)).min(axis=1)
        unexplained_s: Matrix = taken_s - before_s.max(axis=1) - layers_s.max(axis=1)
        return unexplained_s.clip(0, shortest_s)

    @cached_property
    def categories(self) -> dict[str, Matrix | None]:
        """Each step's time on each rank, by category. None where that was not measured."""
        return {
            "compute": self._measured("forward_s", "backward_s", "optimizer_s"),
            "input": self._measured("input_s"),
            **self._waits(),
            "checkpoint": self._measured("checkpoint_s"),
            "gc": self._measured("gc_s"),
            "other": self.sum_of("other_s", "compile_s"),
        }

    @cached_property
    def last_share(self) -> Matrix:
        """For each rank, the share of steps in which it came last among its peers, and so waited least."""
        waited_s = self.sum_of(*_WAITS)
        shares = np.zeros(len(self.ranks))
        for peers in peer_groups(self.stages):
            last = waited_s[:, peers].argmin(axis=1)
            shares[peers] = np.bincount(last, self.weights, minlength=len(shares[peers])) / self.weights.sum()
        return shares

    @cached_property
    def is_fused(self) -> bool:
        """Whether `forward_s` holds backward and the optimizer too, as for a TensorFlow graph or a Horovod timeline."""
        has_no_backward_pass = self.has("backwards") and not self.known("backwards").any()
        return not self.has("backward_s") and not has_no_backward_pass

    @cached_property
    def phase_means_s(self) -> dict[str, float]:
        """Of a step, over all ranks. A phase that was not timed apart has none, since its time is in another."""
        return {phase: self.mean(self.known(f"{phase}_s")) for phase in ("forward", "backward", "optimizer", "other")}

    @property
    def phase_of_forward(self) -> str:
        """A job with neither modules nor a loader shows nothing that marks its forward pass."""
        return "forward" if self.phase_means_s["forward"] else "other"

    @property
    def epoch_starts(self) -> Matrix:
        """A mask of the rows that are the first step of an epoch."""
        change = self.index[["epoch", "step"]].diff()
        return np.asarray((change["epoch"] > 0) & (change["step"] == 1))

    def _waits(self) -> dict[str, Matrix | None]:
        blocked_s = self._measured(*_WAITS)
        if blocked_s is None:
            return {"communication": None, "peer_wait": None}
        if self.pipelined and self.exposed_transfer_s is None:
            return {"communication": None, "peer_wait": blocked_s}
        each_step_s = self.transfer_s("gradient_wait_s") + self.transfer_s("collective_wait_s")
        transfer_s = np.broadcast_to(each_step_s[:, None], blocked_s.shape)
        # One rank of several does not show which part of its wait was for the others.
        if len(self.ranks) == 1 and self.world_size > 1:
            return {"communication": transfer_s, "peer_wait": None}
        if self.exposed_transfer_s is None:
            return {"communication": transfer_s, "peer_wait": blocked_s - transfer_s}
        # A replay's figures are means over the ranks. Each rank gets its part by how long it was blocked.
        part = blocked_s / np.maximum(blocked_s.mean(axis=1, keepdims=True), 1e-12)
        transfer_s = transfer_s * part
        idle_s = (blocked_s - transfer_s).clip(min=0)
        if self.bubble_s is None:
            return {"communication": transfer_s, "peer_wait": idle_s}
        bubble_s = np.minimum(self.bubble_s[:, None] * part, idle_s)
        return {"communication": transfer_s, "bubble": bubble_s, "peer_wait": idle_s - bubble_s}

    def _measured(self, *columns: str) -> Matrix | None:
        if not any(map(self.has, columns)):
            return None
        return self.sum_of(*columns)


def peer_groups(stages: Matrix | None) -> list[Matrix | slice]:
    """The columns of each set of ranks that are meant to do the same work: a pipeline's stages, or else all ranks."""
    if stages is None:
        return [slice(None)]
    return [np.flatnonzero(stages == stage) for stage in np.unique(stages)]


def build_grid(run: Run) -> Grid | None:
    """The steps that every rank completed, in the attempts that have the world size with the most steps."""
    row_weights = step_weights(run.steps)
    analysed = is_steady(run) & (row_weights > 0)
    if not analysed.any():
        return None
    sizes = run.ranks.groupby("attempt")["world_size"].first()
    lengths = run.ranks.groupby("attempt")["steps"].max()[run.steps.loc[analysed, "attempt"].unique()]
    steps_by_size = lengths.groupby(sizes).sum().sort_index(ascending=False)  # a tie goes to the larger
    world_size = int(steps_by_size.idxmax())
    analysed &= run.steps["attempt"].isin(sizes.index[sizes == world_size])

    # A large job's table takes hundreds of megabytes, so its rows are picked by position and never copied whole.
    steps = run.steps
    among_analysed, ranks = _complete_part(*_side_by_side(steps.loc[analysed, ["attempt", "step", "rank"]]))
    source = np.flatnonzero(analysed)[among_analysed]
    unpacking_s = _unpacking_s(steps, analysed, run.collectives)
    columns = {name: steps[name].to_numpy(np.float32)[source] for name in steps if name not in _NOT_MEASUREMENTS}
    first_rank = steps.iloc[source[:, 0]]
    weights = row_weights.to_numpy(float)[source[:, 0]]
    _correct_phases(columns, run, unpacking_s)
    index = first_rank[_INDEX].reset_index(drop=True)
    samples = steady_samples(run, index, ranks)
    relabel_other(run, samples, columns, WeightedSteps(weights=weights))
    count_excess_as_compilation(columns, WeightedSteps(weights=weights))
    return Grid(index, ranks, world_size, columns, samples, lockstep=run.facts.sharded, weights=weights)


def _side_by_side(steps: pd.DataFrame) -> tuple[Matrix, NDArray[np.int64]]:
    """For each step and rank, its position in `steps` or -1. And the ranks."""
    row, keys = pd.factorize(step_keys(steps), sort=True)
    column, ranks = pd.factorize(steps["rank"].to_numpy(np.int64), sort=True)
    source = np.full((len(keys), len(ranks)), -1)
    source[row, column] = np.arange(len(steps))
    return source, ranks


def _complete_part(source: Matrix, ranks: NDArray[np.int64]) -> tuple[Matrix, NDArray[np.int64]]:
    """Drop the steps that a rank lacks. A rank whose trace is much shorter than the rest is dropped instead."""
    present = source >= 0
    counts = present.sum(axis=0)
    kept = counts >= counts.max() / 2
    if not present[:, kept].all(axis=1).any():  # the ranks were traced at different steps
        steps_of_longest = present[:, counts.argmax()]
        kept = present[steps_of_longest].all(axis=0)
    complete = present[:, kept].all(axis=1)
    return source[np.ix_(complete, kept)], ranks[kept]


def _correct_phases(columns: dict[str, Matrix], run: Run, unpacking_s: float) -> None:
    """Move time to the phase that it belongs to, and add what no phase accounts for as `other_s`."""
    if infers_in_every_step(run):
        columns["step_s"] += columns["validation_s"]
        columns["forward_s"] += columns["validation_s"]
        columns["validation_s"] *= 0
    estimate_untimed_waits(columns)
    _set_aside_validation(columns)
    _count_unpacking_as_backward(columns, unpacking_s)
    if waits_inside_compute(run):
        _count_waits_as_compute(columns)
    if run.facts.collectives_hidden or waits_inside_compute(run):
        for wait in _WAITS:
            columns[wait] = np.full_like(columns[wait], np.nan)
    accounted_s = sum(np.nan_to_num(columns[name]) for name in (*PHASE_COLUMNS, "compile_s"))
    columns["other_s"] = np.maximum(columns["step_s"] - accounted_s, 0)


def _set_aside_validation(columns: dict[str, Matrix]) -> None:
    """A rank that waits while another validates for longer is not losing training time."""
    validation = np.nan_to_num(columns["validation_s"])
    excess = validation.max(axis=1, keepdims=True) - validation
    for wait in reversed(_WAITS):
        waited = np.nan_to_num(columns[wait])
        moved = np.minimum(excess, waited - waited.min(axis=1, keepdims=True))
        columns[wait] -= moved
        columns["step_s"] -= moved
        columns["validation_s"] += moved
        excess -= moved


def _count_waits_as_compute(columns: dict[str, Matrix]) -> None:
    forward_s, backward_s = np.nan_to_num(columns["forward_s"]), np.nan_to_num(columns["backward_s"])
    waited_s = np.nan_to_num(columns["collective_wait_s"])
    in_forward_s = waited_s * forward_s / np.maximum(forward_s + backward_s, 1e-9)
    columns["forward_s"] = forward_s + in_forward_s
    columns["backward_s"] = backward_s + waited_s - in_forward_s + np.nan_to_num(columns["gradient_wait_s"])


def _unpacking_s(steps: pd.DataFrame, analysed: pd.Series, collectives: pd.DataFrame) -> float:
    """The usual time from the last bucket's end to the end of backward, which DDP spends copying gradients back."""
    key = ["attempt", "rank", "step"]
    buckets = collectives[(collectives["bucket"] >= 0) & collectives["duration_s"].notna()]
    if buckets.empty:
        return 0.0
    ends = buckets[key].assign(end_ns=end_ns(buckets)).groupby(key, as_index=False).max()
    plain = steps["step"].isin(ends["step"].unique()) & (steps["validation_s"].fillna(0) == 0)
    sampled = steps[analysed & plain].merge(ends, on=key)
    buckets_end_s = (sampled["end_ns"] - sampled["start_ns"]) / 1e9
    tail_s = sampled["step_s"] - sampled["after_backward_s"] - buckets_end_s
    if tail_s.isna().all():
        return 0.0
    return max(float(tail_s.median()), 0.0)


def _count_unpacking_as_backward(columns: dict[str, Matrix], unpacking_s: float) -> None:
    syncs = np.nan_to_num(columns["syncs"])
    moved = np.minimum(np.nan_to_num(columns["gradient_wait_s"]), unpacking_s * syncs)
    columns["gradient_wait_s"] -= moved
    columns["backward_s"] += moved
    columns["after_backward_s"] += moved / np.maximum(syncs, 1)
