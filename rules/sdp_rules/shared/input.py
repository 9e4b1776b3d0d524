"""The finding about slow input, which several rules share."""

from sdp_profile.job import Job
from sdp_profile.replay.edits import without
from sdp_profile.text.wording import duration, name_list, percent, rank_list
from sdp_rules.rule import Cause, Finding, Passed, severity_of
from sdp_rules.shared.input_loss import InputLoss
from sdp_rules.shared.input_remedies import own_shards, remedy_for
from sdp_rules.shared.remedy import AT_MOST
from sdp_rules.shared.tf_data import pipeline_advice
from sdp_rules.shared.wording import verb

_DOING: dict[Cause, str] = {
    "preprocessing": "preparing batches on the CPU",
    "storage": "blocked reading its data",
    "input": "waiting for its loader",
}
_WHY: dict[Cause, str] = {"preprocessing": "preprocessing is too slow", "storage": "the loader is blocked reading"}
_CROWDED = 0.25  # of the step; a rank that queues for so long loses its core at any point of it
_FETCH_S = 0.001  # tf.data can take this long to hand over a batch that is ready, which is much of a toy model's step
_FASTER_READS = 2  # times a straggler's rate; less is not worth a figure


def has_input_times(job: Job) -> bool:
    return job.grid is not None and job.grid.has("input_s")


def input_finding(job: Job, min_saving: float) -> tuple[Finding, InputLoss] | Passed:
    """The finding about input wait, whatever its cause, if removing the wait is worth `min_saving` percent."""
    assert job.grid is not None
    wait_s = job.grid.rank_means(job.grid.known("input_s"))
    least = min_saving / 100
    at_fault = [job.share(own_s) >= least or own_s >= wait_s.max() / 2 for own_s in wait_s]
    loss = InputLoss.of(job, tuple(map(int, job.grid.ranks[at_fault])))
    most_s = job.saving_s(without("input", loss.ranks))
    share = job.share(loss.loading.wait_s if most_s is None else most_s)
    if not share >= least or not loss.loading.wait_s:
        return Passed(f"input wait costs {percent(share)} of the step")
    if job.uses_tensorflow and not job.share(loss.loading.wait_s - _least_wait_s(loss)) >= least:
        return Passed("input wait is little more than what any fetch from tf.data takes")
    if (own_share := _share_without_queueing(loss)) < least:
        return Passed(f"without the queueing for a core, input wait is {percent(own_share)} of the step")

    remedy = remedy_for(loss)
    saving_s = job.saving_s(remedy.fix)
    if len(loss.ranks) == len(job.grid.ranks):
        summary = "Training waits for input"
    else:
        summary = f"{rank_list(loss.ranks).capitalize()} {verb(loss.ranks, 'waits', 'wait')} for input"
    if why := remedy.why or _WHY.get(loss.cause):
        summary += f": {why}"
    finding = Finding(
        severity=severity_of(share if saving_s is None else job.share(saving_s)),
        cause=remedy.cause or loss.cause,
        ranks=loss.ranks,
        saving_s=saving_s,
        summary=f"{summary}.",
        evidence=(loss.evidence(), *remedy.evidence),
        advice=remedy.advice,
        location=remedy.location or loss.location,
        fix=remedy.fix,
        loss="input",
    )
    return finding, loss


def _least_wait_s(loss: InputLoss) -> float:
    return _FETCH_S * max(loss.mean_of("batches"), 1)


def _share_without_queueing(loss: InputLoss) -> float:
    """A thread that loses its core while it fetches a batch would have lost it anyway."""
    if not loss.loading.queued_s:
        return 1.0
    step_s, preempted_s = loss.mean_of("step_s"), loss.mean_of("preempted_s")
    own_s = loss.loading.wait_s - loss.loading.queued_s
    if preempted_s > max(_CROWDED * step_s, loss.loading.wait_s):
        # Waiting for the GIL while its holder queues looks like a blocked read, so only the typical step counts.
        own_s = min(own_s, loss.grid.median(loss.grid.known("input_s")[:, loss.columns]))
    return own_s / max(step_s - preempted_s, 1e-9)


def late_for_input(job: Job, ranks: tuple[int, ...], peers_s: float) -> Finding:
    """Why a straggler waits for input. The summary completes "it ...". Without a fix, it becomes like its peers."""
    loss = InputLoss.of(job, ranks)
    evidence = f"{loss.evidence()} Its peers wait {duration(peers_s)}."
    if remedy := own_shards(loss):
        return Finding(
            cause=loss.cause,
            summary="loads the batches of all ranks",
            evidence=(evidence, *remedy.evidence),
            advice=remedy.advice,
            location=loss.location,
            fix=remedy.fix,
        )
    advice = f"Compare its shard of the data and its loader with the others', and even out their cost. {AT_MOST}"
    if loss.cause == "storage":
        peers = InputLoss.of(job, tuple(int(rank) for rank in loss.grid.ranks if rank not in ranks))
        ratio = peers.loading.read_bytes_s / loss.loading.read_bytes_s
        pace = f"read at {ratio:,.0f} times its rate" if ratio >= _FASTER_READS else "are not held up by theirs"
        hosts = name_list(job.hosts_of(ranks)) or "its host"
        advice = f"Check the storage mounted on {hosts}; the other ranks {pace}. Or copy its data to a local disk."
    if job.uses_tensorflow:
        advice = f"{advice} {pipeline_advice(loss.pipeline.stages, loss.cause)}"
    return Finding(
        cause=loss.cause,
        summary=f"is {_DOING[loss.cause]}",
        evidence=(evidence,),
        advice=advice,
        location=loss.location,
    )
