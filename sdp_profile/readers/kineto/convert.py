"""A profiler trace as the timeline that all GPU formats share."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sdp_profile.model.facts import Facts, LoaderFacts
from sdp_profile.model.notices import Notice
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import GpuActivity, GpuEvents, RuntimeCalls, link_to_launches
from sdp_profile.readers.gpu_timeline.timeline import GpuTimeline, HostActivity
from sdp_profile.readers.kineto.categories import RUNTIME_CATEGORIES, on_gpu
from sdp_profile.readers.kineto.collectives import read_collectives
from sdp_profile.readers.kineto.host import read_host
from sdp_profile.readers.kineto.operators import read_operators
from sdp_profile.readers.kineto.ranks import split_by_rank
from sdp_profile.readers.sources import Unsupported
from sdp_profile.readers.spans import Spans
from sdp_profile.readers.unsupported import USE_TORCH_PROFILER

_ADD_STEPS = "To mark steps, give torch.profiler.profile a schedule and call its step() after each iteration"
_MOST_GPUS = 1024  # a larger pid is no GPU's index
_NEEDS_A_GPU = r"^(nccl:|aten::(cudnn_|miopen_|_(flash|efficient)_attention_forward))"


def to_gpu_timelines(spans: Spans) -> list[GpuTimeline]:
    """One for each rank in the file."""
    parts = split_by_rank(spans)
    timelines = []
    for part in parts:
        timeline = to_gpu_timeline(part.spans)
        if len(parts) > 1 or timeline.rank is None:  # a merged file has the header of one of its ranks
            timeline = replace(timeline, rank=part.rank)
        operators = read_operators(part.spans, timeline)
        timelines.append(replace(timeline, advice=list(_advice(timeline)), operators=operators))
    return timelines


def to_gpu_timeline(spans: Spans) -> GpuTimeline:
    gpu_rows = np.flatnonzero(on_gpu(spans))
    runtime_rows = np.flatnonzero(spans.in_categories(RUNTIME_CATEGORIES))
    gpu = link_to_launches(_gpu_events(spans, gpu_rows), _runtime_calls(spans, runtime_rows))
    host = read_host(spans)
    if not (gpu.was_profiled or len(host.step_numbers) or spans.named("^aten::").any()):
        raise _not_of_pytorch(spans)
    distributed = spans.outside.partition('"distributedInfo"')[2]
    return GpuTimeline(
        host=host,
        gpu=gpu,
        collectives=read_collectives(spans, gpu, gpu_rows),
        origin_ns=spans.origin_ns,
        length_ns=int(spans.end.max()),
        base_ns=_integer("baseTimeNanoseconds", spans.outside, most_digits=19),
        rank=_integer("rank", distributed, most_digits=6),
        world_size=_integer("world_size", distributed, most_digits=6),
        host_name=_text("host_name", spans.outside) or "",
        facts=_facts(spans, host, gpu, backend=_text("backend", distributed)),
        is_cut=spans.cut,
        damage=spans.notices,
    )


def _not_of_pytorch(spans: Spans) -> Unsupported:
    if any(name.startswith(("/host:", "/device:", "/job:")) for name in spans.processes.values()):
        return Unsupported(
            "it is a trace of TensorFlow or JAX that was rearranged. Give the file that the profiler wrote"
        )
    if '"schemaVersion"' in spans.outside:
        return Unsupported("it holds no PyTorch operators, steps or kernels. Run the steps inside the profiler's block")
    return Unsupported(f"it is a Chrome trace that holds no PyTorch operators, steps or kernels. {USE_TORCH_PROFILER}")


def _gpu_events(spans: Spans, rows: Array) -> GpuEvents:
    """The profiler gives a GPU's events its index as their pid."""
    codes, name = np.unique(spans.kind[rows], return_inverse=True)
    kinds = [spans.kinds[code] for code in codes.tolist()]
    pids = list(dict.fromkeys(kind.pid for kind in kinds))
    return GpuEvents(
        start=spans.start[rows],
        end=spans.end[rows],
        name=name,
        names=[kind.name for kind in kinds],
        device=np.array([pids.index(kind.pid) for kind in kinds], np.int64)[name],
        device_indexes=[_gpu_index(pid) for pid in pids],
        stream=spans.stream[rows],
        correlation=spans.correlation[rows],
        is_sync=np.array([kind.category == "cuda_sync" for kind in kinds], bool)[name],
    )


def _gpu_index(pid: Any) -> int:
    return pid if isinstance(pid, int) and 0 <= pid < _MOST_GPUS else -1


def _runtime_calls(spans: Spans, rows: Array) -> RuntimeCalls:
    return RuntimeCalls(
        start=spans.start[rows],
        name=spans.kind[rows],
        names=[kind.name for kind in spans.kinds],
        correlation=spans.correlation[rows],
    )


def _facts(spans: Spans, host: HostActivity, gpu: GpuActivity, backend: str | None) -> Facts:
    has_gpu = gpu.was_profiled or backend == "nccl" or host.has_autograd_threads or spans.named(_NEEDS_A_GPU).any()
    gpu_name = None
    if len(gpu):
        gpu_name = _text("name", spans.outside.partition('"deviceProperties"')[2])
    loader = None
    if len(host.loading):
        loader = LoaderFacts(num_workers=None if host.loads_in_workers else 0)
    return Facts(backend=backend, device="cuda" if has_gpu else "cpu", gpu=gpu_name, loader=loader)


def _advice(timeline: GpuTimeline) -> Iterator[Notice]:
    host = timeline.host
    if not len(host.step_numbers):
        yield Notice("assumption", f"it has no ProfilerStep, so figures are for its whole span. {_ADD_STEPS}")
    elif host.steps_taken_from:
        text = f"it has no ProfilerStep, so steps were taken from {host.steps_taken_from}. {_ADD_STEPS}"
        yield Notice("assumption", text)
    if timeline.facts.device == "cuda" and not timeline.gpu.was_profiled:
        text = "it has no GPU events, so steps have the host's times. Profile with ProfilerActivity.CUDA"
        yield Notice("not_measured", text)


# What stands around the events is searched and not parsed, because it is often cut short or not valid JSON.
def _text(key: str, json_text: str) -> str | None:
    found = re.search(rf'"{key}"\s*:\s*"([^"]{{1,200}})"', json_text)
    return found[1] if found else None


def _integer(key: str, json_text: str, most_digits: int) -> int | None:
    found = re.search(rf'"{key}"\s*:\s*"?([0-9]{{1,{most_digits}}})\b', json_text)
    return int(found[1]) if found else None
