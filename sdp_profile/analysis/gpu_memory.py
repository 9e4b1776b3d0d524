"""What each rank's allocator held of its GPU, and how much room that leaves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdp_profile.analysis.grid import Grid
from sdp_profile.analysis.system import series, steady_growth
from sdp_profile.analysis.warmup import LEAST_STEPS as WARMUP_STEPS
from sdp_profile.model.facts import Facts
from sdp_profile.model.run import Run
from sdp_profile.text.wording import measured

_LEAST_READINGS = 8  # two for each quarter of the steps
_EVEN_READINGS = 64
_LEAST_GROWTH_BYTES = 16e6  # in all; less can come of batches that differ in size
_LEAST_LEAK_BYTES = 64e3  # a step; a list of losses adds less, at 512 bytes each
_USUAL_OUTSIDE_BYTES = 2e9  # allowed for CUDA's context and NCCL's buffers, where they were not measured
USABLE_SHARE = 0.9  # of a GPU's memory: a plan to fill more founders on fragmentation


@dataclass(frozen=True, kw_only=True)
class GpuMemory:
    """Of one rank. What was not measured is None."""

    rank: int
    total_bytes: float | None
    peak_allocated_bytes: float  # in tensors
    peak_reserved_bytes: float  # taken from the GPU, in tensors or not
    outside_bytes: float | None  # in use besides what is reserved: CUDA's context, NCCL and other processes
    state_bytes: float | None  # weights and optimizer state
    limit_bytes: float | None  # the most that the allocator could reserve
    steps: int  # the steady ones between the first reading and the last
    retries: int | None  # in those steps
    growth_bytes: float | None  # a step, of what is still allocated at a step's end

    @property
    def fragmentation(self) -> float | None:
        """The share of the reserved memory that tensors did not fill, even at their peak."""
        if not self.peak_reserved_bytes:
            return None
        return max(1 - self.peak_allocated_bytes / self.peak_reserved_bytes, 0.0)

    @property
    def free_bytes(self) -> float | None:
        """For more tensors, at the peak."""
        if self.limit_bytes is None:
            return None
        return max(self.limit_bytes - self.peak_allocated_bytes, 0.0)

    @property
    def batch_room(self) -> float | None:
        """How many times as large a batch would fit, if everything but the state grew with it."""
        if self.limit_bytes is None or self.state_bytes is None or self.peak_allocated_bytes <= self.state_bytes:
            return None
        if self.retries:  # the allocator has met the limit already
            return 1.0
        usable_bytes = USABLE_SHARE * self.limit_bytes - self.state_bytes
        return max(usable_bytes / (self.peak_allocated_bytes - self.state_bytes), 1.0)


def gpu_memory_by_rank(run: Run, grid: Grid | None, attempt: int | None = None) -> list[GpuMemory]:
    """Of one attempt: by default, the last that has readings."""
    readings = run.gpu_memory.dropna(subset=["peak_allocated_bytes", "peak_reserved_bytes"])
    if readings.empty:
        return []
    if attempt is None:
        attempt = int(readings["attempt"].max())
    ranks = run.ranks[run.ranks["attempt"] == attempt].drop_duplicates("rank", keep="last").set_index("rank")
    used = series(run.counters, "gpu_memory_used_bytes")
    first_step = _first_steady_step(grid, attempt)
    return [
        _of_rank(int(rank), own, first_step, ranks.at[rank, "facts"], used.get(tuple(ranks.loc[rank, ["node", "gpu"]])))
        for rank, own in readings[readings["attempt"] == attempt].groupby("rank")
    ]


def least_batch_room(memories: list[GpuMemory]) -> float | None:
    """All ranks get the same batch, so the fullest decides."""
    return min((memory.batch_room for memory in memories if memory.batch_room is not None), default=None)


def _first_steady_step(grid: Grid | None, attempt: int) -> int:
    """In warm-up the optimizer's state is made, and cuDNN's search for algorithms fills the GPU on purpose."""
    if grid is None or attempt not in grid.index["attempt"].to_numpy():
        return WARMUP_STEPS
    return int(grid.index.loc[grid.index["attempt"] == attempt, "step"].min())


def _of_rank(rank: int, readings: pd.DataFrame, first_step: int, facts: Facts, used: pd.Series | None) -> GpuMemory:
    steady = readings[(readings["step"] >= first_step) & ~readings["at_exit"]]
    outside_bytes = _outside_bytes(steady, used)
    # A job may reset the allocator's counters, so peaks are the largest reading, and retries the sum of all rises.
    retries = measured(steady["retries"].diff().clip(lower=0).sum(min_count=1))
    return GpuMemory(
        rank=rank,
        total_bytes=facts.gpu_memory_bytes,
        peak_allocated_bytes=float(readings["peak_allocated_bytes"].max()),
        peak_reserved_bytes=float(readings["peak_reserved_bytes"].max()),
        outside_bytes=outside_bytes,
        state_bytes=facts.gpu_state_bytes,
        limit_bytes=_limit_bytes(facts, outside_bytes),
        steps=int(steady["step"].diff().sum()),
        retries=None if retries is None else int(retries),
        growth_bytes=_growth_bytes(steady),
    )


def _outside_bytes(readings: pd.DataFrame, used: pd.Series | None) -> float | None:
    if used is None or readings.empty:
        return None
    during = used.loc[readings["time_ns"].min() : readings["time_ns"].max()]
    if during.empty:
        return None
    reserved = np.interp(during.index, readings["time_ns"], readings["reserved_bytes"])
    return max(float((during - reserved).median()), 0.0)


def _limit_bytes(facts: Facts, outside_bytes: float | None) -> float | None:
    total_bytes = facts.gpu_memory_bytes
    if not total_bytes:
        return None
    if outside_bytes is None:
        outside_bytes = _USUAL_OUTSIDE_BYTES
    allowed_bytes = total_bytes * (facts.gpu_memory_fraction or 1.0)
    return max(min(allowed_bytes, total_bytes - outside_bytes), 0.0)


def _growth_bytes(readings: pd.DataFrame) -> float | None:
    if len(readings) < _LEAST_READINGS:
        return None
    # Readings crowd at a job's start, which must not outweigh the rest.
    first, last = readings["step"].iloc[[0, -1]]
    steps = np.linspace(first, last, _EVEN_READINGS)
    allocated = pd.Series(np.interp(steps, readings["step"], readings["allocated_bytes"]), steps)
    # A rise at every reading is no chance, however short the recording.
    rises = np.diff(readings["allocated_bytes"]) >= _LEAST_LEAK_BYTES * np.diff(readings["step"])
    least_bytes = 0 if rises.all() else _LEAST_GROWTH_BYTES
    return steady_growth(allocated, least_bytes, per=1)
