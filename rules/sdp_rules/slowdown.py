from dataclasses import dataclass

import numpy as np

from sdp_profile.analysis.grid import Grid, Matrix
from sdp_profile.analysis.lines import HOST_PHASES, largest_difference
from sdp_profile.analysis.stalls import due_to_size_s
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.replay.edits import without
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Cause, Finding, Loss, Passed, Rule, Skipped, Verdict, min_saving_parameter, severity_of
from sdp_rules.shared.line_kinds import remedy_for
from sdp_rules.shared.stalls import line_evidence, on_ranks

_PARTS = 5
_LEAST_STEPS = 5 * _PARTS  # for each part's median to show its usual step
_LEAST_GROWTH_S = 0.002
_LEAST_RISE = 0.04  # of the whole growth, from each part to the next: a jump to a new level is something else
_CLEAR_RISE = 0.1  # where all other rises are this large, one may be lost in noise
_HISTORY = "Look for a list, buffer or cache that gains an entry in every step and is gone through whole, and bound it."
_GRAPH = (
    "Backward probably runs through the graphs of earlier steps. Call .detach() on what is carried from step to step, "
    "such as a hidden state or a running loss, and remove retain_graph=True."
)


@dataclass(frozen=True)
class _Phase:
    words: str
    cause: Cause
    loss: Loss
    advice: str = _HISTORY


_PHASES = {
    "other": _Phase("The loop's own code", "other", "other"),
    "forward": _Phase("Forward", "compute", "compute", f"{_HISTORY} Register hooks once, and not in the loop."),
    "backward": _Phase("Backward", "compute", "compute", _GRAPH),
    "optimizer": _Phase("The optimizer", "compute", "compute", "Check that the loop does not keep adding parameters."),
    "input": _Phase("The wait for input", "input", "input"),
    "gc": _Phase("Garbage collection", "gc", "gc", "The loop keeps ever more Python objects. Keep numbers instead."),
}


@dataclass(frozen=True, kw_only=True)
class Slowdown(Rule):
    """Steps get steadily slower as the job goes on.

    The usual reason is something that grows with every step: a list that is summed or copied, a replay buffer, or an
    autograd graph that is never detached. The rule cuts the longest attempt into fifths, and looks for a phase that
    keeps rising from one fifth to the next. It names that phase, and the line that grew most. Growth that
    larger batches or shared CPU cores account for is not counted. Without a DataLoader the size of a batch is unknown,
    so batches that grow on purpose look the same.

    The saving is that of keeping the phase as short as it was at first. It grows with the length of the job.

    Bound what grows, or detach it.
    """

    min_saving: float = min_saving_parameter(12)

    def check(self, job: Job) -> Verdict:
        grid = job.grid
        if grid is None:
            return Skipped(NO_STEPS)
        parts = _parts(grid)
        if min(map(grid.count, parts)) * _PARTS < _LEAST_STEPS:
            return Skipped(f"it needs {_LEAST_STEPS} steps")
        findings = [finding for phase in _PHASES if (finding := self._growth(job, grid, parts, phase))]
        if not findings:
            return Passed("no phase gets steadily slower")
        return max(findings, key=lambda finding: finding.saving_s or 0.0)

    def _growth(self, job: Job, grid: Grid, parts: list[Matrix], phase: str) -> Finding | None:
        times = grid.known(f"{phase}_s")
        levels_s = _levels(grid, parts, times - due_to_size_s(grid, times))
        noise_s = _levels(grid, parts, grid.known("preempted_s") + job.slow_core_s)
        growth_s = levels_s[-1] - levels_s[0]
        unexplained_s = growth_s - np.maximum(noise_s[-1] - noise_s[0], 0)
        grows = _rises_steadily(levels_s) & (unexplained_s > np.maximum(growth_s / 2, _LEAST_GROWTH_S))
        if not grows.any():
            return None

        ranks = tuple(grid.ranks[grows].tolist())
        first_s, last_s = float(levels_s[0, grows].mean()), float(levels_s[-1, grows].mean())
        lost_s = float(levels_s[:, grows].mean()) - first_s
        fix = without(phase, ranks, keep=max(1 - lost_s / grid.mean(times[:, grows]), 0))
        saving_s = job.saving_s(fix)
        share = job.share(lost_s if saving_s is None else saving_s)
        if not share * 100 >= self.min_saving:
            return None

        kind = _PHASES[phase]
        line = None
        if job.on_cpu or phase in HOST_PHASES:
            line = largest_difference(job.lines(ranks, [phase], parts[-1]), job.lines(ranks, [phase], parts[0]))
        advice = kind.advice
        if line and phase == "other":
            advice = (
                "That line works on something that keeps growing: have it handle or append only what is new. "
                f"{remedy_for(job, line).advice}"
            )
        trend = (
            f"{kind.words} takes {duration(first_s)} a step in the first fifth of the job and {duration(last_s)} in "
            f"the last, and it rose steadily in between. So far that has cost {percent(share)}."
        )
        return Finding(
            severity=severity_of(share),
            cause=kind.cause,
            ranks=ranks,
            saving_s=saving_s,
            summary=f"Steps{on_ranks(grid, ranks)} get steadily slower.",
            evidence=(trend, *line_evidence(line)),
            advice=advice,
            location=line.location if line else None,
            fix=fix,
            loss=kind.loss,
            role="remark" if phase == "input" else "main",  # the rules about input know why a loader is slow
        )


def _parts(grid: Grid) -> list[Matrix]:
    """Masks of equal stretches of the longest attempt. A restart empties whatever has grown."""
    attempts = grid.index["attempt"].to_numpy()
    is_longest = attempts == np.bincount(attempts, grid.weights).argmax()
    weights = grid.weights * is_longest
    part = (weights.cumsum() - weights) * _PARTS // weights.sum()
    return [is_longest & (part == number) for number in range(_PARTS)]


def _rises_steadily(levels_s: Matrix) -> Matrix:
    """For each rank."""
    rises_s, growth_s = np.diff(levels_s, axis=0), levels_s[-1] - levels_s[0]
    always = (rises_s > _LEAST_RISE * growth_s).all(axis=0)
    all_but_once = (rises_s <= _CLEAR_RISE * growth_s).sum(axis=0) <= 1
    never_falls = (rises_s > -_CLEAR_RISE * growth_s).all(axis=0)
    steady: Matrix = always | (all_but_once & never_falls)
    return steady


def _levels(grid: Grid, parts: list[Matrix], times: Matrix) -> Matrix:
    return np.array([grid.rank_medians(times, part) for part in parts])
