from dataclasses import dataclass

from sdp_profile.job import Job
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict
from sdp_rules.shared.audits import by_rank, final_streak, if_meant_to_learn, line_of


@dataclass(frozen=True, kw_only=True)
class NonFiniteWeights(Rule):
    """Weights have turned NaN, and training goes on although it can learn nothing more.

    It probes some elements of up to 24 parameters, in the audited steps and at the end. It reads only weights on CPUs,
    because reading a GPU's would make the host wait for it. A job that recovers from a checkpoint is left alone, and a
    script with no sign of being meant to learn gets a note, unless it uses Adam.

    Find the operation with anomaly detection, guard it, and stop the job when the loss is not finite.
    """

    def check(self, job: Job) -> Verdict:
        audits = by_rank([audit for audit in job.run.audits if audit.weights_finite is not None])
        if not audits:
            return Skipped("it needs audits of weights on CPUs")
        streaks = {rank: final_streak(own, lambda audit: not audit.weights_finite) for rank, own in audits.items()}
        ranks = tuple(rank for rank, streak in streaks.items() if streak)
        if not ranks:
            return Passed()
        first = streaks[ranks[0]][0].step
        sound = max((audit.step for audit in audits[ranks[0]] if audit.weights_finite), default=0)
        # Adam's updates are bounded, so it does not diverge just because a script's loss is made up.
        is_adam = "Adam" in (job.optimizer.name or "")
        return Finding(
            severity="critical" if is_adam else if_meant_to_learn(job, "critical"),
            cause="correctness",
            ranks=ranks,
            summary="The weights have turned NaN, and training went on.",
            evidence=(f"It happened between step {sound:,} and step {first:,}.",),
            advice="Run those steps under torch.autograd.detect_anomaly(), which names the operation. Add an epsilon "
            "inside a square root, logarithm or division that can meet zero, and check the batch for NaN. If the loss "
            "grew first, lower the learning rate or clip gradients.",
            location=line_of(job, "backward"),
        )
