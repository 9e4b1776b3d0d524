"""What a line of the user's loop does, as far as names give it away, and the remedy for that."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from sdp_profile.analysis.lines import Line
from sdp_profile.job import Job
from sdp_rules.rule import Cause

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SEARCH_ONCE = (
    "That line goes through a whole collection each time. Build the list, order or lookup table once, before "
    "training, and use topk where only the largest values are needed."
)


@dataclass(frozen=True)
class Remedy:
    doing: str  # completes "It spends time ..."
    advice: str
    cause: Cause = "other"


@dataclass(frozen=True)
class _Clues:
    line: Line
    has_loader: bool
    saves_checkpoints: bool
    uses_tensorflow: bool

    def calls(self, names: str) -> bool:
        """Whether the last part of the called name is one of these."""
        return self.line.call.rpartition(".")[2] in names.split()

    def runs_in(self, packages: str) -> bool:
        """Whether the called name, or the library that it leads into, is within one of these."""
        prefixes = tuple(f"{package}." for package in packages.split())
        return self.line.call.startswith(prefixes) or self.line.library.startswith(prefixes)

    def is_named(self, words: str) -> bool:
        """Whether the call, or a function that the loop calls on the way to it, has one of these words in its name."""
        names = " ".join([self.line.call, *self.line.helpers])
        return not {word.lower() for word in _WORD.findall(names)}.isdisjoint(words.split())


def remedy_for(job: Job, line: Line) -> Remedy:
    saves_checkpoints = bool((job.run.spans["kind"] == "checkpoint").any())
    clues = _Clues(line, job.run.facts.loader is not None, saves_checkpoints, job.uses_tensorflow)
    return next(filter(None, (kind(clues) for kind in _KINDS)), None) or _unrecognised(clues)


def _freeing_memory(clues: _Clues) -> Remedy | None:
    if not clues.calls("empty_cache ipc_collect malloc_trim"):
        return None
    return Remedy(
        "emptying the allocator's cache",
        f"Remove the call of {clues.line.call}(), or make it rare. The next step only has to allocate the same memory "
        "again.",
    )


def _rebuilding(clues: _Clues) -> Remedy | None:
    library = clues.line.library
    constructs = library.startswith(("torch.nn.", "torch.optim.")) and library.endswith(".__init__")
    builders = "DataLoader DistributedDataParallel DDP from_pretrained create_model load_dataset Pool compile"
    if not (constructs or clues.calls(builders) or clues.runs_in("torch.nn.init")):
        return None
    return Remedy("building an object anew", "Build it once, before the loop, and reuse it.")


def _uploading(clues: _Clues) -> Remedy | None:
    if not clues.saves_checkpoints or not (clues.is_named("upload artifact hub") or clues.runs_in("s3transfer shutil")):
        return None
    advice = (
        "Let another process copy checkpoints while training goes on, such as `aws s3 sync` or SageMaker's "
        "checkpoint_s3_uri, or start the upload without waiting for it. Or send only every few checkpoints."
    )
    return Remedy("uploading or copying a checkpoint", advice, "checkpoint")


def _saving(clues: _Clues) -> Remedy | None:
    writes = clues.calls("save savez savez_compressed savetxt dump save_file to_csv to_pickle to_parquet to_json")
    saves = writes or clues.is_named("save")
    is_state = clues.is_named("model weights state params snapshot pretrained")
    if clues.is_named("checkpoint ckpt") or (saves and is_state):
        advice = "Save checkpoints less often, on one rank, and only what a restart needs."
        return Remedy("saving a checkpoint", advice, "checkpoint")
    if writes or clues.calls("fsync flush") or (saves and not clues.is_named("fig savefig plot")):
        advice = "Write less often, and append only what is new in place of writing everything again."
        return Remedy("writing files", advice)
    return None


def _copying_state(clues: _Clues) -> Remedy | None:
    if not clues.calls("deepcopy state_dict load_state_dict"):
        return None
    return Remedy(
        "copying a model or other state",
        "Copy it only when the copy is needed, such as after a validation that improved. To keep a second model up to "
        "date, make it once and update its tensors in place.",
    )


def _copying_arrays(clues: _Clues) -> Remedy | None:
    if not clues.calls("copy clone"):
        return None
    return Remedy("copying data", "Drop the copy: work on a view, or select the rows that are needed before copying.")


def _plotting(clues: _Clues) -> Remedy | None:
    if not (clues.runs_in("matplotlib plt seaborn plotly") or clues.is_named("plot visualize visualise savefig")):
        return None
    return Remedy("drawing plots", "Plot less often, or keep the numbers and plot them after training.")


def _metrics(clues: _Clues) -> Remedy | None:
    libraries = "sklearn torchmetrics scipy.stats sacrebleu nltk.translate rouge_score jiwer pycocotools"
    words = "metric metrics accuracy auc bleu rouge wer iou confusion"
    if _reports(clues) or not (clues.runs_in(libraries) or clues.is_named(words)):
        return None
    return Remedy(
        "computing metrics",
        "Compute metrics less often: keep running sums as tensors in each step, and work out the result once an epoch.",
    )


def _reading_by_hand(clues: _Clues) -> Remedy | None:
    reads = clues.calls("load loadtxt imread read_csv read_parquet read_image fromfile get_object")
    prepares = clues.runs_in(
        "PIL cv2 torchvision.transforms albumentations librosa torchaudio tokenizers h5py datasets"
    )
    words = "batch batches fetch load read sample collate augment preprocess tokenize tokenizer transform getitem"
    is_callback = clues.is_named("end hook callback")
    if _reports(clues) or not (reads or prepares or (clues.is_named(words) and not is_callback)):
        return None
    advice = "Fetch batches ahead of the step: put that code in a Dataset, and use a DataLoader with workers."
    if clues.has_loader:
        advice = "Move that code into the Dataset or collate_fn, where a DataLoader's workers run it ahead of the step."
    if clues.uses_tensorflow:
        advice = "Move that code into a tf.data pipeline: a map with num_parallel_calls, followed by prefetch."
    if clues.line.blocked:
        return Remedy("waiting for data that it reads itself", f"{advice} Or read from a faster disk.", "storage")
    advice += " If no core is free for workers, do the work once, before training."
    return Remedy("preparing batches itself", advice, "preprocessing" if clues.line.on_cpu else "input")


def _calling_a_server(clues: _Clues) -> Remedy | None:
    libraries = "requests urllib urllib3 http httpx socket ssl grpc boto3 botocore redis"
    if not (clues.runs_in(libraries) or clues.is_named("request http post upload download rpc")):
        return None
    return Remedy(
        "waiting for a server",
        "Call the server less often. Ask once and keep the answer where it does not change, and send many steps' "
        "values in one call.",
    )


def _logging(clues: _Clues) -> Remedy | None:
    if not _reports(clues):
        return None
    return Remedy(
        "logging",
        "Log less often, and log scalars in place of histograms, images or whole tensors. Look up only once what does "
        "not change.",
    )


def _reports(clues: _Clues) -> bool:
    libraries = "logging tqdm rich wandb mlflow tensorboard tensorboardX torch.utils.tensorboard comet_ml neptune"
    is_arithmetic = clues.runs_in("torch np math F")  # as `torch.log` is
    is_named = clues.is_named("logger logging print writer progress pbar tracker report summary histogram")
    is_log = (clues.is_named("log") and not is_arithmetic) or any(
        name.startswith(("log_", "_log")) or name == "log" for name in clues.line.helpers
    )
    return clues.runs_in(libraries) or is_named or is_log


def _running_a_program(clues: _Clues) -> Remedy | None:
    if not (clues.runs_in("subprocess psutil GPUtil") or clues.calls("system popen")):
        return None
    return Remedy("running or querying other programs", "Do that once, or much less often.")


def _visiting_parameters(clues: _Clues) -> Remedy | None:
    visits = clues.line.library.endswith(("parameters", "_named_members", "named_modules"))
    if not (visits or clues.is_named("ema polyak grad grads param params parameters")):
        return None
    if clues.uses_tensorflow:
        return Remedy("going through the weights", "Do it less often, or within the step's tf.function.")
    return Remedy(
        "going through the parameters",
        "Do it less often, or for all parameters in one call, as torch._foreach_lerp_ and "
        "clip_grad_norm_(foreach=True) do. Leave .item() out of such a loop.",
    )


def _joining_arrays(clues: _Clues) -> Remedy | None:
    if not (clues.calls("cat concat concatenate vstack hstack") or clues.line.call in ("np.append", "numpy.append")):
        return None
    return Remedy("joining arrays", "Each call copies all of its parts. Collect them in a list, and join them once.")


def _shuffling(clues: _Clues) -> Remedy | None:
    if not clues.calls("choice permutation randperm shuffle multinomial"):
        return None
    return Remedy(
        "drawing random indices",
        "A draw without replacement, or with weights, goes through the whole population each time. Draw with "
        "replacement, as randint does, or shuffle once and take a slice of that in each step.",
    )


def _searching(clues: _Clues) -> Remedy | None:
    if not clues.calls("index sorted sort argsort unique listdir glob rglob walk"):
        return None
    return Remedy("searching or sorting", _SEARCH_ONCE)


def _converting(clues: _Clues) -> Remedy | None:
    advice = conversion_advice(clues.line)
    return None if advice is None else Remedy("converting values one at a time", advice)


def conversion_advice(line: Line) -> str | None:
    """For a call that is slow only when it goes through Python objects one by one."""
    name = line.call.rpartition(".")[2]
    if name in ("iterrows", "itertuples") or line.library.startswith("pandas.core.indexing"):
        return "Take the columns out of the DataFrame once, with to_numpy(), and index those arrays."
    if line.library or line.blocked:  # the time goes to something else, such as decoding an image
        return None
    if name in ("tensor", "as_tensor", "Tensor", "FloatTensor", "LongTensor"):
        return (
            f"{line.call}() converts a list, also one of numpy arrays, value by value. Stack it into one numpy array "
            "first, and call torch.from_numpy on that."
        )
    if line.call in ("np.array", "np.asarray", "numpy.array", "numpy.asarray") or name == "tolist":
        return "Keep the data in arrays or tensors throughout, without a round trip through Python lists."
    return None


def decodes_images(line: Line) -> bool:
    return line.library.startswith(("PIL.", "torchvision.io.")) or line.call.endswith(("imread", "imdecode"))


def _copying_to_the_device(clues: _Clues) -> Remedy | None:
    if not clues.calls("cuda pin_memory"):
        return None
    advice = "Give the DataLoader pin_memory=True, and copy with non_blocking=True. Copy constants only once."
    return Remedy("copying to the GPU", advice)


def _sleeping(clues: _Clues) -> Remedy | None:
    if not clues.calls("sleep"):
        return None
    return Remedy("sleeping", f"Remove the sleep, or make it rare.{_may_be_data(clues)}")


def _unrecognised(clues: _Clues) -> Remedy:
    if clues.line.blocked:
        advice = "That line waits, as for a disk, a server or a lock. Run it less often, or remove what it waits for."
        return Remedy("waiting outside the model and the loader", advice + _may_be_data(clues))
    advice = (
        "If that line is in a Python loop over samples or elements, replace the loop with one call on whole tensors. "
        "Otherwise run it less often, or only once if its result does not change."
    )
    return Remedy("outside the model and the loader", advice + _may_be_data(clues))


def _may_be_data(clues: _Clues) -> str:
    if clues.has_loader:
        return ""
    if clues.uses_tensorflow:
        return " The job has no tf.data pipeline, so the line may be getting data: if so, use one with prefetch."
    return " The job has no DataLoader, so the line may be getting data: if so, fetch ahead with one that has workers."


# The first that answers is taken, so what a call proves comes before what a name suggests.
_KINDS: tuple[Callable[[_Clues], Remedy | None], ...] = (
    _freeing_memory,
    _rebuilding,
    _uploading,
    _saving,
    _copying_state,
    _copying_arrays,
    _converting,
    _shuffling,
    _searching,
    _plotting,
    _copying_to_the_device,
    _metrics,
    _reading_by_hand,
    _calling_a_server,
    _logging,
    _running_a_program,
    _visiting_parameters,
    _joining_arrays,
    _sleeping,
)
