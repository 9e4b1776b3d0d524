"""Why a job in which no rule found a problem may still not be called healthy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sdp_profile.analysis.layout import waits_inside_compute
from sdp_profile.job import Job
from sdp_profile.readers.gpu_timeline.gpu import MOST_MISSING
from sdp_profile.text.wording import counted, duration, measured, percent, rank_list
from sdp_rules.rule import CRITICAL_SHARE, Finding

LEAST_STEPS = 10  # steady ones; fewer show no stall that comes now and then
MOST_UNEXPLAINED_SHARE = CRITICAL_SHARE  # of the step; more could hide a critical loss
LEAST_COMPUTE_SHARE = 0.5
_MOST_OUTSIDE_SHARE = 0.5  # of the wall time, before the first step or after the last
_USUAL_START_AND_EXIT_S = 30  # importing torch and a framework can take this long


@dataclass(frozen=True)
class Doubt:
    unexplained: str
    how_to_measure: str


def doubts_about(job: Job, findings: Sequence[Finding]) -> list[Doubt]:
    """The weightiest first. An empty list means that the measurements account for the time."""
    if job.step_time is None:
        return [_without_steps(job), *filter(None, [_copying_gpu(job)])]
    doubts = [_large_note(job, findings), *(check(job) for check in _CHECKS)]
    return [doubt for doubt in doubts if doubt is not None]


def gpu_idle_share(job: Job) -> float | None:
    """The mean over GPUs, from the most exact source that there is."""
    devices, grid = job.run.devices, job.grid
    if devices["span_s"].sum() > 0:
        whole = devices.dropna(subset="idle_s")
        return None if whole.empty else measured(whole["idle_s"].sum() / whole["span_s"].sum())
    if job.on_cpu:  # the host's GPUs are another job's
        return None
    busy = job.counters.loc[job.counters["name"] == "gpu_percent", "value"]
    if len(busy):
        return measured(1 - busy.mean() / 100)
    if grid is not None and grid.has("starved_s"):
        return measured(job.share(grid.measured_mean(grid["starved_s"])))
    return None


def idle_within_compute(job: Job) -> float:
    """The least share of the step that counts as compute while the GPU does nothing."""
    idle, compute = gpu_idle_share(job), job.breakdown["compute"]
    if idle is None or compute is None:
        return 0.0
    return max(idle - (1 - compute), 0.0)


def _without_steps(job: Job) -> Doubt:
    if len(job.run.devices):
        return _trace_without_steps(job)
    seen = "no training step was recorded"
    if job.run.flight_dumps:
        seen = "no collective in these dumps is waiting, and they do not time the steps"
    if job.run.ranks.empty and len(job.run.counters):
        seen = "there are only system samples, which do not show what a step waits for"
    return Doubt(seen, "Record the job with `sdp-profile run`, and mark an unusual loop with `sdp_profile.step()`.")


def _trace_without_steps(job: Job) -> Doubt:
    seen = "the trace has no steps"
    if (idle := gpu_idle_share(job)) is not None:
        seen += f". Over its whole span, the GPU is idle for {percent(idle)} of the time"
    return Doubt(seen, "Mark the steps as the notice says, or record the job with `sdp-profile run`.")


def _large_note(job: Job, findings: Sequence[Finding]) -> Doubt | None:
    # A note about time outside the step, such as a final evaluation, leaves no doubt about the step.
    shares = [job.share(finding.saving_in_step_s or 0.0) for finding in findings]
    share = max((share for share in shares if share > MOST_UNEXPLAINED_SHARE), default=None)
    if share is None:
        return None
    return Doubt(
        f"a note below is about {percent(share)} of the step, but its evidence is too weak for a warning",
        "Record more steps of all ranks, or try its advice and use `sdp-profile compare`.",
    )


def _unknown_phase(job: Job) -> Doubt | None:
    share = job.breakdown["other"] or 0.0
    if share <= MOST_UNEXPLAINED_SHARE:
        return None
    how = "Record the job with `sdp-profile run`, which samples the lines of the loop."
    if len(job.run.lines):
        how = "Put `sdp_profile.span()` around the parts of the loop outside the model."
    return Doubt(f"{percent(share)} of the step is in no known phase", how)


def _idle_gpu(job: Job) -> Doubt | None:
    idle = gpu_idle_share(job)
    how = job.for_framework(
        torch="A torch.profiler trace of a few steps, with `with_stack=True`, shows what the host does in the gaps.",
        tensorflow="`sdp-profile run --capture` shows what the host does in the gaps.",
    )
    if idle_within_compute(job) > MOST_UNEXPLAINED_SHARE:
        return Doubt(f"the GPU is idle for {percent(idle)} of the time, much of it within what counts as compute", how)
    if len(job.run.devices) and idle is not None and idle > MOST_UNEXPLAINED_SHARE:
        return Doubt(f"the GPU is idle for {percent(idle)} of the time, and no rule found one cause for that", how)
    return None


def _missing_gpu_records(job: Job) -> Doubt | None:
    """Beside a recording, a trace only adds detail."""
    devices = job.run.devices
    is_recorded = (job.run.ranks["pid"] >= 0).any()
    if job.on_cpu or is_recorded:
        return None
    lacking = devices["idle_s"].isna() | (devices["missing_share"] > MOST_MISSING)
    if not lacking.any():
        return None
    return Doubt(
        f"GPU records are missing on {rank_list(devices['rank'][lacking])}, so what the GPU did is not known",
        "Profile again, with the GPU's activity and for fewer steps.",
    )


def _copying_gpu(job: Job) -> Doubt | None:
    """The breakdown counts the copies that kernels wait for as compute."""
    devices = job.run.devices.dropna(subset="idle_s")
    if not devices["span_s"].sum() > 0:
        return None
    share = 1 - devices[["idle_s", "compute_s", "exposed_communication_s"]].sum().sum() / devices["span_s"].sum()
    if share <= MOST_UNEXPLAINED_SHARE:
        return None
    return Doubt(
        f"for {percent(share)} of the time the GPU only copies",
        "Look for copies among the top kernels, and make them from pinned memory on a stream of their own.",
    )


def _little_compute(job: Job) -> Doubt | None:
    compute = job.breakdown["compute"]
    if compute is None:
        return Doubt("the time in the model was not measured", "Record the job with `sdp-profile run`.")
    if compute + (job.breakdown["other"] or 0.0) >= LEAST_COMPUTE_SHARE:
        return None
    return Doubt(
        f"only {percent(compute)} of the step is compute, and no rule found a cause for the rest",
        "Record more steps, and start from the largest wait in the breakdown below.",
    )


def _few_steps(job: Job) -> Doubt | None:
    assert job.grid is not None
    if job.grid.step_count >= LEAST_STEPS:
        return None
    return Doubt(f"only {counted(job.grid.step_count, 'steady step')} can be judged", "Record 50 steps or more.")


def _missing_ranks(job: Job) -> Doubt | None:
    assert job.grid is not None
    missing = set(range(job.grid.world_size)) - set(map(int, job.grid.ranks))
    if not missing:
        return None
    return Doubt(
        f"the steps of {rank_list(missing)} are missing, so a straggler there would look like transfer",
        "Give the report the traces of all ranks.",
    )


def _hidden_collectives(job: Job) -> Doubt | None:
    is_hidden = job.run.facts.collectives_hidden or waits_inside_compute(job.run)
    if not is_hidden or (job.run.world_size or 1) == 1:
        return None
    return Doubt(
        "waiting for collectives cannot be told from compute",
        job.for_framework(
            torch="Add a torch.profiler trace of a few steps to the report's paths.",
            tensorflow="Record a few steps with jit_compile=False.",
        ),
    )


def _not_replayed(job: Job) -> Doubt | None:
    if not (job.model_parallelism and job.replay_obstacle):
        return None
    return Doubt(
        f"its ranks could not be compared: {job.replay_obstacle}",
        "Record all its ranks with this release's `sdp-profile run`.",
    )


def _mostly_outside_steps(job: Job) -> Doubt | None:
    if job.ledger is None or job.run.state == "running":
        return None
    seconds = job.ledger.seconds
    before_s, after_s = seconds["startup"] or 0.0, seconds["shutdown"] or 0.0
    outside_s = before_s + after_s
    if outside_s <= max(_USUAL_START_AND_EXIT_S, _MOST_OUTSIDE_SHARE * job.ledger.wall_s):
        return None
    return Doubt(
        f"{percent(outside_s / job.ledger.wall_s)} of the wall time is outside training: {duration(before_s)} before "
        f"the first steady step and {duration(after_s)} after the last",
        "If the real job is as short as this one, time those parts with a Python profiler.",
    )


def _unfinished(job: Job) -> Doubt | None:
    if job.run.state != "interrupted":
        return None
    return Doubt("the job did not finish, and the recording does not show why", "Look in its launcher's log.")


_CHECKS: tuple[Callable[[Job], Doubt | None], ...] = (
    _unfinished,
    _missing_gpu_records,
    _idle_gpu,
    _unknown_phase,
    _copying_gpu,
    _little_compute,
    _few_steps,
    _missing_ranks,
    _hidden_collectives,
    _not_replayed,
    _mostly_outside_steps,
)
