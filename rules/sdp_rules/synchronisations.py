import re
from dataclasses import dataclass, replace

from sdp_profile.job import Job
from sdp_profile.model.operators import Synchronisation
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Passed, Rule, Skipped, Verdict, min_saving_parameter
from sdp_rules.shared.operators import NO_GPU_OPERATORS, between_operators_s, gain_of, timed_operators

_WAITING_CALL = re.compile(r"\b(item|cpu|tolist|numpy|nonzero|synchronize|unique|masked_select|float|int|bool)$")
_MOST_PLACES = 3


@dataclass(frozen=True, kw_only=True)
class Synchronisations(Rule):
    """The host waits for the GPU within the step, which then has nothing queued and idles until the next launch.

    It needs a capture on a GPU, or a profiler trace with kernels. `.item()`, `.cpu()`, `nonzero`, indexing with a mask,
    a tensor in an `if` and a blocking copy all wait. The saving is the idle time that follows each wait, and no more
    than the job's own steps have between kernels. The profiler slows the host, so it is an upper bound for those gaps.
    The line comes from the trace's stacks, or else from where the recording's samples found the host waiting.

    Keep values on the GPU, and read them once in many steps.
    """

    min_saving: float = min_saving_parameter(10)

    def check(self, job: Job) -> Verdict:
        operators = timed_operators(job, needs_shapes=False)
        if operators is None or not (operators.profile.on_gpu and operators.profile.has_patterns):
            return Skipped(NO_GPU_OPERATORS)
        waits = operators.profile.synchronisations
        idle_s, between_s = sum(wait.idle_s for wait in waits), between_operators_s(job, operators)
        if not idle_s or not sum(between_s.values()):
            return Passed("no wait for the GPU leaves it idle within a step")
        part = min(idle_s / sum(between_s.values()), 1.0)
        gain = gain_of(job, {phase: seconds * part for phase, seconds in between_s.items()})
        if not gain.share >= self.min_saving / 100:
            return Passed(f"waits for the GPU cost at most {percent(gain.share)} of the step")
        evidence = [*map(_described, waits[:_MOST_PLACES]), "The saving is an upper bound."]
        advice = (
            "Keep values on the GPU: add up metrics as tensors and read them once in many steps, use torch.where in "
            "place of an if or a mask, and copy from pinned memory with non_blocking=True."
        )
        summary = "The host waits for the GPU within the step, and leaves it idle."
        finding = gain.finding(job, summary, evidence, advice, waits[0].location or _sampled_line(job))
        return replace(finding, loss="launches")


def _described(wait: Synchronisation) -> str:
    place = "".join(f" {word} {name}" for word, name in (("in", wait.module), ("at", wait.location)) if name)
    return (
        f"{wait.operator}{place}: the host waits {wait.calls:,.3g} times a step, and the GPU then idles for "
        f"{duration(wait.idle_s)} in all."
    )


def _sampled_line(job: Job) -> str | None:
    """The host stands at such a line for as long as the GPU takes to catch up, so samples find it there."""
    lines = job.lines(phases=("forward", "optimizer", "other"))
    return next((line.location for line in lines if _WAITING_CALL.search(line.call)), None)
