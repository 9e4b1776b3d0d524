"""Errors of autograd, DDP, loaders and CUDA whose message hides their remedy."""

import re
from dataclasses import dataclass

from sdp_profile.analysis.rank_states import ErrorNote
from sdp_profile.analysis.shared_memory import is_shared_memory_error
from sdp_rules.rule import Cause


@dataclass(frozen=True)
class KnownError:
    pattern: str  # in the error's message
    advice: str
    cause: Cause = "crash"


_SHARED_MEMORY = KnownError(
    r"killed by signal: Bus error",
    "Enlarge /dev/shm, as with `docker run --shm-size=8g`. Or use fewer workers or smaller batches.",
    "memory",
)
_KNOWN = (
    _SHARED_MEMORY,
    KnownError(
        r"DataLoader worker .* killed by signal: Killed",
        "The out-of-memory killer most likely took a loader worker: check `dmesg`. Use fewer workers or a lower "
        "prefetch_factor, and keep the dataset's index in a numpy array, since each worker ends up copying a list.",
        "memory",
    ),
    KnownError(
        r"DataLoader worker .* (exited unexpectedly|killed by signal)|segmentation fault encountered in worker",
        "A loader worker died, and the job's output may say why. Run with num_workers=0 to get the error itself. "
        "Check free memory and /dev/shm, and open files or connections in the worker, not before the fork.",
    ),
    KnownError(
        r"DataLoader timed out after",
        "A loader worker gave no batch within the DataLoader's `timeout`. Look for a read that stalls, or a lock that "
        "was held at the fork. If a batch can really take that long, raise the timeout.",
    ),
    KnownError(
        r"Too many open files|received 0 items of ancdata",
        "Each tensor from a loader worker holds a file descriptor. Keep no batches, or `.clone()` what you keep, and "
        "close the files that the dataset opens. Or raise `ulimit -n`, or call "
        "torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    KnownError(
        r"Expected to have finished reduction",
        "A parameter got no gradient in the step before. Remove it or freeze it with requires_grad_(False) before "
        "wrapping the model, or pass find_unused_parameters=True to DDP if that depends on the data. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL names the parameter.",
    ),
    KnownError(
        r"mark a variable ready only once|marked as ready twice",
        "A parameter got two gradients in one backward pass. Pass use_reentrant=False to activation checkpointing, "
        "and use parameters only inside the model's forward. If the graph never changes, static_graph=True also works.",
    ),
    KnownError(
        r"DDP expects same model across all ranks|params\[\d+\] in this process with sizes",
        "Build the same model on every rank before wrapping it in DDP. Look for sizes that come from a rank's own "
        "data, such as a vocabulary or the number of classes.",
    ),
    KnownError(
        r"[Aa]ddress already in use|EADDRINUSE",
        "Another job holds the rendezvous port. End it, or choose another with `--master-port` or MASTER_PORT.",
    ),
    KnownError(
        r"device-side assert|illegal memory access|illegal instruction|misaligned address|unspecified launch failure",
        "A kernel has failed on the GPU, most often on an index out of range, such as a label or a token beyond the "
        "vocabulary. The host learns of it at a later call, so the stack can be past the line at fault. Run with "
        "CUDA_LAUNCH_BLOCKING=1 to get that line. If it is always the same GPU, look for Xid errors in `dmesg`.",
    ),
    KnownError(
        r"Duplicate GPU detected",
        "Call torch.cuda.set_device(local_rank) before init_process_group, and start no more ranks than GPUs.",
    ),
    KnownError(
        r"Cannot re-initialize CUDA in forked subprocess",
        "Keep the dataset on the CPU and move batches in the training loop, or start processes with `spawn`.",
    ),
    KnownError(
        r"Expected more than 1 value per channel",
        "Batch norm got a batch of one sample. If that was an epoch's last, pass drop_last=True to the DataLoader. "
        "Outside training, call model.eval().",
    ),
    KnownError(
        r"stack expects each tensor to be equal size|resize storage that is not resizable|should be of equal size",
        "The samples of a batch differ in shape. Resize, crop or convert them to one shape in the dataset, or give the "
        "DataLoader a collate_fn that pads them.",
    ),
    KnownError(
        r"backward through the graph a second time",
        "A tensor still carries the graph of an earlier backward pass. Call .detach() on what is kept between steps, "
        "such as a hidden state, or on a generator's output. retain_graph=True only hides this, and slows each step.",
    ),
    KnownError(
        r"modified by an inplace operation",
        "Backward needs a tensor that has changed since forward. Replace `+=` or inplace=True on it, and run every "
        "backward before any optimizer steps. If a DDP model with batch norm runs twice before one backward, pass "
        "broadcast_buffers=False. torch.autograd.set_detect_anomaly(True) names the operator.",
    ),
    KnownError(
        r"does not require grad and does not have a grad_fn",
        "The loss is cut off from the weights. Look for no_grad() or set_grad_enabled(False) that is still on, frozen "
        "parameters, and .item(), .detach(), argmax or a new tensor on the way to the loss.",
    ),
    KnownError(
        r"index out of range in self|Target -?\d+ is out of bounds",
        "An id or a label lies outside its embedding or the classes. Size the layer for the largest id, also after "
        "adding tokens, cut sequences to the positions that the model has, and count labels from 0.",
    ),
    KnownError(
        r"Can't (pickle|get) local object|Can't pickle <function <lambda>",
        "A new process or torch.save needs to pickle a lambda or local function. Define it at the top of a module.",
    ),
    KnownError(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk is full. Keep only the last few checkpoints, or write them elsewhere.",
    ),
)


def known_error(error: ErrorNote) -> KnownError | None:
    if is_shared_memory_error(error.message):
        return _SHARED_MEMORY
    return next((known for known in _KNOWN if re.search(known.pattern, error.message)), None)
