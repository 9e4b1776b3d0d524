"""What to do about a wait for input. Each remedy has the evidence that calls for it, and its own what-if."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sdp_profile.analysis.lines import Line
from sdp_profile.analysis.loading import slowing_down
from sdp_profile.replay import loaders
from sdp_profile.replay.edits import Edit, together, without
from sdp_profile.text.wording import counted, duration, name_list, percent, rank_list, size
from sdp_rules.rule import Cause
from sdp_rules.shared.input_loss import InputLoss
from sdp_rules.shared.line_kinds import conversion_advice, decodes_images
from sdp_rules.shared.tf_data import KEEP_RUNNING, pipeline_advice, pipeline_evidence
from sdp_rules.shared.wording import verb

AT_MOST = "The saving is the most that this could give."
_KEEP_WORKERS = "Set persistent_workers=True, so that the workers do not start again in every epoch."
_SPLIT_THE_STREAM = "An IterableDataset has to split its data by get_worker_info(), or each worker repeats it."
_SHARD_FIRST = "If each rank goes through the whole stream and keeps its share, split the files among ranks instead."
# glibc takes no mmap threshold above 32 MiB in some releases.
_KEEP_BUFFERS = (
    "Also set MALLOC_MMAP_THRESHOLD_=33554432 and MALLOC_TRIM_THRESHOLD_=268435456 in the job's environment, so that "
    "its processes keep more of their freed memory for reuse."
)
_MUCH_IN_KERNEL = 0.2  # of the workers' CPU time; decoding photos into memory that is reused has 2% to 7%
_KERAS_WRAPPER = "ConverterIterableDataset"  # Keras makes the DataLoader itself, so the user cannot set its workers
_MOST_OF_IT = 0.5
_TELLING_SHARE = 1 / 3  # of the wait; a setting that removes less is not worth naming
_NEARLY_ALL = 0.9
_WORKER_HEADROOM = 1.2  # batches vary, so workers that only just keep up on average still leave waits
_MOST_SPEED_UP = 32  # a step that is nearly all waiting would otherwise call for any number of workers
_USEFUL_CORE = 0.25  # of a core; where no more than this is idle, another worker gains nothing
_ELEMENT_BYTES = 4
_WASTEFUL_READS = 16  # times the batch's size; a photo that is scaled down to 224 pixels stays below
_LEAST_FILE_BYTES = 128 * 1024  # a sample; buffering alone can make a smaller read many times what was asked for
_CHEAP_SAMPLE_S = 50e-6  # nothing is decoded or read in this time, so it is the cost of indexing and collating
_MANY_SAMPLES = 64
_NOTHING = 0.05  # of a loading rank's wait


@dataclass(frozen=True)
class Remedy:
    advice: str
    fix: Edit
    evidence: tuple[str, ...] = ()
    why: str | None = None  # completes "Training waits for input: ...", where the cause alone says too little
    cause: Cause | None = None  # where it is neither the loader's CPU work nor its reads
    location: str | None = None  # where it is not the line that makes the batches


def remedy_for(loss: InputLoss) -> Remedy:
    if loss.job.uses_tensorflow:
        return _faster_pipeline(loss)
    for special in _SPECIAL_CASES:
        if remedy := special(loss):
            return remedy
    remedy = _more_workers(loss) or _cheaper_loading(loss)
    if loss.job.workers and loss.cause == "preprocessing" and loss.kernel_share >= _MUCH_IN_KERNEL:
        remedy = _with_buffers_kept(remedy, loss.kernel_share)
    if loss.job.loader.is_stream and loss.grid.world_size > 1:
        remedy = replace(remedy, advice=f"{remedy.advice} {_SHARD_FIRST}")
    if not loss.restarts_workers or loss.epoch_start_share < _TELLING_SHARE:
        return remedy
    fix = together([remedy.fix, _quick_epoch_starts(loss)])
    return replace(remedy, advice=f"{_KEEP_WORKERS} {remedy.advice}", fix=fix)


def _with_buffers_kept(remedy: Remedy, kernel_share: float) -> Remedy:
    seen = (
        f"{percent(kernel_share)} of the workers' CPU time is in the kernel, as when each sample's large buffers go "
        "back to the system and are faulted in again."
    )
    return replace(remedy, advice=f"{remedy.advice} {_KEEP_BUFFERS}", evidence=(*remedy.evidence, seen))


def _faster_pipeline(loss: InputLoss) -> Remedy:
    stages = loss.pipeline.stages
    if loss.epoch_start_share > _MOST_OF_IT and loss.grid.mean(loss.grid.epoch_starts) < _TELLING_SHARE:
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
    if passes_end or loss.grid.mean(loss.grid.epoch_starts) < _NEARLY_ALL:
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
    if not loss.job.workers and grid.mean(grid.epoch_starts) > _TELLING_SHARE:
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
    if not loss.mean_of("load_queued_s") >= _TELLING_SHARE * loss.mean_of("load_s"):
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


def _more_workers(loss: InputLoss) -> Remedy | None:
    """None where the replay cannot say what they would give, or says that it is little."""
    job, free = loss.job, loss.free_cores
    if loss.cause == "input" or math.isnan(free):
        return None
    needed = workers = _workers_needed(loss)
    if loss.cause == "preprocessing":
        # A rank that loads in its own process keeps that core busy, and frees it only if a GPU does the training.
        workers = min(needed, job.workers + math.ceil(free - _USEFUL_CORE))
    if workers <= job.workers:
        return None
    fix = _with_workers(loss, workers)
    saving_s, most_s = job.saving_s(fix), job.saving_s(without("input", loss.ranks))
    if saving_s is None or not most_s:
        return Remedy(_workers_advice(loss, workers, needed), fix)
    if saving_s < _TELLING_SHARE * most_s:
        return None
    evidence = []
    if saving_s < _NEARLY_ALL * most_s:
        evidence.append(f"The saving is that of this setting. With no wait at all it would be {duration(most_s)}.")
    return Remedy(_workers_advice(loss, workers, needed), fix, tuple(evidence))


def _workers_advice(loss: InputLoss, workers: int, needed: int) -> str:
    job = loss.job
    if job.loader.dataset == _KERAS_WRAPPER:
        return (
            f"Give the keras.utils.PyDataset workers={workers}, with use_multiprocessing=True if its work is Python "
            "code. A generator has to become a PyDataset first."
        )
    setting = f"num_workers={workers} (now {job.workers})"
    if not job.workers and loss.grid.epoch_starts.any():
        setting += " and persistent_workers=True"
    advice = [f"Set {setting}: each rank has {loss.free_cores:.1f} cores free."]
    if loss.cause == "storage":
        advice = [
            f"Overlap the reads with {setting}: blocked workers need no core. That takes storage with throughput to "
            f"spare. Otherwise check {_storage(loss)}, or copy the data to a local disk."
        ]
    if workers < needed:
        advice.append(f"It would take {needed} to keep up, so also make {_costly_part(loss)} cheaper.")
    if loss.cause == "preprocessing" and (line := loss.main_line):
        advice.append(_ahead_of_training(loss, line))
    if not job.workers and loss.main_line is not None and decodes_images(loss.main_line):
        advice.append(f"Workers that decode images can lose a third of their time to page faults. {_KEEP_BUFFERS}")
    if job.loader.is_stream:
        advice.append(_SPLIT_THE_STREAM)
    return " ".join(advice)


def _ahead_of_training(loss: InputLoss, line: Line) -> str:
    # With a library's dataset, the user's innermost line is the one that asks the loader for a batch.
    only_fetches = not loss.job.workers and (not line.helpers or line.call == "next")
    if only_fetches and line.library:
        return f"Or prepare the samples once, before training: the longest part of loading is {line.library}."
    return f"Or do the work of {line.location} once, before training: it is {percent(line.share)} of loading."


def _with_workers(loss: InputLoss, workers: int) -> Edit:
    grid = loss.grid
    cpu_s = grid.rank_means(grid.known("load_cpu_s"))
    cores, needed_s = loss.free_cores, cpu_s
    if loss.job.workers:
        # The trainer idles while it waits, and takes some of the free cores once it has its batches sooner.
        cores += loss.job.share(loss.mean_of("load_cpu_s") + loss.mean_of("cpu_s"))
        needed_s = cpu_s + grid.rank_means(grid.known("cpu_s"))
    period_s = np.maximum(grid.rank_means(loss.work_s) / workers, needed_s / max(cores, _USEFUL_CORE))
    return loaders.with_workers(loss.ranks, period_s, cpu_s, grid.epoch_starts)


def _workers_needed(loss: InputLoss) -> int:
    """Enough to make a step's batches in the time that the step would take without waiting."""
    step_s = loss.mean_of("step_s")
    load_s = loss.loading.wait_s if math.isnan(loss.loading.load_s) else loss.loading.load_s
    pace_s = max(step_s - loss.loading.wait_s, step_s / _MOST_SPEED_UP)
    return max(math.ceil(_WORKER_HEADROOM * load_s / pace_s), loss.job.workers + 1)


def _cheaper_loading(loss: InputLoss) -> Remedy:
    """No setting is known to remove the wait."""
    job = loss.job
    evidence = []
    if loss.cause == "storage":
        advice = f"Check {_storage(loss)}, or copy the data to a local disk."
    elif job.run.facts.loader is not None and job.loader.num_workers is None:
        advice = "If the host has cores free, raise num_workers. Otherwise make loading cheaper."
    elif loss.cause == "input" or math.isnan(loss.free_cores):
        advice = f"If the host has cores free, set num_workers={_workers_needed(loss)}. Otherwise make loading cheaper."
        if job.loader.is_stream:
            advice += f" {_SPLIT_THE_STREAM}"
    else:
        cores = "No core is free" if loss.free_cores <= _USEFUL_CORE else "Too few cores are free"
        advice = (
            f"{cores} for more workers to help, so make {_costly_part(loss)} cheaper. Preprocess once ahead of "
            "training, move it to the GPU, or use hosts with more cores."
        )
        if job.workers > max(loss.cores_a_rank, 1):
            queued = percent(loss.mean_of("load_queued_s") / loss.mean_of("load_s"))
            crowd = f"Each rank runs {counted(job.workers, 'worker')} on {loss.cores_a_rank:g} cores"
            evidence.append(
                f"{crowd}, and they queue for {queued} of their time." if loss.saw_queueing else f"{crowd}."
            )
            advice += f" More than {counted(math.ceil(loss.cores_a_rank), 'worker')} a rank add nothing here."
    return Remedy(f"{advice} {AT_MOST}", without("input", loss.ranks), tuple(evidence))


def _costly_part(loss: InputLoss) -> str:
    collate = loss.job.loader.collate_code
    if loss.is_in_collate:
        return "the collate function"
    if collate and loss.job.workers and not loss.workers_were_sampled:
        return f"the dataset or the collate function ({collate.location})"
    return "preprocessing"


def _storage(loss: InputLoss) -> str:
    storage = f"the storage that {name_list(loss.job.hosts_of(loss.ranks)) or 'the job'} reads"
    rate = loss.loading.read_bytes_s
    if math.isnan(rate):
        return storage
    return f"{storage} (one reader gets {size(rate)}/s)"
