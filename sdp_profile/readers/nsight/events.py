"""An export's events as spans with the PyTorch profiler's categories: with emit_nvtx, they even have its names."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable
from itertools import count

import numpy as np

from sdp_profile.model.notices import Notice
from sdp_profile.readers.arrays import Array
from sdp_profile.readers.nsight.database import Export
from sdp_profile.readers.sources import Unsupported
from sdp_profile.readers.spans import SpanKind, Spans, valid_times
from sdp_profile.text.wording import counted

NO_KERNELS = "it holds no CUDA kernels. Profile with `nsys profile --trace=cuda,nvtx`, and look at its warnings"
GRAPH = "CUDA graph"
_GPU_COLUMNS = ("start", "end", "deviceId", "streamId", "correlationId", "globalPid")
_THREAD_BITS = 24  # a global id holds the thread in its lowest bits, and the process in the next
_ID_MASK = (1 << _THREAD_BITS) - 1
_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH", 13: "DtoD"}
_RANGE_TYPES = (59, 60, 70, 71, -1)  # push and pop, start and end, and the same from a file of NVTX text
_API_VERSION = re.compile(r"(_v\d+|_pt(sz|ds))+$")
_TORCH_SUFFIX = re.compile(r", (seq|op_id|sizes|stashed seq)\b")
_OPERATOR = re.compile(r"[a-z_0-9]+::|(record_param_comms|detach_?)$")
_LIBRARY_CALL = re.compile(r"nccl[A-Z]|cublas|cudnn")

_Columns = dict[str, Array]


def read_events(export: Export) -> tuple[Spans, Array]:
    """All spans, and the process of each."""
    strings = dict(export.rows("StringIds", id="INTEGER", value="TEXT"))
    codes: dict[SpanKind, int] = defaultdict(count().__next__)
    kernels = export.integers("CUPTI_ACTIVITY_KIND_KERNEL", (*_GPU_COLUMNS, "demangledName", "shortName"))
    copies = export.integers("CUPTI_ACTIVITY_KIND_MEMCPY", (*_GPU_COLUMNS, "copyKind"))
    fills = export.integers("CUPTI_ACTIVITY_KIND_MEMSET", _GPU_COLUMNS)
    graphs = export.integers("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", _GPU_COLUMNS)
    kernel_names = np.where(kernels["demangledName"] >= 0, kernels["demangledName"], kernels["shortName"])
    on_gpu = [
        _gpu_spans(kernels, "kernel", kernel_names, lambda name: strings.get(name, "unnamed kernel"), codes),
        _gpu_spans(copies, "gpu_memcpy", copies["copyKind"], _copy_name, codes),
        _gpu_spans(fills, "gpu_memset", fills["deviceId"], lambda _: "Memset", codes),
        _gpu_spans(graphs, "kernel", graphs["deviceId"], lambda _: GRAPH, codes),
    ]
    parts = [*on_gpu, _runtime_calls(export, strings, codes), _ranges(export, strings, codes)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if (kernels["globalPid"] < 0).any():  # so there is no telling processes apart
        columns["process"][:] = 0
    return _spans(columns, list(codes))


def _spans(columns: _Columns, kinds: list[SpanKind]) -> tuple[Spans, Array]:
    start, end = columns["start"], columns["end"]
    duration_us = (end.astype(float) - start) / 1000
    rows = valid_times(start // 1000, duration_us, may_be_zero=True)
    if not len(rows):
        raise Unsupported(NO_KERNELS)
    rows = rows[np.argsort(start[rows], kind="stable")]
    origin_ns = int(start[rows[0]])
    notices = []
    if untimed := len(start) - len(rows):
        notices.append(Notice("damaged", f"dropped {counted(untimed, 'event')} with an invalid time"))
    spans = Spans.without_arguments(
        origin_ns=origin_ns,
        start=start[rows] - origin_ns,
        end=end[rows] - origin_ns,
        kind=columns["kind"][rows],
        correlation=columns["correlation"][rows],
        stream=columns["stream"][rows],
        kinds=kinds,
        notices=notices,
    )
    return spans, columns["process"][rows]


def _gpu_spans(
    table: _Columns, category: str, name: Array, spell: Callable[[int], str], codes: dict[SpanKind, int]
) -> _Columns:
    def kind(name: int, device: int, stream: int) -> SpanKind:
        return SpanKind(spell(name), category, device, stream)

    return {
        "start": table["start"],
        "end": table["end"],
        "kind": _coded(kind, codes, name, table["deviceId"], table["streamId"]),
        "correlation": table["correlationId"],
        "stream": np.maximum(table["streamId"], 0),
        "process": table["globalPid"] >> _THREAD_BITS,
    }


def _copy_name(kind: int) -> str:
    return f"Memcpy {_COPY_KINDS.get(kind, '')}".strip()


def _runtime_calls(export: Export, strings: dict[int, str], codes: dict[SpanKind, int]) -> _Columns:
    def kind(name: int, thread: int) -> SpanKind:
        return SpanKind(_API_VERSION.sub("", strings.get(name, "")), "cuda_runtime", *_pid_and_tid(thread))

    calls = export.integers("CUPTI_ACTIVITY_KIND_RUNTIME", ("start", "end", "nameId", "globalTid", "correlationId"))
    kinds = _coded(kind, codes, calls["nameId"], calls["globalTid"])
    return _host_spans(calls["start"], calls["end"], kinds, calls["globalTid"]) | {
        "correlation": calls["correlationId"]
    }


def _ranges(export: Export, strings: dict[int, str], codes: dict[SpanKind, int]) -> _Columns:
    integers = dict.fromkeys(("start", "end", "eventType", "globalTid", "textId"), "INTEGER")
    known: dict[tuple[str, bool, int], int] = {}
    values = array("q")
    for start, end, event_type, thread, text_id, text in export.rows("NVTX_EVENTS", **integers, text="TEXT"):
        if end < 0 or event_type not in _RANGE_TYPES:
            continue
        name, *suffix = _TORCH_SUFFIX.split(text or strings.get(text_id, ""), maxsplit=1)
        key = (name, suffix[:1] == ["seq"], thread)
        if key not in known:
            known[key] = codes[SpanKind(name, _category(*key[:2]), *_pid_and_tid(thread))]
        values.extend((start, end, known[key], thread))
    return _host_spans(*np.frombuffer(values, np.int64).reshape(-1, 4).T)


def _category(name: str, has_sequence_number: bool) -> str:
    if has_sequence_number or _OPERATOR.match(name):
        return "cpu_op"
    return "library" if _LIBRARY_CALL.match(name) else "user_annotation"


def _host_spans(start: Array, end: Array, kind: Array, thread: Array) -> _Columns:
    none = np.full(len(start), -1)
    process = thread >> _THREAD_BITS
    return {"start": start, "end": end, "kind": kind, "correlation": none, "stream": none, "process": process}


def _pid_and_tid(thread: int) -> tuple[int, int]:
    return thread >> _THREAD_BITS & _ID_MASK, thread & _ID_MASK


def _coded(kind: Callable[..., SpanKind], codes: dict[SpanKind, int], *columns: Array) -> Array:
    """For each row, the code of the kind that its values make."""
    combination = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        distinct, number = np.unique(column, return_inverse=True)
        _, combination = np.unique(combination * len(distinct) + number, return_inverse=True)
    _, first = np.unique(combination, return_index=True)
    found = [codes[kind(*(int(column[row]) for column in columns))] for row in first.tolist()]
    coded: Array = np.array(found, np.int64)[combination]
    return coded
