import math
from dataclasses import dataclass

from sdp_profile.analysis.inference import makes_training_data
from sdp_profile.analysis.step_time import step_count
from sdp_profile.analysis.validation import ValidationCost, validation_cost
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.text.wording import counted, duration, percent
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, min_saving_parameter, percentage, severity_of
from sdp_rules.shared.validation_remedies import Remedy, busy_ranks, remedies

_AFFORDABLE_SHARE = 0.1  # of the time: what the advice takes validation to be worth
_TOO_OFTEN = 1.5  # times the threshold: sound validation is the user's choice, so it takes more to warn of it
_LONG_EVALUATION_S = 300  # one that does not recur is worth fixing only from this length


@dataclass(frozen=True, kw_only=True)
class SlowValidation(Rule):
    """Validation takes much of the job's time.

    It warns when validation takes `threshold` of the time in steps and validation, and a remedy that keeps its
    results saves `min_saving`. It looks for ranks that validate while the others wait, ranks that all validate the
    same samples, a starved validation loader, and batches far smaller than training's. Without such a fault it warns
    from one and a half times the threshold, and says how often to validate.

    The saving is spread over the steps, and can be more than a step, whose time leaves validation out. An evaluation
    that comes only once, or only before and after training, is a note unless it has a fault and takes five minutes.
    Inference that makes training data, as in reinforcement learning, looks like validation. It is told apart only by
    the names of its functions, such as `generate` or `rollout`, and is then never called too frequent.

    Shard the data across ranks, give the loader workers and large batches, or validate less often.
    """

    threshold: float = percentage(20, "the share of the time, in %, that validation may take")
    min_saving: float = min_saving_parameter()

    def check(self, job: Job) -> Verdict:
        steps = step_count(job.run)
        if job.step_time is None or not steps:
            return Skipped(NO_STEPS)
        if job.ledger is None:
            return Skipped("it needs a recording made by sdp-profile, from the job's first step")
        cost = validation_cost(job.run)
        if cost is None:
            return Passed("no validation was seen")
        share = job.share_of_total(cost.total_s / steps)
        if not share * 100 >= self.threshold:
            return Passed(f"validation takes {percent(share)} of the time")

        faults = [one for one in remedies(job, cost) if self._is_worthwhile(job, one.saved_s / steps)]
        recurs = _recurs(job, cost)
        if faults:
            remedy, is_problem = faults[0], recurs or cost.total_s >= _LONG_EVALUATION_S
        elif recurs and self._is_a_habit_to_drop(job, cost, share):
            remedy = _less_often(cost, share, steps)
            is_problem = _recurring_share(cost, share) * 100 >= _TOO_OFTEN * self.threshold
        else:
            return Passed(f"inference takes {percent(share)} of the time, but shows no fault and is no habit to drop")

        saving_s = remedy.saved_s / steps
        evidence = [_how_long(cost, recurs, steps), remedy.evidence]
        evidence += [f"Also, {other.problem}. {other.evidence} {other.advice}" for other in faults[1:]]
        location = _location(job, cost, remedy)
        if location is not None:
            evidence.append(f"Most samples of that are at {location}.")
        return Finding(
            severity=severity_of(job.share_of_total(saving_s)) if is_problem else "info",
            cause="validation",
            ranks=remedy.ranks,
            saving_s=saving_s,
            outside_step_s=saving_s,
            summary=f"Validation takes {percent(share)} of the time, and {remedy.problem}.",
            evidence=tuple(evidence),
            advice=remedy.advice,
            location=location,
            loss="validation",
        )

    def _is_a_habit_to_drop(self, job: Job, cost: ValidationCost, share: float) -> bool:
        return _recurring_share(cost, share) * 100 >= self.threshold and not makes_training_data(job.run)

    def _is_worthwhile(self, job: Job, saving_s: float) -> bool:
        return job.share_of_total(saving_s) * 100 >= self.min_saving


def _recurs(job: Job, cost: ValidationCost) -> bool:
    """Whether a longer job would have more of it."""
    last_steps = cost.passes["attempt"].map(job.run.ranks.groupby("attempt")["steps"].max())
    during_training = (cost.passes["step"] > 0) & (cost.passes["step"] < last_steps)
    return cost.count > 1 and bool(during_training.any())


def _interval(cost: ValidationCost, steps: int) -> int:
    """The usual number of steps between passes."""
    gaps = cost.passes.groupby("attempt")["step"].diff().dropna()
    if gaps.empty or cost.count > len(cost.passes):  # thinning has left some out
        return max(round(steps / cost.count), 1)
    return round(float(gaps.median()))


def _how_long(cost: ValidationCost, recurs: bool, steps: int) -> str:
    each = f"A pass takes {duration(cost.total_s / cost.count)}"
    if not recurs:
        return f"{each}, and does not recur, so it matters less in a longer job."
    interval = _interval(cost, steps)
    when = "after every step" if interval == 1 else f"every {counted(interval, 'step')}"
    return f"{each} and comes {when}: {duration(cost.total_s)} in all."


def _other_time_s(cost: ValidationCost, share: float) -> float:
    return cost.total_s * (1 - share) / share


def _recurring_share(cost: ValidationCost, share: float) -> float:
    """What validation would take of a job long enough for its first and last pass not to matter."""
    return cost.recurring_s / (cost.recurring_s + _other_time_s(cost, share))


def _less_often(cost: ValidationCost, share: float, steps: int) -> Remedy:
    affordable_s = _other_time_s(cost, share) * _AFFORDABLE_SHARE / (1 - _AFFORDABLE_SHARE)
    kept = min(affordable_s / cost.recurring_s, 1)
    interval = math.ceil(_interval(cost, steps) / kept)
    return Remedy(
        problem="comes too often for its length",
        evidence="No fault was found in how it is loaded or shared out.",
        advice=f"Validate less often, every {interval:,} steps, or on {percent(max(kept, 0.01))} of the data. It would "
        f"then take {percent(_AFFORDABLE_SHARE)} of the time.",
        saved_s=cost.recurring_s * (1 - kept),
        ranks=busy_ranks(cost),
    )


def _location(job: Job, cost: ValidationCost, remedy: Remedy) -> str | None:
    """For a loader, where it makes samples. Otherwise the line that calls the model, rather than one inside it."""
    line = job.hot_line(remedy.ranks, remedy.phases)
    noted = cost.loader_pass
    if remedy.phases == ("validation_input",) and noted is not None and noted.loader.num_workers:
        return noted.loader.dataset_location or (line.location if line else None)
    if line is None:
        return None
    frames = (line.frame, *line.callers)
    in_model = [depth for depth, frame in enumerate(frames) if frame.function == "forward"]
    caller = min(max(in_model, default=-1) + 1, len(frames) - 1)
    return frames[caller].location
