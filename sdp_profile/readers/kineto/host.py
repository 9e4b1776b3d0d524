"""What the training thread was doing, by the host's clock."""

import re

import numpy as np

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.gpu_timeline.timeline import LONG_CALL_NS, QUIET_NS, HostActivity, NamedCalls
from sdp_profile.readers.intervals import Intervals, first_at_or_after, last_at_or_before
from sdp_profile.readers.kineto.categories import OPERATOR_CATEGORIES, RUNTIME_CATEGORIES, on_host
from sdp_profile.readers.kineto.step_marks import PROFILER_STEP, named_steps, optimizer_steps, profiler_steps
from sdp_profile.readers.spans import Spans

_LOADER = r"^enumerate\(Data(Loader|Pipe)\)|train_dataloader_next$"
_OPTIMIZER = r"^Optimizer\.step#"
_DDP_FORWARD = r"^DistributedDataParallel\.forward"
_FORWARD = _DDP_FORWARD + r"|^FullyShardedDataParallel\.forward|^FSDP::root_pre_forward"
_EVALUATE = r"^autograd::engine::evaluate_function"
# Before 2022 there was no span around a backward function, only the function's own.
_BACKWARD = _EVALUATE + r"|^\w+Backward\d*$|^torch::autograd::AccumulateGrad|reducer::copy_bucket_to_grad"
_SHARDED_BACKWARD = r"^FSDP::\w*_backward|^FullyShardedDataParallel\._p\w+_backward"  # hooks, which can follow autograd
_CHECKPOINT = r"serialization\.py\(\d+\): save$|state_dict_saver\.py\(\d+\): save$|safetensors.*: save_file$"
_SYNC = r"^(cuda|hip|cu)((Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream|DtoH\w*)?$)"
_ALLOCATION = r"^(cuda|hip|cu)(Mem|Host|MemHost)?(Malloc|Alloc|Free|(Unr|R)egister|Create$|Release|Map$|Unmap$|SetAcc)"
_COPY = r"^(cuda|hip|cu)Memcpy|^aten::(copy_|_pin_memory)$"
# Old traces file annotations as operators. These hold other work, or wait.
_NOT_WORK = r"#|\.forward$|^(gloo|nccl|smddp|mpi):|^record_param_comms|wait"
# As people name their own ranges. These count only where the trace does not show torch's own.
_OWN_LOADER = r"(?i)^(data(.?load(er|ing)?)?|(load|get|next|fetch).?(data|batch))$"
_OWN_OPTIMIZER = r"(?i)^opt(im|imizer)?(.?step)?(\(\))?$"
_OWN_FORWARD = r"(?i)^(model.)?(forward|fwd)(.?pass)?$"
_OWN_BACKWARD = r"(?i)^(model.|loss.)?(backward|bwd)(.?pass)?(\(\))?$"


def read_host(spans: Spans) -> HostActivity:
    host = on_host(spans)
    thread, pid = _training_thread(spans, host)
    runtime = spans.in_categories(RUNTIME_CATEGORIES)
    operators = spans.in_categories(OPERATOR_CATEGORIES) & ~spans.named(_NOT_WORK)
    annotations = spans.in_categories(["user_annotation"]) & thread

    def intervals(mask: Array) -> Intervals:
        return Intervals.of(spans.start[mask], spans.end[mask])

    def or_annotated(mask: Array, own_name: str) -> Array:
        return mask if mask.any() else spans.named(own_name, among=annotations)

    loads = or_annotated(spans.named(_LOADER) & thread, _OWN_LOADER)
    optimizes = or_annotated(spans.named(_OPTIMIZER) & thread, _OWN_OPTIMIZER)
    forwards = or_annotated(spans.named(_FORWARD) & thread, _OWN_FORWARD)
    nodes = spans.named(_BACKWARD, among=operators)
    loading, optimizer = intervals(loads), intervals(optimizes)
    work = intervals(operators & thread | nodes)
    steps = profiler_steps(spans, host)
    # Autograd seeds each pass with ones_like, which parts two passes even where nothing else is annotated.
    partings = spans.start[loads | optimizes | forwards | spans.named("^aten::ones_like$") & thread]
    # With a GPU, autograd has threads of its own, and all that runs on them is backward: hooks too.
    lanes = {spans.kinds[code].thread for code in np.unique(spans.kind[nodes & ~thread])}
    on_autograd = spans.where(kind.thread in lanes and kind.category != "python_function" for kind in spans.kinds)
    backwards = or_annotated(nodes | (on_autograd | spans.named(_SHARDED_BACKWARD)) & host, _OWN_BACKWARD)
    backward = _joined(intervals(backwards), np.union1d(partings, steps.start))
    if not steps and spans.named(_OPTIMIZER, among=thread).any():
        steps = optimizer_steps(optimizer, backward, work)
    steps = steps or named_steps(spans, annotations) or optimizer_steps(optimizer, backward, work)

    anchors = np.sort(np.concatenate([steps.start, loading.end, optimizer.end, backward.end]))
    starts = spans.start[operators & (thread | on_autograd)]
    launching = _launching_threads(spans, runtime) | thread
    calls = launching & (operators | runtime)
    is_long = spans.end - spans.start > LONG_CALL_NS
    functions = launching & spans.in_categories(["python_function"])
    return HostActivity(
        step_numbers=steps.numbers,
        step_start=steps.start,
        step_end=steps.end,
        steps_taken_from=steps.taken_from,
        work=work,
        operator_starts=starts[~loading.holds(starts)],
        loading=loading,
        forward=_forward(backward, anchors, spans.start[forwards], work) | intervals(forwards),
        backward=backward,
        gradient_hooks=intervals(spans.named(_EVALUATE + ".*AccumulateGrad", among=host)),
        optimizer=optimizer,
        checkpoint=intervals(spans.named(_CHECKPOINT, among=thread)),
        syncing=intervals(spans.named(_SYNC, among=runtime)),
        quiet=intervals(operators | runtime).gaps.longer_than(QUIET_NS),
        in_one_call=_undisturbed(spans, calls) & intervals(calls & is_long),
        allocations=named_calls(spans, spans.named(_ALLOCATION, among=runtime & launching)),
        copies=named_calls(spans, spans.named(_COPY, among=calls & is_long)),
        long_calls=named_calls(spans, (calls | functions) & is_long),
        uses_ddp=any(re.search(_DDP_FORWARD + "|::reducer::", kind.name) for kind in spans.kinds),
        loads_in_workers=bool(spans.named("MultiProcessing", among=loads).any()),
        has_autograd_threads=bool(lanes) and bool(thread.any()),
        pid=pid if isinstance(pid, int) and 0 <= pid < 2**31 else -1,
    )


def named_calls(spans: Spans, mask: Array) -> NamedCalls:
    names = [spans.kinds[code].name for code in spans.kind[mask].tolist()]
    return NamedCalls(spans.start[mask], spans.end[mask], names)


def _training_thread(spans: Spans, host: Array) -> tuple[Array, object]:
    for pattern in (PROFILER_STEP, _OPTIMIZER, _FORWARD, "^aten::"):
        if (mask := spans.named(pattern, among=host)).any():
            return _busiest_thread(spans, mask, host)
    # Without operators: autograd's thread launches the most, but it annotates nothing.
    for categories in (["user_annotation"], RUNTIME_CATEGORIES):
        if (mask := spans.in_categories(categories) & _launching_threads(spans, host)).any():
            return _busiest_thread(spans, mask, host)
    return np.zeros_like(host), None


def _busiest_thread(spans: Spans, mask: Array, host: Array) -> tuple[Array, object]:
    lane = spans.kinds[np.bincount(spans.kind[mask]).argmax()].thread
    return spans.where(kind.thread == lane for kind in spans.kinds) & host, lane[0]


def _launching_threads(spans: Spans, among: Array) -> Array:
    launches = spans.named("Launch", among=among & spans.in_categories(RUNTIME_CATEGORIES))
    lanes = {spans.kinds[code].thread for code in np.flatnonzero(np.bincount(spans.kind[launches])).tolist()}
    return spans.where(kind.thread in lanes for kind in spans.kinds)


def _undisturbed(spans: Spans, calls: Array) -> Intervals:
    """The long periods in which no call begins or ends."""
    edges = np.sort(np.concatenate([spans.start[calls], spans.end[calls]]))
    return Intervals(edges[:-1], edges[1:]).longer_than(LONG_CALL_NS)


def _joined(pieces: Intervals, partings: Array) -> Intervals:
    gaps = pieces.gaps
    return pieces | gaps[first_at_or_after(partings, gaps.start) > gaps.end]


def _forward(backward: Intervals, anchors: Array, model_calls: Array, work: Intervals) -> Intervals:
    """From the model's call, or else the first operator after the batch, up to backward."""
    since = last_at_or_before(anchors, backward.start - 1)
    called = first_at_or_after(model_calls, since)
    return Intervals.of(np.where(called < backward.start, called, first_at_or_after(work.start, since)), backward.start)
