"""What a rule is, and what it answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from sdp_profile.errors import InputError
from sdp_profile.job import Job
from sdp_profile.model.evidence import CallerLine
from sdp_profile.model.severity import SEVERITIES, Severity
from sdp_profile.replay.edits import Edit
from sdp_profile.text.wording import measured

Cause = Literal[
    "preprocessing",
    "storage",
    "input",
    "compute",
    "communication",
    "checkpoint",
    "gc",
    "memory",
    "hang",
    "crash",
    "uneven_inputs",
    "configuration",
    "validation",
    "compilation",
    "contention",
    "correctness",
    "padding",
    "stage_imbalance",
    "bubble",
    "routing",
    "other",
]
# What a finding says is lost. Findings about the same loss become one: see sdp_profile/findings/merging.py.
Loss = Literal[
    "failure",
    "input",
    "compute",
    "launches",
    "communication",
    "peer_wait",
    "checkpoint",
    "gc",
    "other",
    "cores",  # queueing for them, which shows in other losses too
    "validation",
    "compilation",
    "idle_gpu",  # only a symptom, which any other loss explains
]
# How much of its loss a finding explains. An earlier role leads a later one, whichever rules they come from.
Role = Literal[
    "main",
    "partial",  # it accounts for some of the loss, or saw it only indirectly
    "remark",  # it adds a detail to what another rule finds
]
CRITICAL_SHARE = 0.25  # of the step


@dataclass(frozen=True, kw_only=True)
class Finding:
    summary: str
    severity: Severity = "warning"
    cause: Cause = "other"
    ranks: tuple[int, ...] = ()  # those at fault, not those that waited
    saving_s: float | None = None
    evidence: tuple[str, ...] = ()
    advice: str = ""
    location: str | None = None  # the line of the user's code to look at, as `path:line`
    rule: str = ""  # filled in when the rule is run
    also_seen_by: tuple[str, ...] = field(default=(), repr=False)  # the rules whose findings were merged into this
    # The what-if behind `saving_s`, so that all fixes can be replayed together.
    fix: Edit | None = field(default=None, repr=False, compare=False)
    outside_step_s: float = field(default=0.0, repr=False)  # the part of `saving_s` that the mean step leaves out
    loss: Loss | None = field(default=None, repr=False)  # without one, the finding always stands alone
    role: Role = field(default="main", repr=False)
    fails_in_s: float | None = field(default=None, repr=False)  # until something runs out, and ends the job
    attempt: int | None = field(default=None, repr=False)  # of a failure: each attempt's is a loss of its own
    from_silence: bool = field(default=False, repr=False)  # a recording that has failed would look the same
    precedence: int = field(default=0, repr=False, compare=False)  # it has no effect, but released rules may pass it

    def __post_init__(self) -> None:
        for value, valid in ((self.severity, SEVERITIES), (self.cause, get_args(Cause))):
            if value not in valid:
                raise ValueError(f"{value!r} is not one of {', '.join(valid)}")
        evidence = [self.evidence] if isinstance(self.evidence, str) else self.evidence
        lines = (line if isinstance(line, CallerLine) else str(line) for line in evidence)
        object.__setattr__(self, "evidence", tuple(lines))
        object.__setattr__(self, "ranks", tuple(sorted(map(int, self.ranks))))

    @property
    def saving_in_step_s(self) -> float | None:
        """What the mean step would lose. It leaves out validation and warm-up, and so what is saved there."""
        return None if self.saving_s is None else self.saving_s - self.outside_step_s

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "severity": self.severity,
            "cause": self.cause,
            "ranks": list(self.ranks),
            "saving_s": measured(self.saving_s),
            "summary": self.summary,
            "evidence": list(map(str, self.evidence)),
            "advice": self.advice,
            "location": self.location,
        }

    def __str__(self) -> str:
        return f"{self.severity}: {self.summary} {self.advice}".strip()


@dataclass(frozen=True)
class Passed:
    detail: str = ""


@dataclass(frozen=True)
class Skipped:
    reason: str  # the data that was missing


Verdict = Finding | Sequence[Finding] | Passed | Skipped


def parameter(default: float, meaning: str, most: float = math.inf, zero: bool = False) -> Any:
    """A rule's field: a number above zero, or from zero on, up to `most`."""
    return field(default=default, metadata={"meaning": meaning, "most": most, "zero": zero})


def percentage(default: float, meaning: str) -> Any:
    return parameter(default, meaning, most=100, zero=True)


def min_saving_parameter(default: float = 10) -> Any:
    return percentage(default, "with steps: the least share of the step, in %, that the fix must save")


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """Subclasses are frozen dataclasses whose fields are their thresholds and whose docstring is their manual."""

    @abstractmethod
    def check(self, job: Job) -> Verdict:
        """Judge a job. It keeps no state, because live use is the same call on a recent window."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def __post_init__(self) -> None:
        for item in fields(self):
            if "most" in item.metadata:
                self._check_range(item.name, item.metadata["most"], item.metadata["zero"])

    def _check_range(self, name: str, most: float, zero_allowed: bool) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        if is_number and 0 <= value <= most and (value > 0 or zero_allowed):
            return
        limits = "from 0" if zero_allowed else "above 0"
        if most < math.inf:
            limits += f" to {most:g}"
        raise InputError(f"{self.name}: {name} must be a number {limits}, not {value!r}")


def severity_of(share: float) -> Severity:
    """For a loss that is worth reporting, by its share of the step."""
    return "critical" if share >= CRITICAL_SHARE else "warning"
