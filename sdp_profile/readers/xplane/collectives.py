"""A device's collectives: NCCL's kernels, or without any those that the host's threads carry out."""

import re

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.gpu import GpuActivity
from sdp_profile.readers.gpu_timeline.kernel_names import COMMUNICATION, collective_of
from sdp_profile.readers.gpu_timeline.timeline import CollectiveCall
from sdp_profile.readers.spans import whole_number
from sdp_profile.readers.tensors import operation_named
from sdp_profile.readers.xplane.events import HOST, Events, Kind

_MOST_RANKS = 10**5
_OF_XLA = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-(permute|broadcast)")
_OF_TENSORFLOW = re.compile(r"([^\s:]+):Collective(ReduceScatter|Reduce|Gather|Bcast|AllToAll)")
_OPERATIONS = {
    "Reduce": "all_reduce",
    "Gather": "all_gather",
    "Bcast": "broadcast",
    "AllToAll": "all_to_all",
    "ReduceScatter": "reduce_scatter",
}


def read_collectives(events: Events, gpu: GpuActivity, gpu_rows: Array, replicas_a_rank: int) -> list[CollectiveCall]:
    """Replicas on one CPU cannot be told apart, and so are one rank."""
    sizes = {whole_number(kind.stats.group_size) for kind in events.kinds if kind.lane.gpu == HOST} - {None}
    size = min(sizes.pop() or 0, _MOST_RANKS) // replicas_a_rank if len(sizes) == 1 else 0
    kernels = np.flatnonzero(gpu.kind == COMMUNICATION)
    if not len(kernels):
        return _on_host(events, size)
    return [
        CollectiveCall(
            launch=int(gpu.launch[kernel]),
            period=(int(gpu.start[kernel]), int(gpu.end[kernel])),
            operation=_operation_of_kernel(events.kind_of(gpu_rows[kernel])),
            group_size=size,
        )
        for kernel in kernels.tolist()
    ]


def _operation_of_kernel(kind: Kind) -> str:
    """One kernel of NCCL's can serve several operations, so what launched it knows best."""
    if of_xla := _OF_XLA.search(kind.stats.hlo_op):
        return operation_named(of_xla[0])
    return collective_of(kind.name) or "other"


def _on_host(events: Events, size: int) -> list[CollectiveCall]:
    """TensorFlow's operator only hands the collective to another thread, which has an event of the same name."""
    calls = []
    handed_over: dict[str, int] = {}
    is_handover = events.named("^CollectiveOpV2Kernel::Run$")
    for row in np.flatnonzero(is_handover | events.where(_runs_collective)).tolist():
        kind, start, end = events.kind_of(row), int(events.start[row]), int(events.end[row])
        if is_handover[row]:
            handed_over[kind.stats.name] = start
        elif found := _OF_TENSORFLOW.match(kind.name):
            start = handed_over.pop(found[1], start)
            calls.append(CollectiveCall(start, (start, end), _OPERATIONS[found[2]], group_size=size))
        else:
            calls.append(CollectiveCall(start, (start, end), operation_named(kind.stats.hlo_op)))
    return calls


def _runs_collective(kind: Kind) -> bool:
    if kind.lane.name.startswith("collective_ops"):
        return _OF_TENSORFLOW.match(kind.name) is not None
    return kind.lane.gpu == HOST and kind.name == kind.stats.hlo_op and _OF_XLA.match(kind.name) is not None
