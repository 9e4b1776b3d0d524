"""What the Hang and Crash rules share: which rank failed of its own accord, and whether inputs were uneven."""

import math
import re
import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sdp_profile.analysis.rank_states import DDP_CONSTRUCTOR, Attempt, ErrorNote, Position, RankState
from sdp_profile.job import Job
from sdp_profile.model.evidence import caller_lines
from sdp_profile.text.wording import counted, name_list, rank_list
from sdp_rules.rule import Finding, Skipped
from sdp_rules.shared import exceptions
from sdp_rules.shared.wording import verb

NOT_RECORDED = Skipped("it needs a recording made by sdp-profile")
_MOST_FINDINGS = 3
# For ranks that wait in these functions of torch.distributed, or in DDP's constructor.
START_UP_ADVICE = {
    "init_process_group": "Not every rank has joined. Start as many processes as the world size says, each with its "
    "own rank and the same MASTER_ADDR and MASTER_PORT, which every host must be able to reach. With several "
    "network interfaces, set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.",
    "new_group": "Call new_group on every rank, for every group and in the same order, even on ranks that are not "
    "members.",
    DDP_CONSTRUCTOR: "Wrap the same model in DistributedDataParallel on every rank, at the same point. On GPUs, call "
    "torch.cuda.set_device(local_rank) first.",
}
# What a rank raises because another one has gone or does not come, or because the job is being taken down.
_SECONDARY_TYPES = ("RuntimeError", "DistBackendError", "DistNetworkError", "DistStoreError", "DistError")
_SECONDARY_TYPES_OF_TENSORFLOW = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")
_SECONDARY_MESSAGE_OF_TENSORFLOW = re.compile("collective|coordination|/job:|cluster", re.IGNORECASE)
_SECONDARY_MESSAGE = re.compile(
    r"Connection closed by peer|gloo/transport|Operation timed out!|pair closure"
    r"|remote process exited|ncclRemoteError|communicator was aborted|collective operation timeout|monitoredBarrier"
    r"|Connection was likely closed|killed by signal: (Terminated|Interrupt)"
    r"|^smddp: (timed out|.*This rank was in)",
    re.IGNORECASE | re.DOTALL,
)
# A loader, a download or a logger fails with these words too, so they count only from torch.distributed.
_LOST_CONNECTION = re.compile(
    r"(closed|reset) by (remote )?peer|failed to (recv|send)|timed out (waiting|after)|(wait|socket) timeout",
    re.IGNORECASE,
)
_BACKEND = re.compile(r"\b(gloo|nccl)\b", re.IGNORECASE)
_TIMEOUT = re.compile("timed? ?out", re.IGNORECASE)
_HEADLINE_LENGTH = 200  # further on, a message quotes stacks and settings that mention timeouts anyway
_STOP_SIGNALS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def is_recorded(job: Job) -> bool:
    return bool((job.run.ranks["pid"] >= 0).any()) or any(event.kind == "exit" for event in job.run.events)


def is_secondary_failure(rank: RankState) -> bool:
    """Whether its failure only follows from another rank's."""
    if rank.exception is not None:
        return is_secondary_error(rank.exception)
    # NCCL's watchdog aborts a rank after its timeout, and also when the rank's own GPU has failed.
    return rank.status == -signal.SIGABRT and rank.halt is not None and rank.device_error is None


def is_secondary_error(error: ErrorNote) -> bool:
    if error.type in _SECONDARY_TYPES_OF_TENSORFLOW:
        return bool(_SECONDARY_MESSAGE_OF_TENSORFLOW.search(error.message))
    if error.type not in _SECONDARY_TYPES:
        return False
    if _SECONDARY_MESSAGE.search(error.message):
        return True
    is_distributed = error.type != "RuntimeError" or bool(_BACKEND.search(error.message))
    return is_distributed and bool(_LOST_CONNECTION.search(error.message))


def timed_out(rank: RankState) -> bool:
    if not is_secondary_failure(rank):
        return False
    return rank.exception is None or bool(_TIMEOUT.search(rank.exception.message[:_HEADLINE_LENGTH]))


def was_told_to_stop(rank: RankState) -> bool:
    if rank.exception is not None:
        return rank.exception.type in ("KeyboardInterrupt", "SignalException")
    return rank.status in _STOP_SIGNALS


def first_end_s(attempt: Attempt) -> float:
    """When the attempt began to come apart."""
    ends = [rank.ended_s for rank in attempt.ranks if rank.ended_s is not None and not rank.exited_cleanly]
    return min([*ends, attempt.stop_s or math.inf])


def signal_name(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"


def named(ranks: Iterable[RankState]) -> str:
    return rank_list(rank.rank for rank in ranks)


def on_hosts(attempt: Attempt, ranks: Iterable[RankState]) -> str:
    several = len({rank.host for rank in attempt.ranks}) > 1
    return f" on {name_list(rank.host for rank in ranks)}" if several else ""


def stack_lines(rank: RankState, stack: Sequence[str]) -> list[str]:
    if not stack:
        return []
    return [f"Rank {rank.rank}: {stack[0]}", *caller_lines(stack[1:])]


def stack_of(rank: RankState) -> Sequence[str]:
    """Where it failed, or else where it stands."""
    if rank.exception is not None:
        return exceptions.stack(rank.exception)
    return () if rank.halt is None else rank.halt.stack


def location_of(stack: Sequence[str]) -> str | None:
    """`path:line` of the user's innermost frame, or of a library's if the user has none."""
    frames = [frame for frame in stack if exceptions.is_users(frame)] or stack
    return frames[0].rpartition(" in ")[0] if frames else None


def place_of(*ranks: RankState) -> str | None:
    """The line at which the first of the ranks that can tell failed, or stands."""
    return next((place for rank in ranks if (place := location_of(stack_of(rank)))), None)


def start_up_advice(ranks: Iterable[RankState]) -> str | None:
    waits = {rank.halt.collective for rank in ranks if rank.halt is not None}
    return next((advice for wait, advice in START_UP_ADVICE.items() if wait in waits), None)


def uneven_inputs(attempt: Attempt, blocked: Sequence[RankState]) -> Finding | None:
    """Some ranks are past the end of their data while `blocked` ones still train, and wait for them."""
    training = [rank for rank in blocked if rank.position.in_loop and not rank.position.out_of_batches]
    if not training:
        return None
    behind = min(training, key=lambda rank: (rank.position.passes_ended or 0, rank.position.loops_left))
    done = [rank for rank in attempt.ranks if _has_run_out(rank, behind.position, rank in blocked)]
    if not done:
        return None
    rest = [rank for rank in attempt.ranks if rank not in done]
    return uneven_finding(done, rest, _batch_counts(done, behind))


def _batch_counts(done: Sequence[RankState], behind: RankState) -> str:
    first = done[0]
    short, long = first.facts.first_pass_batches, behind.facts.first_pass_batches
    if short is not None and long is not None and short != long:  # nothing held the ranks together at an epoch's end
        return (
            f"The last batch of an epoch is number {short:,} on rank {first.rank}, and number {long:,} on rank "
            f"{behind.rank}."
        )
    who = named(done).capitalize()
    if first.position.out_of_batches and behind.position.pass_batches:
        return (
            f"{who} ran out after batch {first.position.pass_batches:,}; "
            f"rank {behind.rank} is at batch {behind.position.pass_batches:,} of its epoch."
        )
    return f"{who} left the loop after {counted(first.position.step, 'step')}; rank {behind.rank} has begun another."


def uneven_finding(done: Sequence[RankState], rest: Sequence[RankState], counts: str) -> Finding:
    """The smaller group is at fault."""
    if len(rest) < len(done):
        odd, amount, others = rest, "more", done
    else:
        odd, amount, others = done, "fewer", rest
    advice = (
        "Give every rank the same number of batches, with DistributedSampler or shards cut to equal length, or run the "
        "loop under `with model.join():`. A sampler of your own must shuffle with the same seed on all ranks, so that "
        "each builds the same list of batches."
    )
    if done[0].facts.framework == "tensorflow":
        advice = "Give every worker the same number of batches: repeat() the dataset, and set the steps of an epoch."
    position = done[0].position
    location = position.loop or place_of(*rest, *done)
    if position.passes_ended is None and position.breaks:  # without a loader, a `break` looks the same
        advice = f"If a `break` ended the loop, decide on it together: all-reduce a flag first. Otherwise: {advice}"
        location = position.breaks[0]
    return Finding(
        severity="critical",
        cause="uneven_inputs",
        ranks=tuple(rank.rank for rank in odd),
        summary=f"Inputs are uneven: {named(odd)} {verb(odd, 'has', 'have')} {amount} batches than {named(others)}.",
        evidence=(counts,),
        advice=advice,
        location=location,
    )


def _has_run_out(rank: RankState, training: Position, blocked: bool) -> bool:
    own = rank.position
    if rank.exception is not None and not is_secondary_failure(rank):
        return False
    if own.out_of_batches:
        return (own.passes_ended or 0) > (training.passes_ended or 0)
    # Without a loader that ends, the sign is a loop that this rank has left and the other has not.
    moved_on = blocked or not own.in_loop
    between_steps = own.step > 0 and not own.backwards
    return moved_on and between_steps and own.loops_left > training.loops_left


def across_attempts(job: Job, found: Sequence[tuple[Attempt, Finding]]) -> list[Finding]:
    """Newest first. A failure that the job came back from is a warning, and one that repeats is told once."""
    total = int(job.run.ranks["attempt"].nunique())
    times = Counter(_kind(attempt, finding) for attempt, finding in found)
    findings: dict[object, Finding] = {}
    for attempt, finding in reversed(found):
        kind, evidence = _kind(attempt, finding), list(finding.evidence)
        if not attempt.is_last:
            evidence.append(f"This ended attempt {attempt.number + 1} of {total}; the job was started again.")
        if times[kind] > 1:
            evidence.append(f"{times[kind]} attempts have ended in this way.")
        recovered = not attempt.is_last and finding.severity == "critical"
        severity = "warning" if recovered else finding.severity
        findings.setdefault(
            kind, replace(finding, severity=severity, evidence=tuple(evidence), loss="failure", attempt=attempt.number)
        )
    return list(findings.values())[:_MOST_FINDINGS]


def _kind(attempt: Attempt, finding: Finding) -> object:
    """What the repeats of one failure have in common."""
    endings = frozenset(_ending(rank) for rank in attempt.ranks if rank.rank in finding.ranks)
    return finding.cause, finding.ranks, finding.location, endings


def _ending(rank: RankState) -> object:
    if rank.exception is None:
        return rank.status, rank.process_state
    return re.sub(r"\d+", "", exceptions.headline(rank.exception))  # sizes, ports and steps differ between repeats
