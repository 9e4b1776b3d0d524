from dataclasses import dataclass

from sdp_profile.analysis.step_time import compute_phases_s
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.replay.edits import without
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, min_saving_parameter, severity_of
from sdp_rules.shared.audits import NO_AUDITS, line_of, regular_audits

_MOST_USED = 0.05  # of the rows; a sparse update costs several times as much for each row that it touches
_LEAST_WEIGHTS = 0.8  # of all that are trained; mixing two optimizers is not worth it for less
_USUAL_BACKWARD = 2  # times forward


@dataclass(frozen=True, kw_only=True)
class DenseEmbedding(Rule):
    """Most of the model is an embedding table, all of which is updated in each step although few rows are used.

    The saving is the table's share of the optimizer's time. Backward gains too: what it takes beyond twice forward
    counts towards `min_saving`, but not in the saving. A table that is tied to an output layer needs its dense
    gradient, and is left alone.

    Build the embedding with `sparse=True`, and update it with an optimizer that takes sparse gradients.
    """

    min_saving: float = min_saving_parameter(10)

    def check(self, job: Job) -> Verdict:
        grid, audits = job.grid, regular_audits(job)
        if grid is None:
            return Skipped(NO_STEPS)
        if not audits:
            return Skipped(NO_AUDITS)
        audit = next(iter(audits.values()))[-1]
        rows, weight_share = audit.embedding_rows, audit.embedding_share
        if not rows or weight_share is None or weight_share < _LEAST_WEIGHTS:
            return Passed("no dense embedding holds most of the weights")
        if not grid.has("batch_elements"):
            return Skipped("it needs the size of a batch")
        used = grid.measured_mean(grid["batch_elements"]) * grid.world_size / rows
        optimizer_s = grid.mean(grid.known("optimizer_s"))
        cost_s = optimizer_s * weight_share + _beyond_usual_backward_s(job)
        if used > _MOST_USED or job.share(cost_s) * 100 < self.min_saving:
            return Passed("updating the whole embedding costs little")
        fix = without("optimizer", keep=1 - weight_share)
        return Finding(
            severity=severity_of(job.share(optimizer_s * weight_share)),
            cause="configuration",
            ranks=job.all_ranks,
            saving_s=job.saving_s(fix),
            summary="Each step updates a whole embedding table, of which it uses only a few rows.",
            evidence=(
                f"Embeddings with {rows:,} rows hold {percent(weight_share)} of the weights, and a step's batch can "
                f"reach at most {percent(used)} of those rows.",
                f"The optimizer takes {duration(optimizer_s)} a step. Backward would gain too, which is not counted.",
            ),
            advice="Build the embedding with sparse=True, and update it with SparseAdam, Adagrad or plain SGD. Under "
            "DDP, sparse gradients need the gloo backend.",
            location=line_of(job, "optimizer"),
            fix=fix,
            loss="compute",
        )


def _beyond_usual_backward_s(job: Job) -> float:
    """Backward writes a gradient as large as the table, which under plain SGD costs more than the update."""
    seconds = compute_phases_s(job.grid)
    if not seconds["forward"] or not seconds["backward"]:
        return 0.0
    return max(seconds["backward"] - _USUAL_BACKWARD * seconds["forward"], 0.0)
