"""For a loader with no fault but its speed: more workers where they would help, or else cheaper loading."""

import math
from dataclasses import replace

import numpy as np

from sdp_profile.analysis.lines import Line
from sdp_profile.replay import loaders
from sdp_profile.replay.edits import Edit, without
from sdp_profile.text.wording import counted, duration, name_list, percent, size
from sdp_rules.shared.input_loss import InputLoss
from sdp_rules.shared.line_kinds import decodes_images
from sdp_rules.shared.remedy import AT_MOST, NEARLY_ALL, TELLING_SHARE, Remedy

_SPLIT_THE_STREAM = "An IterableDataset has to split its data by get_worker_info(), or each worker repeats it."
# glibc takes no mmap threshold above 32 MiB in some releases.
_KEEP_BUFFERS = (
    "Also set MALLOC_MMAP_THRESHOLD_=33554432 and MALLOC_TRIM_THRESHOLD_=268435456 in the job's environment, so that "
    "its processes keep more of their freed memory for reuse."
)
_MUCH_IN_KERNEL = 0.2  # of the workers' CPU time; decoding photos into memory that is reused has 2% to 7%
_KERAS_WRAPPER = "ConverterIterableDataset"  # Keras makes the DataLoader itself, so the user cannot set its workers
_WORKER_HEADROOM = 1.2  # batches vary, so workers that only just keep up on average still leave waits
_MOST_SPEED_UP = 32  # a step that is nearly all waiting would otherwise call for any number of workers
_USEFUL_CORE = 0.25  # of a core; where no more than this is idle, another worker gains nothing


def worker_remedy(loss: InputLoss) -> Remedy:
    more = _more_workers(loss)
    remedy = more or _cheaper_loading(loss)
    faults = _page_faults(loss, adds_workers=more is not None)
    if faults is None:
        return remedy
    return replace(remedy, advice=f"{remedy.advice} {_KEEP_BUFFERS}", evidence=(*remedy.evidence, faults))


def _page_faults(loss: InputLoss, adds_workers: bool) -> str | None:
    """The evidence that workers lose time to them, or that the first ones would."""
    if not loss.job.workers:
        if adds_workers and loss.main_line is not None and decodes_images(loss.main_line):
            return "Workers that decode images can lose a third of their time to page faults."
        return None
    if loss.cause == "preprocessing" and loss.kernel_share >= _MUCH_IN_KERNEL:
        return (
            f"{percent(loss.kernel_share)} of the workers' CPU time is in the kernel, as when each sample's large "
            "buffers go back to the system and are faulted in again."
        )
    return None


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
    if saving_s < TELLING_SHARE * most_s:
        return None
    evidence = []
    if saving_s < NEARLY_ALL * most_s:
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
