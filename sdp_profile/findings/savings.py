"""What several fixes save together."""

from collections.abc import Iterable

from sdp_profile.job import Job
from sdp_profile.replay.edits import together
from sdp_profile.text.wording import measured
from sdp_rules import Finding


def combined_saving_s(job: Job, findings: Iterable[Finding]) -> float | None:
    """Seconds a step. Savings within the step overlap, so they are replayed together. Those outside it add."""
    fixes, alone_s, outside_s = [], [], 0.0
    for finding in findings:
        if (saving_s := measured(finding.saving_in_step_s)) is None:
            continue
        outside_s += finding.outside_step_s
        if finding.fix is not None:
            fixes.append(finding.fix)
        else:
            alone_s.append(saving_s)
    if fixes and (replayed_s := job.saving_s(together(fixes))) is not None:
        alone_s.append(replayed_s)
    if not alone_s:
        return None
    return max(alone_s) + outside_s
