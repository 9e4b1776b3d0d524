"""The ways in which validation can be needlessly slow, each with its remedy and what that saves."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sdp_profile.analysis.validation import ValidationCost
from sdp_profile.job import Job
from sdp_profile.text.wording import counted, duration, percent, rank_list
from sdp_rules.shared.wording import verb

_BUSY = 0.5  # of the slowest rank's time: a rank that validates for less mostly waits
_LEAST_WAIT = 0.2  # of validation; any loader takes a little
_ON_CPU = 0.5  # of the time spent loading
_MOSTLY = 0.5
_MOST_WORKERS = 8  # each holds batches in memory, and has to be started
_SMALL_BATCH = 0.25  # of training's; without gradients a batch needs less memory, not more


@dataclass(frozen=True, kw_only=True)
class Remedy:
    problem: str  # completes "Validation takes 40% of the time, and ..."
    evidence: str
    advice: str
    saved_s: float  # over the whole job
    ranks: tuple[int, ...]
    phases: tuple[str, ...] = ("validation", "validation_input")  # whose samples show the line


def busy_ranks(cost: ValidationCost) -> tuple[int, ...]:
    return tuple(cost.own_s.index[cost.own_s >= _BUSY * cost.own_s.max()].tolist())


def _left_to_some_ranks(job: Job, cost: ValidationCost) -> Remedy | None:
    ranks = busy_ranks(cost)
    if len(ranks) == len(cost.own_s) or job.model_parallelism:  # the parts of one model cannot share out samples
        return None
    others_s = cost.own_s.drop(list(ranks)).mean()
    how = job.for_framework(torch="a DistributedSampler or data[rank::world_size]", tensorflow="Dataset.shard")
    return Remedy(
        problem=f"{rank_list(ranks)} {verb(ranks, 'does', 'do')} it while the others wait",
        evidence=f"Validating takes {duration(cost.own_s.max())} there, and {duration(others_s)} on the other ranks.",
        advice=f"Shard the validation data evenly across all ranks, with {how}, and combine their results with one "
        "all_reduce at the end.",
        saved_s=float(cost.own_s.max() - cost.own_s.mean()),
        ranks=ranks,
    )


def _repeated_on_each_rank(job: Job, cost: ValidationCost) -> Remedy | None:
    if not cost.same_samples or job.model_parallelism:
        return None
    ranks = len(cost.own_s)
    return Remedy(
        problem="every rank validates the same samples",
        evidence=f"The first batches of a pass have the same checksums on all {ranks:,} ranks.",
        advice="Shard the validation data: give its loader a DistributedSampler(shuffle=False), and combine the "
        "ranks' results with one all_reduce at the end.",
        saved_s=float(cost.own_s.max()) * (1 - 1 / ranks),
        ranks=job.all_ranks,
    )


def _starved(job: Job, cost: ValidationCost) -> Remedy | None:
    noted, slowest = cost.loader_pass, cost.own_s.idxmax()
    if noted is None:
        return None
    wait_s = float(cost.input_s[slowest])
    model_s = max(float(cost.own_s[slowest]) - wait_s, 0.0)
    if noted.loader.persistent_workers:  # they start in the first pass alone, and no setting spares that
        wait_s -= cost.first_extra_input_s
    if wait_s < _LEAST_WAIT * cost.total_s:
        return None
    workers = noted.loader.num_workers or 0
    load_s = wait_s
    if workers:
        load_s = (noted.load_s or 0.0) * cost.count
    doing, cpu_share = "", 1.0
    if noted.load_s and noted.load_cpu_s is not None:
        cpu_share = min(noted.load_cpu_s / max(noted.load_s - (noted.load_queued_s or 0.0), 1e-9), 1.0)
        doing = ", which is busy on the CPU" if cpu_share >= _ON_CPU else ", which is blocked, as on reads"
    loading = _Loading(workers, bool(noted.loader.persistent_workers), noted.batches or 1, load_s, cpu_share)
    advice, saved_s = _loader_advice(loading, wait_s, model_s, cost.count, _cores_a_rank(job, cost))
    settings = f"It has num_workers={workers} and batch_size={noted.loader.batch_size}"
    if job.run.facts.loader is not None:
        settings += f", against {job.workers} and {job.loader.batch_size} for training"
    return Remedy(
        problem="it waits for its own loader",
        evidence=f"{percent(wait_s / cost.total_s)} of it is spent waiting for the loader{doing}. {settings}.",
        advice=advice,
        saved_s=saved_s,
        ranks=busy_ranks(cost),
        phases=("validation_input",),
    )


def _slow_pipeline(job: Job, cost: ValidationCost) -> Remedy | None:
    wait_s = float(cost.input_s[cost.own_s.idxmax()])
    if not job.uses_tensorflow or wait_s < _LEAST_WAIT * cost.total_s:
        return None
    return Remedy(
        problem="it waits for its own tf.data pipeline",
        evidence=f"{percent(wait_s / cost.total_s)} of it is spent waiting for batches.",
        advice="End the validation pipeline with cache() and prefetch(tf.data.AUTOTUNE), and give its map "
        "num_parallel_calls. The saving is that of the cache, which helps from the second pass on.",
        saved_s=wait_s * (1 - 1 / cost.count),
        ranks=busy_ranks(cost),
        phases=("validation_input",),
    )


@dataclass(frozen=True)
class _Loading:
    workers: int
    persistent: bool
    batches: int  # in a pass
    load_s: float  # of all workers and passes
    cpu_share: float


def _loader_advice(loading: _Loading, wait_s: float, model_s: float, passes: int, cores: float) -> tuple[str, float]:
    def wait_with_s(workers: int) -> float:
        """Nothing hides a pass's first batch. Workers share the cores with the model."""
        first_s = loading.load_s / loading.batches
        loaded_s = loading.load_s / loading.batches * math.ceil(loading.batches / workers)
        on_cores_s = (loading.load_s * loading.cpu_share + model_s) / cores
        return max(first_s, loaded_s - model_s, on_cores_s - model_s)

    if loading.workers and not loading.persistent and passes > 1:
        starting_s = wait_s - wait_with_s(loading.workers)
        if starting_s > wait_s / 2:
            advice = "Build the validation loader once, with persistent_workers=True: its workers start for each pass."
            return advice, starting_s * (1 - 1 / passes)
    counts = range(loading.workers + 1, max(_MOST_WORKERS, 2 * loading.workers) + 1)
    best = min(counts, key=wait_with_s)
    saved_s = min(wait_s, wait_with_s(loading.workers or 1) + model_s) - wait_with_s(best)
    if saved_s < _LEAST_WAIT * wait_s:
        advice = "More workers would help little. Prepare the validation samples once and keep them, which saves at "
        return advice + "most the wait.", wait_s * (1 - 1 / passes)
    persistent = " and persistent_workers=True" if passes > 1 and not loading.persistent else ""
    advice = f"Give the validation loader num_workers={best}{persistent}, and build it only once."
    return f"{advice} The saving is an upper bound, since it leaves out starting the workers.", saved_s


def _cores_a_rank(job: Job, cost: ValidationCost) -> float:
    """For each rank that validates, on the fullest node. Without the host's size, a rank is taken to have two."""
    validating = job.ranks["node"].reindex(list(busy_ranks(cost))).value_counts()
    cores = (job.run.nodes.set_index("node")["cores"] / validating).min()
    return 2.0 if math.isnan(cores) else float(cores)


def _in_small_batches(job: Job, cost: ValidationCost) -> Remedy | None:
    noted, training = cost.loader_pass, job.loader.batch_size
    if noted is None or not noted.loader.batch_size or not training:
        return None
    ratio = noted.loader.batch_size / training
    if ratio > _SMALL_BATCH:
        return None
    slowest = cost.own_s.idxmax()
    return Remedy(
        problem="it runs in small batches",
        evidence=f"Its batches hold {counted(noted.loader.batch_size, 'sample')}, against {training:,} in training.",
        advice=f"Give the validation loader batch_size={training} or more. The saving is an upper bound, which holds "
        "if a larger batch takes no longer.",
        saved_s=max(float(cost.own_s[slowest] - cost.input_s[slowest]), 0.0) * (1 - ratio),
        ranks=busy_ranks(cost),
        phases=("validation",),
    )


def _over_the_training_data(_job: Job, cost: ValidationCost) -> Remedy | None:
    if not cost.training_data_share > _MOSTLY:
        return None
    return Remedy(
        problem="most of that is a second pass over the training data",
        evidence=f"{percent(cost.training_data_share)} of its batches come from the loader that trains the model.",
        advice="Drop that pass: sum the training metrics in the training loop, from the outputs that it has anyway.",
        saved_s=cost.total_s * cost.training_data_share,
        ranks=busy_ranks(cost),
    )


_FAULTS: tuple[Callable[[Job, ValidationCost], Remedy | None], ...] = (
    _left_to_some_ranks,
    _repeated_on_each_rank,
    _starved,
    _slow_pipeline,
    _in_small_batches,
    _over_the_training_data,
)


def remedies(job: Job, cost: ValidationCost) -> list[Remedy]:
    """Those that keep the results on held-out data as they are. The one that saves most comes first."""
    found = [remedy for fault in _FAULTS if (remedy := fault(job, cost))]
    return sorted(found, key=lambda remedy: remedy.saved_s, reverse=True)
