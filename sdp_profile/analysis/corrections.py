"""Time that the recorder could only call "other" or "validation", and that the whole run shows to be something else."""

import numpy as np
import pandas as pd

from sdp_profile.analysis.samples import sampled_s, samples_show_the_gpu, share_in_model
from sdp_profile.analysis.weights import Matrix, WeightedSteps
from sdp_profile.model.run import Run

_SATURATED_SHARE = 0.8  # of the step: a loading thread that is busy for longer never rests
_UNSAMPLED_S = 1.0  # so much of a job's time can fall between samples by chance


def relabel_other(run: Run, samples: pd.DataFrame, columns: dict[str, Matrix], steps: WeightedSteps) -> None:
    """Move time between `other_s` and forward or input, in place."""
    if len(samples):
        _move_by_samples(run, samples, columns, steps)
    if not np.isnan(columns["input_s"]).all():
        return
    # A thread of the rank's own loads its batches. If it never rests, the rest of the loop is waiting for it.
    load_s = steps.rank_means(np.nan_to_num(columns["load_s"]))
    starved = load_s > _SATURATED_SHARE * steps.rank_means(columns["step_s"])
    if starved.any():
        columns["input_s"] = columns["other_s"] * starved
        columns["other_s"] -= columns["input_s"]


def samples_correct_inferred(run: Run, samples: pd.DataFrame, columns: dict[str, Matrix], steps: WeightedSteps) -> bool:
    """Whether the part of `inferred_s` that was sampled outside the model counts as "other"."""
    # On a GPU, the host's stack alone says nothing of what the device does meanwhile.
    can_tell = run.facts.device == "cpu" or samples_show_the_gpu(run)
    return can_tell and not _has_no_module(run, samples, columns, steps)


def _move_by_samples(run: Run, samples: pd.DataFrame, columns: dict[str, Matrix], steps: WeightedSteps) -> None:
    """Only time inside the model is forward. No hook times a model that DDP does not wrap, or the loss."""
    other_s, inferred_s = columns["other_s"], np.nan_to_num(columns["inferred_s"])
    in_other = samples[samples["phase"] == "other"]
    found_s = other_s * np.nan_to_num(share_in_model(in_other, other_s, steps))
    if samples_show_the_gpu(run):
        found_s = np.maximum(found_s, other_s * _share_never_sampled(in_other, other_s, steps))
    mistaken_s = np.zeros_like(found_s)
    if samples_correct_inferred(run, samples, columns, steps):
        in_model = share_in_model(samples[samples["phase"] == "inferred"], inferred_s, steps)
        mistaken_s = inferred_s * np.nan_to_num(1 - in_model)
    if found_s.any() or mistaken_s.any():
        columns["forward_s"] = np.nan_to_num(columns["forward_s"]) + found_s - mistaken_s
        columns["other_s"] = other_s - found_s + mistaken_s


def _share_never_sampled(samples: pd.DataFrame, times: Matrix, steps: WeightedSteps) -> Matrix:
    """For each rank. Time in which the host was never found is the GPU's work, misplaced by a drift between clocks."""
    most_s = 2 * sampled_s(samples, steps, times.shape[1]) + _UNSAMPLED_S / len(times)
    share: Matrix = (1 - most_s / np.maximum(steps.rank_means(times), 1e-9)).clip(min=0)
    return share.astype(times.dtype)


def _has_no_module(run: Run, samples: pd.DataFrame, columns: dict[str, Matrix], steps: WeightedSteps) -> bool:
    """A model can be plain tensor arithmetic. No sample then finds a module, but its backward takes about as long."""
    if run.facts.models:  # DDP wraps a module, although a host may queue all of its forward between two samples
        return False
    if samples["in_model"].any() or (samples["phase"] == "forward").any():
        return False
    return steps.mean(np.nan_to_num(columns["backward_s"])) > steps.mean(np.nan_to_num(columns["inferred_s"])) / 2


def count_excess_as_compilation(columns: dict[str, Matrix], steps: WeightedSteps) -> None:
    """torch times only its compiler. Newly compiled code is also slow to load and to tune, and leaves garbage."""
    compiled = columns["compile_s"] > 0
    if not compiled.any():
        return
    for name in ("forward_s", "backward_s", "optimizer_s", "gc_s", "other_s"):
        times = np.nan_to_num(columns[name])
        excess_s = (times - steps.rank_medians(times)).clip(min=0) * compiled
        columns[name] = columns[name] - excess_s
        columns["compile_s"] = columns["compile_s"] + excess_s
