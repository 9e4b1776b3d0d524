"""What to do about a wait for input. Each remedy has the evidence that calls for it, and its own what-if."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sdp_profile.analysis.loading import slowing_down
from sdp_profile.replay import loaders
from sdp_profile.replay.edits import Edit, together, without
from sdp_profile.text.wording import duration, rank_list, size
from sdp_rules.shared.input_loss import InputLoss
from sdp_rules.shared.line_kinds import conversion_advice, decodes_images
from sdp_rules.shared.remedy import AT_MOST, NEARLY_ALL, TELLING_SHARE, Remedy
from sdp_rules.shared.tf_data import KEEP_RUNNING, pipeline_advice, pipeline_evidence
from sdp_rules.shared.wording import verb
from sdp_rules.shared.worker_remedies import worker_remedy

_KEEP_WORKERS = "Set persistent_workers=True, so that the workers do not start again in every epoch."
_SHARD_FIRST = "If each rank goes through the whole stream and keeps its share, split the files among ranks instead."
_MOST_OF_IT = 0.5
_ELEMENT_BYTES = 4
_WASTEFUL_READS = 16  # times the batch's size; a photo that is scaled down to 224 pixels stays below
_LEAST_FILE_BYTES = 128 * 1024  # a sample; buffering alone can make a smaller read many times what was asked for
_CHEAP_SAMPLE_S = 50e-6  # nothing is decoded or read in this time, so it is the cost of indexing and collating
_MANY_SAMPLES = 64
_NOTHING = 0.05  # of a loading rank's wait


def remedy_for(loss: InputLoss) -> Remedy:
    if loss.job.uses_tensorflow:
        return _faster_pipeline(loss)
    for special in _SPECIAL_CASES:
        if remedy := special(loss):
            return remedy
    remedy = worker_remedy(loss)
    if loss.job.loader.is_stream and loss.grid.world_size > 1:
        remedy = replace(remedy, advice=f"{remedy.advice} {_SHARD_FIRST}")
    if not loss.restarts_workers or loss.epoch_start_share < TELLING_SHARE:
        return remedy
    fix = together([remedy.fix, _quick_epoch_starts(loss)])
    return replace(remedy, advice=f"{_KEEP_WORKERS} {remedy.advice}", fix=fix)


def _faster_pipeline(loss: InputLoss) -> Remedy:
    stages = loss.pipeline.stages
    if loss.epoch_start_share > _MOST_OF_IT and loss.grid.mean(loss.grid.epoch_starts) < TELLING_SHARE:
        why = "its tf.data pipeline is slow to start in every epoch"
        return Remedy(f"{KEEP_RUNNING} {AT_MOST}", _quick_epoch_starts(loss), pipeline_evidence(stages), why, "input")
    advice = f"{pipeline_advice(stages, loss.cause)} {AT_MOST}"
    return Remedy(advice, without("input", loss.ranks), pipeline_evidence(stages))


def own_shards(loss: InputLoss) -> Remedy | None:
    """Some ranks load for all, and send the batches on."""
    grid, collectives = loss.grid, loss.job.collectives
    peers = ~np.isin(grid.ranks, loss.ranks)
    if not peers.any() or not loss.loading.load_s > 0 or grid.known("load_s")[:, peers].any():
        return None
    peers_wait = grid.mean(grid.known("input_s")[:, peers]) > _NOTHING * loss.loading.wait_s
    if peers_wait or not collectives["operation"].isin(["broadcast", "scatter"]).any():
        return None
    return Remedy(
        advice="Let each rank read its own shard of the data. With Accelerate or Trainer, set dispatch_batches=False.",
        fix=loaders.own_shards,
        evidence=(f"The other ranks load nothing, and wait for what {rank_list(loss.ranks)} sends them.",),
        why=f"{verb(loss.ranks, 'it loads', 'they load')} the batches of all ranks",
    )


def _new_iterator_in_every_step(loss: InputLoss) -> Remedy | None:
    job = loss.job
    passes_end = job.run.facts.first_pass_batches is not None  # as where the whole dataset is one batch
    if passes_end or loss.grid.mean(loss.grid.epoch_starts) < NEARLY_ALL:
        return None
    if not job.workers and not (job.loader.is_stream or loss.outside_share > _MOST_OF_IT):
        return None
    fix = without("input", loss.ranks)
    if not job.workers and not job.loader.is_stream:
        fix = loaders.without_workers(loss.ranks, loss.grid.rank_means(loss.work_s))
    return Remedy(
        advice=(
            "Make the loader and its iterator once, before the loop, and call only next() in each step: "
            f"next(iter(loader)) starts the loader again for every batch. {AT_MOST}"
        ),
        fix=fix,
        evidence=("Every step begins a new pass over a loader, and none of them runs to its end.",),
        why="it starts its loader again in every step",
        cause="input",
        location=loss.sampled_location or job.loader.location,
    )


def _slow_epoch_starts(loss: InputLoss) -> Remedy | None:
    grid, loader = loss.grid, loss.job.loader
    if loss.epoch_start_share < _MOST_OF_IT:
        return None
    if not loss.job.workers and grid.mean(grid.epoch_starts) > TELLING_SHARE:
        return None  # with so few batches in an epoch, any slow loader would look like this
    fix = _quick_epoch_starts(loss)
    # Workers that stay still call a stream's __iter__ again, so what that does is not saved.
    extra_work_s = grid.mean((loss.work_s - grid.rank_medians(loss.work_s))[:, loss.columns])
    refills = loader.is_stream and extra_work_s > _MOST_OF_IT * loss.loading.wait_s
    if refills:
        advice = (
            "Make the stream's start cheaper: use a smaller shuffle buffer over shuffled shards, seek in place of "
            f"skipping samples, or repeat the data within one pass. {AT_MOST}"
        )
        return Remedy(advice, fix, why="its stream fills a buffer or skips ahead at the start of every epoch")
    if loss.restarts_workers:
        why = "the loader's workers start again in every epoch"
        return Remedy(_KEEP_WORKERS, fix, why=why, cause="input", location=loader.location)
    advice = (
        "Do once what the sampler and the dataset now do at each epoch's start, or make epochs longer by repeating "
        f"the data within one pass. {AT_MOST}"
    )
    return Remedy(advice, fix, why="every epoch is slow to start")


def _quick_epoch_starts(loss: InputLoss) -> Edit:
    """An epoch's first batch takes as long to make as any other, and nothing hides that."""
    usual_s = loss.grid.rank_medians(loss.work_s)
    return loaders.waiting_at_most(loss.ranks, loss.grid.epoch_starts, usual_s, usual_s / max(loss.job.workers, 1))


def _slow_sampler(loss: InputLoss) -> Remedy | None:
    job = loss.job
    if job.loader.sampler is None or job.loader.is_stream:
        return None
    # Without workers, pinning is the only other thing that happens outside the making of a batch.
    by_elimination = not job.workers and not job.loader.pin_memory and loss.outside_share > _MOST_OF_IT
    if not (loss.is_in_sampler or by_elimination):
        return None
    fix = loaders.without_workers(loss.ranks, loss.grid.rank_means(loss.work_s))
    if job.workers:
        fix = loaders.waiting_at_most(loss.ranks, np.ones(len(loss.grid), bool), np.zeros(1), np.full(1, np.inf))
    return Remedy(
        advice=(
            "Make the sampler cheaper: draw a whole epoch's indices at once, with array operations. More workers "
            f"would not help, because it runs in the training process. {AT_MOST}"
        ),
        fix=fix,
        why="its sampler is slow to choose the samples",
        cause="input",
        location=loss.sampled_location,
    )


def _costly_handover(loss: InputLoss) -> Remedy | None:
    grid = loss.grid
    if not loss.job.workers or not loss.outside_share > _MOST_OF_IT:
        return None
    usual_wait_s = grid.median(grid.known("input_s")[:, loss.columns])
    if usual_wait_s < _MOST_OF_IT * loss.loading.wait_s:
        return None  # a few long waits are something else
    return Remedy(
        advice=(
            f"Set num_workers=0 (now {loss.job.workers}): making the batches is quicker than passing them between "
            "processes. To keep workers, return a few compact tensors, not many small objects or large float arrays."
        ),
        fix=loaders.without_workers(loss.ranks, grid.rank_means(loss.work_s)),
        evidence=(f"A step's batches take only {duration(loss.loading.load_s)} to make.",),
        why="batches are slow to pass from the workers to the training process",
        location=loss.job.loader.location,
    )


def _slower_with_the_index(loss: InputLoss) -> Remedy | None:
    grid = loss.grid
    early = slowing_down(grid, loss.columns)
    if early is None:
        return None
    early_s = grid.rank_medians(loss.work_s, early)
    wait_s = grid.rank_medians(grid.known("input_s"), early)
    return Remedy(
        advice=(
            "Find what makes a late sample dearer than an early one, such as a scan or skip from the start of a file "
            f"or a list that grows, and keep an index of offsets instead. {AT_MOST}"
        ),
        fix=loaders.waiting_at_most(loss.ranks, ~early, wait_s, early_s / max(loss.job.workers, 1)),
        evidence=(f"Early in an epoch, a step's batches take only {duration(early_s[loss.columns].mean())} to make.",),
        why="loading gets slower as an epoch goes on",
    )


def _whole_files(loss: InputLoss) -> Remedy | None:
    batch_bytes = _ELEMENT_BYTES * loss.mean_of("batch_elements")
    read_bytes = loss.loading.read_bytes
    least_bytes = max(_WASTEFUL_READS * batch_bytes, _LEAST_FILE_BYTES * loss.mean_of("samples"))
    if not (batch_bytes > 0 and read_bytes > least_bytes):
        return None
    advice = (
        "Read only what a sample needs, not its whole file. Load the file once, or unpack the data ahead of training "
        "into a form that can be memory-mapped and sliced, such as .npy."
    )
    if loss.main_line is not None and decodes_images(loss.main_line):
        advice = "Scale the images down once, ahead of training. If a sample is a crop of one, cut them into tiles."
    return Remedy(
        advice=f"{advice} {AT_MOST}",
        fix=without("input", loss.ranks),
        evidence=(f"A step reads {size(read_bytes)}, for batches whose first tensor holds about {size(batch_bytes)}.",),
        why="the loader reads far more than it uses",
    )


def _pinned_workers(loss: InputLoss) -> Remedy | None:
    """A worker inherits the cores to which the script, or a library such as OpenMP, has pinned its trainer."""
    job = loss.job
    neighbours = job.ranks_on([job.ranks.loc[loss.ranks[0], "node"]])
    allowed = {core for audit in job.run.audits if audit.rank in neighbours for core in audit.allowed_cores or ()}
    cores_a_rank = len(allowed) / len(neighbours)
    if not allowed or not cores_a_rank < min(loss.cores_a_rank, job.workers):
        return None
    if not loss.mean_of("load_queued_s") >= TELLING_SHARE * loss.mean_of("load_s"):
        return None
    return Remedy(
        advice=(
            "Give the workers all cores again, with os.sched_setaffinity in worker_init_fn, or remove what pins the "
            f"process, such as taskset, OMP_PROC_BIND or KMP_AFFINITY. {AT_MOST}"
        ),
        fix=without("input", loss.ranks),
        evidence=(f"A rank and its workers may use {cores_a_rank:g} of the {loss.cores_a_rank:g} cores that it has.",),
        why="the loader's workers are pinned to too few cores",
    )


def _slow_conversion(loss: InputLoss) -> Remedy | None:
    line = loss.main_line
    if line is None or loss.cause == "storage" or (advice := conversion_advice(line)) is None:
        return None
    # Workers hide a part of their work, so the wait can fall by more than the line's share.
    keep = 0.0 if loss.job.workers else 1 - line.share
    return Remedy(
        advice=f"{advice} {AT_MOST}",
        fix=without("input", loss.ranks, keep=keep),
        why="one line converts its values one at a time",
    )


def _indexing_one_by_one(loss: InputLoss) -> Remedy | None:
    loader, samples = loss.job.loader, loss.mean_of("samples")
    if loss.cause != "preprocessing" or loader.is_stream or (loader.batch_size or 0) < _MANY_SAMPLES or not samples:
        return None
    sample_s = loss.loading.load_s / samples
    if sample_s > _CHEAP_SAMPLE_S or loss.is_in_collate:
        return None
    return Remedy(
        advice=(
            "Fetch a whole batch with one index, as in data[indices]: slice tensors that are in memory directly, or "
            f"give the DataLoader a BatchSampler as its sampler, with batch_size=None. {AT_MOST}"
        ),
        fix=without("input", loss.ranks),
        evidence=(f"A sample takes only {sample_s * 1e6:.0f} µs, but a step has {samples:,.0f} of them.",),
        why="samples are indexed and collated one by one",
    )


_SPECIAL_CASES: tuple[Callable[[InputLoss], Remedy | None], ...] = (
    own_shards,
    _new_iterator_in_every_step,
    _slow_epoch_starts,
    _pinned_workers,
    _slow_sampler,
    _costly_handover,
    _slower_with_the_index,
    _whole_files,
    _slow_conversion,
    _indexing_one_by_one,
)
