"""An export as the timeline that all GPU formats share: one for each GPU of each process."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sdp_profile.model.notices import Notice
from sdp_profile.readers.gpu_timeline.timeline import GpuTimeline, NamedCalls
from sdp_profile.readers.kineto.convert import to_gpu_timeline
from sdp_profile.readers.kineto.host import named_calls
from sdp_profile.readers.kineto.ranks import split_by_gpu
from sdp_profile.readers.nsight.database import Export, open_export
from sdp_profile.readers.nsight.events import GRAPH, NO_KERNELS, read_events
from sdp_profile.readers.nsight.nccl import described, read_nccl_calls
from sdp_profile.readers.sources import Source, Unreadable, Unsupported
from sdp_profile.readers.spans import Label, Spans

MOST_GPUS = 256  # in one file
_LEAST_WORK = 0.001  # of the busiest GPU's kernel time; a process that only touches a GPU is no rank there
_YEAR_2001_NS = 10**18  # a later time already counts from the Unix epoch
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_TORCHS_OWN = r"^(FSDP::|nccl:|gloo:|ProfilerStep#|Optimizer\.\w+#|enumerate\(|DistributedDataParallel\.)"
_ADD_STEPS = 'To mark steps, put each iteration in torch.cuda.nvtx.range("step")'


def read_export(source: Source) -> list[GpuTimeline]:
    with open_export(source) as export:
        if not export.has("StringIds"):
            raise Unreadable("it is a database, but no export of Nsight Systems")
        spans, process = read_events(export)
        nccl_calls = read_nccl_calls(export)
        timelines = []
        for number, gpus in _gpus_by_process(spans, process).items():
            for own in split_by_gpu(spans.only(process == number), gpus):
                timeline = _timeline(own)
                calls = nccl_calls.get(number, []) if len(gpus) == 1 else []
                timelines.append(replace(timeline, collectives=described(timeline.collectives, calls, own.origin_ns)))
        return _with_session(timelines, export)


def _gpus_by_process(spans: Spans, process: np.ndarray) -> dict[int, list[Label]]:
    """In the order of the GPUs, which is that of the local ranks."""
    is_kernel = spans.in_categories(["kernel"])
    if not is_kernel.any():
        raise Unsupported(NO_KERNELS)
    device = np.array([kind.pid for kind in spans.kinds], np.int64)[spans.kind[is_kernel]]
    devices, device_number = np.unique(device, return_inverse=True)
    processes, process_number = np.unique(process[is_kernel], return_inverse=True)
    if max(len(devices), len(processes)) > MOST_GPUS:
        raise Unreadable(f"it holds more than {MOST_GPUS} GPUs or processes with kernels")
    work_ns = np.zeros((len(devices), len(processes)))
    np.add.at(work_ns, (device_number, process_number), (spans.end - spans.start)[is_kernel] + 1)
    gpus: dict[int, list[Label]] = {}
    for row, column in np.argwhere(work_ns >= _LEAST_WORK * work_ns.max()).tolist():
        gpus.setdefault(int(processes[column]), []).append(int(devices[row]))
    return gpus


def _timeline(spans: Spans) -> GpuTimeline:
    timeline = to_gpu_timeline(spans)
    return replace(timeline, marks=_marks(spans), advice=list(_advice(timeline)))


def _marks(spans: Spans) -> NamedCalls:
    """Ranges that differ only in a closing number, such as `layer 3`, are one kind."""
    marks = named_calls(spans, spans.in_categories(["user_annotation"]) & ~spans.named(_TORCHS_OWN))
    stems = {name: name.rstrip("0123456789").rstrip(" _-#:=.") or name for name in set(marks.names)}
    return replace(marks, names=[stems[name] for name in marks.names])


def _advice(timeline: GpuTimeline) -> Iterator[Notice]:
    host = timeline.host
    if not len(host.step_numbers):
        yield Notice("assumption", f"no NVTX range names a step, so figures are for its whole span. {_ADD_STEPS}")
    elif host.steps_taken_from:
        yield Notice("assumption", f"steps were taken from {host.steps_taken_from}")
    if GRAPH in timeline.gpu.events.names:
        text = (
            "each CUDA graph counts as one kernel, with its gaps and collectives. Profile with --cuda-graph-trace=node"
        )
        yield Notice("not_measured", text)


def _with_session(timelines: list[GpuTimeline], export: Export) -> list[GpuTimeline]:
    system = dict(export.rows("TARGET_INFO_SYSTEM_ENV", name="TEXT", value="TEXT"))
    [base_ns] = next(export.rows("TARGET_INFO_SESSION_START_TIME", utcEpochNs="INTEGER"), [0])
    [gpu_name] = next(export.rows("TARGET_INFO_GPU", name="TEXT"), [""])
    rank = world_size = None
    if len(timelines) == 1:  # or else the variables are those of the launcher
        rank, world_size = _place_in_job(system.get("DeviceEnvironment", ""))
    return [
        replace(
            timeline,
            base_ns=base_ns if base_ns > 0 and timeline.origin_ns < _YEAR_2001_NS else None,
            rank=rank,
            world_size=world_size,
            host_name=system.get("Hostname", "")[:200],
            facts=replace(timeline.facts, gpu=gpu_name[:200] or None),
        )
        for timeline in timelines
    ]


def _place_in_job(environment: str) -> tuple[int | None, int | None]:
    """The rank and the world size. Nothing else of the environment is kept."""
    numbers = dict(re.findall(r"(?:^|;)([A-Z_]+)=([0-9]{1,6})(?=;|$)", environment))
    for rank, world_size in _RANK_VARIABLES:
        # Slurm also numbers a lone launcher, whose file may be one of several ranks'.
        if rank in numbers and int(numbers.get(world_size, 0)) > 1:
            return int(numbers[rank]), int(numbers[world_size])
    return None, None
