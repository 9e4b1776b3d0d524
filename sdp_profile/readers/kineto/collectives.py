"""A trace's collectives: NCCL's kernels or a CPU backend's spans, each with what the host said about it."""

import math
import re
import zlib
from functools import cache
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import GpuActivity
from sdp_profile.readers.gpu_timeline.kernel_names import COMMUNICATION, collective_of
from sdp_profile.readers.gpu_timeline.timeline import CollectiveCall
from sdp_profile.readers.kineto import categories
from sdp_profile.readers.spans import NO_ARGS, Args, Spans, whole_number
from sdp_profile.readers.tensors import DTYPE_BYTES, dtype_named, operation_named

_LAUNCH_SLACK_NS = 200_000  # a group of calls is launched just after the last of them


class _Rows(NamedTuple):
    """The spans that tell of one collective, each -1 where there is none."""

    timed: int  # its kernel, or a CPU backend's span
    call: int  # the backend's span on the host, which has the sizes of its inputs
    caller: int  # the operator that asked for it
    note: int  # `record_param_comms` around its launch


def read_collectives(spans: Spans, gpu: GpuActivity, gpu_rows: Array) -> list[CollectiveCall]:
    """`gpu_rows` says which span each of the GPU's events is."""
    on_host = categories.on_host(spans) & ~spans.in_categories(["python_function"])
    all_notes = np.flatnonzero(spans.named("^record_param_comms$") & on_host).tolist()
    notes = np.array([row for row in all_notes if spans.args(row).collective != "wait"], np.int64)
    return [*_on_gpu(spans, on_host, notes, gpu, gpu_rows), *_on_cpu(spans, on_host, notes)]


def _on_gpu(spans: Spans, on_host: Array, notes: Array, gpu: GpuActivity, gpu_rows: Array) -> list[CollectiveCall]:
    announced = np.flatnonzero(spans.named("^(nccl|rccl|xccl):") & on_host)
    kernels = np.flatnonzero(gpu.kind == COMMUNICATION)
    if len(kernels):
        timed, launches = gpu_rows[kernels], gpu.launch[kernels]
        if not gpu.linked[kernels].any() and len(announced) == len(kernels):
            launches = spans.start[announced]
        calls = _around(spans, announced, launches)
    else:  # one rank, or a trace of the CPU alone: sizes are known, times are not
        timed, launches, calls = np.full(len(announced), -1), spans.start[announced], announced
    columns = [launches, spans.start[timed], timed, calls, calls, _around(spans, notes, launches)]
    return [
        _describe(spans, launch, start, 0.0, _Rows(*rows)) for launch, start, *rows in np.transpose(columns).tolist()
    ]


def _on_cpu(spans: Spans, on_host: Array, notes: Array) -> list[CollectiveCall]:
    timed = np.flatnonzero(spans.named("^(gloo|mpi|smddp):") & on_host)
    # A CPU backend's span begins when a worker thread takes the job, which can be long after the call.
    callers = np.flatnonzero(spans.named("^c10d::") & on_host)
    if len(callers) != len(timed) or (spans.start[callers] > spans.start[timed]).any():
        callers = timed
    launches = spans.start[callers]
    columns = [launches, timed, timed, callers, _around(spans, notes, launches)]
    # As in a recording, its time starts at the call, and so includes queueing behind earlier ones.
    return [
        _describe(spans, launch, launch, math.nan, _Rows(*rows)) for launch, *rows in np.transpose(columns).tolist()
    ]


def _around(spans: Spans, rows: Array, times: Array) -> Array:
    """For each time, the row whose span holds it, or -1."""
    nearest = np.append(-1, rows)[np.searchsorted(spans.start[rows], times, "right")]
    return np.where((nearest >= 0) & (spans.end[nearest] + _LAUNCH_SLACK_NS >= times), nearest, -1)


def _describe(spans: Spans, launch: int, start: int, queued_s: float, rows: _Rows) -> CollectiveCall:
    """Newer traces say everything on the kernel, older ones on a note around its launch, the oldest only in names."""
    args = _collective_args(spans, rows)
    operation = _operation(spans, rows, args)
    group_size = min(whole_number(args.group_size) or 0, 2**31)
    elements: float = max(whole_number(args.elements_in) or 0, whole_number(args.elements_out) or 0)
    dtype = dtype_named(str(args.dtype))
    if not elements and rows.call >= 0:
        inputs = spans.args(rows.call)
        elements, dtype = _first_input(bytes(inputs.dims), bytes(inputs.types))
        if operation == "all_gather":  # the input is one rank's part
            elements *= group_size or math.nan
    period = (start, int(spans.end[rows.timed])) if rows.timed >= 0 else None
    size = elements * DTYPE_BYTES.get(dtype, math.nan)
    return CollectiveCall(launch, period, operation, dtype, size, _group(args), group_size, queued_s)


def _collective_args(spans: Spans, rows: _Rows) -> Args:
    for row in (rows.timed, rows.note):
        if row >= 0 and spans.args(row).collective is not None:
            return spans.args(row)
    return NO_ARGS


def _operation(spans: Spans, rows: _Rows, args: Args) -> str:
    # Gloo runs a reduce-scatter as an all-reduce, so the caller's name comes first.
    names = (spans.name(row) for row in (rows.caller, rows.call) if row >= 0)
    for name in chain([str(args.collective)], names):
        operation = operation_named(name)
        if operation != "other":
            return operation
    if rows.timed < 0:
        return "other"
    return collective_of(spans.name(rows.timed)) or "other"


def _group(args: Args) -> int:
    """A number that all members of a process group arrive at. Without a name it is the default group."""
    if args.group_name is None and args.group_ranks is None:
        return 0
    return zlib.crc32(f"{args.group_name}{args.group_ranks}".encode(errors="replace"))


@cache
def _first_input(dims: bytes, types: bytes) -> tuple[float, str]:
    shape = re.match(rb"\[[\s\[]*([\d,\s]{0,100})\]", dims)
    if shape is None:
        return math.nan, "other"
    try:
        name = msgspec.json.decode(types, type=list[str])[0]
    except (msgspec.MsgspecError, UnicodeDecodeError, IndexError):
        name = ""
    return math.prod(map(float, re.findall(rb"\d+", shape[1]))), dtype_named(name)
