from dataclasses import dataclass, replace

from sdp_profile.analysis.grid import Grid
from sdp_profile.analysis.lines import Line, longest_task
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.replay.edits import without
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, min_saving_parameter, severity_of
from sdp_rules.shared.line_kinds import remedy_for
from sdp_rules.shared.stalls import line_evidence, on_ranks

_MAIN_SHARE = 0.5  # of the time outside the model: a line with less is one of several
_STALL_RATIO = 3  # a step with this many times the usual time holds a stall, which may have another cause
_QUICKEST_STEPS = 0.1  # the quantile that shows whether the time is in every step
_FORWARD_RATIO = 2  # no forward pass takes more than this many times its backward
_LEAST_S = 0.002  # any Python loop costs a little, which is most of a toy model's step


@dataclass(frozen=True, kw_only=True)
class LoopOverhead(Rule):
    """Every step spends time outside the loader, the model and the optimizer.

    That is usually logging, metrics, copies, or loading data without a DataLoader. Stack samples give the line, and
    the cause and advice follow from what it calls and from the names of the functions around it. The saving is that
    of the line, with the rest of the function that the loop calls to reach it. Where no line stands out, it is that
    of all such time, and so an upper bound. Time inside any torch module, such as a teacher's forward pass, is compute.
    On a GPU so is all work that keeps the device busy, and the host's code counts only while the device is idle.

    Do the work less often, or once. Fetch data ahead, with a DataLoader that has workers.
    """

    min_saving: float = min_saving_parameter(12)

    def check(self, job: Job) -> Verdict:
        grid = job.grid
        if grid is None or not (_tells_the_model_apart(job, grid) and grid.has("checkpoint_s")):
            return Skipped(NO_STEPS if grid is None else "the model's time cannot be told from the rest of the loop's")
        usual_s = grid.rank_medians(grid["other_s"])
        at_fault = (usual_s >= _LEAST_S) & (usual_s * 100 >= self.min_saving * grid.mean(grid["step_s"]))
        ranks = tuple(grid.ranks[at_fault].tolist())
        if not ranks:
            return Passed(f"the rest of the loop is {percent(job.breakdown['other'])} of the step")
        lost_s = float(usual_s[at_fault].mean())
        in_every_step = grid.quantile(grid["other_s"][:, at_fault], _QUICKEST_STEPS) > lost_s / _STALL_RATIO
        subject = f"{'Every step' if in_every_step else 'The loop'}{on_ranks(grid, ranks)}"
        finding = Finding(
            ranks=ranks,
            summary=f"{subject} spends time outside the model and the loader.",
            evidence=(f"Code outside the model and the loader takes {duration(lost_s)} in the median step.",),
            loss="other",
        )
        lines = job.lines(ranks, ["other"])
        usual_lines = job.lines(ranks, ["other"], grid["other_s"] <= _STALL_RATIO * usual_s) or lines
        task = longest_task(usual_lines)
        if sum(line.share for line in task) < _MAIN_SHARE:
            return _priced(job, _spread_out(job, grid, finding, usual_lines), lost_s, removed=1.0)
        remedy = remedy_for(job, task[0])
        finding = replace(
            finding,
            cause=remedy.cause,
            summary=f"{subject} spends time {remedy.doing}.",
            evidence=(*finding.evidence, *line_evidence(task[0])),
            advice=remedy.advice,
            location=task[0].location,
        )
        return _priced(job, finding, lost_s, removed=sum(line.share for line in lines if line.task == task[0].task))


def _tells_the_model_apart(job: Job, grid: Grid) -> bool:
    """Samples can miss a short forward pass. One without modules looks like the loop, but has a long backward."""
    if grid.has("forward_s"):
        return True
    is_sampled = job.on_cpu and bool(job.lines(phases=["other"]))
    return is_sampled and grid.mean(grid["other_s"]) > _FORWARD_RATIO * grid.mean(grid["backward_s"])


def _spread_out(job: Job, grid: Grid, finding: Finding, lines: list[Line]) -> Finding:
    bound = "The saving is an upper bound: it is that of removing all this time."
    if not lines:
        advice = "Look for logging, metrics or copies in the loop, and do them less often."
        if not grid.has("input_s"):
            loader = job.for_framework(torch="a DataLoader with workers", tensorflow="tf.data with prefetch")
            advice += f" If it loads data, use {loader}."
        return replace(finding, evidence=(*finding.evidence, bound), advice=advice)
    longest = [line_evidence(line)[0] for line in lines[:3]]
    return replace(
        finding,
        evidence=(*finding.evidence, *longest, bound),
        advice=f"Several lines share the time. Begin with the longest. {remedy_for(job, lines[0]).advice}",
        location=lines[0].location,
    )


def _priced(job: Job, finding: Finding, lost_s: float, removed: float) -> Finding:
    fix = without("other", finding.ranks, keep=max(1 - removed, 0))
    saving_s = job.saving_s(fix)
    share = job.share(lost_s * removed if saving_s is None else saving_s)
    return replace(finding, severity=severity_of(share), saving_s=saving_s, fix=fix)
