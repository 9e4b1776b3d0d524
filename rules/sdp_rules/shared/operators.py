"""What the rules about the inside of compute share."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from sdp_profile.analysis.grid import Grid
from sdp_profile.analysis.operators import Operators
from sdp_profile.job import Job
from sdp_profile.replay.edits import Edit, together, without
from sdp_profile.replay.workload import COMPUTE
from sdp_profile.text.wording import duration, name_list
from sdp_rules.rule import Finding

NO_OPERATORS = "it needs a PyTorch job's capture, or its profiler trace with steps and shapes"
NO_GPU_OPERATORS = "it needs a PyTorch job's capture on a GPU, or its profiler trace with kernels and steps"


@dataclass(frozen=True)
class Gain:
    """What a remedy takes out of compute. The profiled rank stands for all, since they run the same code."""

    fix: Edit
    saving_s: float | None  # None where the job cannot be replayed
    compute_s: float  # of one rank
    share: float  # of the step

    def finding(self, job: Job, summary: str, evidence: list[str], advice: str, location: str | None = None) -> Finding:
        """Never critical: it rests on a few steps, and on what such a remedy usually gains."""
        if self.saving_s is None:
            evidence = [*evidence, f"The step would be shorter by at most {duration(self.compute_s)}."]
        return Finding(
            cause="compute",
            ranks=job.all_ranks,
            saving_s=self.saving_s,
            summary=summary,
            evidence=tuple(evidence),
            advice=advice,
            location=location,
            fix=self.fix,
        )


def timed_operators(job: Job, needs_shapes: bool = True) -> Operators | None:
    operators = job.operators
    if job.grid is None or operators is None or not (operators.is_timed and operators.is_per_step):
        return None
    return operators if operators.profile.has_shapes or not needs_shapes else None


def gain_of(job: Job, seconds: Mapping[str, float]) -> Gain:
    """From the seconds a step by which each of the job's own phases gets shorter."""
    assert job.grid is not None
    edits, total_s = [], 0.0
    for phase, phase_s in job.grid.phase_means_s.items():
        if phase_s and seconds.get(phase, 0.0) > 0:
            saved_s = min(seconds[phase], phase_s)
            edits.append(without(phase, keep=1 - saved_s / phase_s))
            total_s += saved_s
    fix = together(edits)
    saving_s = job.saving_s(fix) if edits else 0.0
    return Gain(fix, saving_s, total_s, job.share(total_s if saving_s is None else saving_s))


def gain_in_operators(job: Job, operators: Operators, saved_s: pd.Series) -> Gain:
    """From the seconds saved in rows of `operators`. The profiler slows a CPU's, so they may overfill their phase."""
    assert job.grid is not None
    own_s = job.grid.phase_means_s
    profiled_s = _in_own_phases(job.grid, operators, operators.computing["time_s"])
    seconds = {
        phase: phase_saved_s * min(own_s[phase] / profiled_s[phase], 1.0)
        for phase, phase_saved_s in _in_own_phases(job.grid, operators, saved_s).items()
        if profiled_s[phase]
    }
    return gain_of(job, seconds)


def between_operators_s(job: Job, operators: Operators) -> dict[str, float]:
    """For each phase of the job's own steps: the time in Python and in launches, for which nothing computes."""
    assert job.grid is not None
    own_s, busy_s = job.grid.phase_means_s, _in_own_phases(job.grid, operators, operators.rows["time_s"])
    return {phase: max(own_s[phase] - busy_s.get(phase, 0.0), 0.0) for phase in COMPUTE}


def _in_own_phases(grid: Grid, operators: Operators, seconds: pd.Series) -> dict[str, float]:
    """Seconds in rows of `operators`, summed by the phase of the job's own steps in which they pass."""
    own_s, rows = grid.phase_means_s, operators.computing
    sums = {phase: float(seconds[operators.rows["phase"] == phase].sum()) for phase in COMPUTE}
    # A profile counts `torch.autograd.grad` as backward, and a recording counts it as forward.
    backward_s = rows.loc[rows["phase"] == "backward", "time_s"].sum()
    if backward_s > own_s["backward"]:
        moved_s = sums["backward"] * (1 - own_s["backward"] / backward_s)
        sums["backward"] -= moved_s
        sums["forward"] += moved_s
    sums[grid.phase_of_forward] = sums.pop("forward")
    return sums


def in_modules(rows: pd.DataFrame, column: str = "time_s") -> list[str]:
    """A line of evidence, if the rows lie in modules."""
    seconds = rows[rows["module"] != ""].groupby("module")[column].sum().sort_values(ascending=False)
    return [f"Most of it is in {name_list(seconds.index[seconds > 0], 3)}."] if seconds.any() else []
