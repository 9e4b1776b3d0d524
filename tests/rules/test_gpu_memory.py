"""The allocator's figures, and the findings that use them. Sizes are in GB, on a GPU of 80."""

from dataclasses import replace

import numpy as np
import pytest

import sdp_profile
from sdp_core.trace import codec, schema
from sdp_profile.job import Job
from sdp_profile.model.run import table
from sdp_profile.scaling.memory import used_bytes
from sdp_rules import AllocatorRetries, BatchSize, GPUMemoryIncrease, Passed, Skipped
from tests.support.built_runs import built_run, check, noise, with_counters
from tests.support.written_traces import trainers

GB = 1e9
STEPS = 100
STEP = np.arange(STEPS)
FACTS = {"device": "cuda", "gpu": "A100", "gpu_memory_bytes": int(80 * GB), "gpu_state_bytes": int(10 * GB)}


def with_memory(held=14, activations=16, reserved=None, retries=0, filled=None, busy=95, **facts):
    """Rank 1 has these figures, each a number or one for each step. Rank 0 holds 12 GB, and 20 GB at its peak."""
    run = built_run(ranks=2, steps=STEPS, facts=FACTS | facts)
    rows = run.steps[["rank", "step"]].assign(time_ns=run.steps["start_ns"])

    def column(first, second, unit=GB):
        return unit * np.where(rows["rank"] == 0, first, np.resize(second, STEPS)[rows["step"]])

    peak = np.maximum.accumulate(np.resize(held, STEPS) + activations)
    reserved = peak if reserved is None else reserved
    rows = rows.assign(
        allocated_bytes=column(12, held),
        peak_allocated_bytes=column(20, peak),
        reserved_bytes=column(20, reserved),
        peak_reserved_bytes=column(20, reserved),
        retries=column(0, retries, unit=1),
    )
    run = replace(run, gpu_memory=table("gpu_memory", rows))
    if filled is None:
        return run
    samples = {"gpu_memory_used_bytes": np.multiply(filled, GB), "gpu_memory_total_bytes": 80 * GB, "gpu_percent": busy}
    on_gpu = {name: {1: np.resize(values, 90)} for name, values in samples.items()}
    return with_counters(run, interval_s=0.1, cpu_percent=[20] * 90, **on_gpu)


def test_the_figures_of_each_rank():
    job = Job(with_memory(reserved=40, retries=7, filled=45))
    first, second = job.gpu_memory
    assert (second.peak_allocated_bytes, second.peak_reserved_bytes) == (30 * GB, 40 * GB)
    assert (second.fragmentation, second.outside_bytes, second.growth_bytes) == (0.25, 5 * GB, 0)
    assert second.retries == 0  # all came in warm-up
    # Nine tenths of the 75 GB that are left to it, less 10 GB of state, over the 20 GB that a batch takes.
    assert second.batch_room == pytest.approx(57.5 / 20)
    assert (first.peak_allocated_bytes, first.outside_bytes) == (20 * GB, None)
    assert used_bytes(job) == 35 * GB


def test_room_is_within_the_processs_own_limit():
    assert Job(with_memory(gpu_memory_fraction=0.5)).gpu_memory[1].batch_room == pytest.approx((36 - 10) / 20)


def test_a_leak_is_found_with_its_rank_rate_and_time_left():
    finding = check(GPUMemoryIncrease(), with_memory(held=14 + 0.01 * STEP))
    assert (finding.ranks, finding.severity) == ((1,), "critical")
    assert "10.0 MB a step" in finding.evidence[0]
    assert finding.fails_in_s == pytest.approx((78 - 31) / 0.01 * 0.0971, rel=0.01)


@pytest.mark.parametrize("steps", [12, 20, 30])
def test_a_leak_is_found_in_a_short_recording(steps):
    run = with_memory(held=14 + 0.001 * STEP)
    run = replace(run, gpu_memory=run.gpu_memory[run.gpu_memory["step"] < steps])
    assert [memory.growth_bytes for memory in Job(run).gpu_memory] == [0, pytest.approx(1e6)]
    assert check(GPUMemoryIncrease(), run).ranks == (1,)


@pytest.mark.parametrize(
    "held",
    [
        14 + noise(STEPS, 1, 1).ravel(),  # batches of any length
        14 + 0.1 * (STEP % 30),  # outputs that are kept until each epoch ends
        14 + 0.1 * np.minimum(STEP, 40),  # a queue that fills up
        14 + 3 * (STEP > 50),  # a second optimizer's state
        14 + 0.001 * (STEP // 10),  # a result that is kept now and then
        14 + 512e-9 * STEP,  # a list of detached losses
    ],
)
def test_what_is_no_leak(held):
    assert isinstance(check(GPUMemoryIncrease(), with_memory(held=held)), Passed)


def test_a_cache_that_fills_the_gpu_is_only_a_note():
    filled = np.linspace(30, 79, 90)
    assert check(GPUMemoryIncrease(), with_memory(filled=filled)).severity == "info"
    without_allocator = replace(with_memory(filled=filled), gpu_memory=table("gpu_memory"))
    assert check(GPUMemoryIncrease(), without_allocator).severity == "warning"


def test_retries():
    fragmented = check(AllocatorRetries(), with_memory(activations=40, reserved=78, retries=STEP // 2))
    assert (fragmented.ranks, "expandable_segments" in fragmented.advice) == ((1,), True)
    full = check(AllocatorRetries(), with_memory(activations=63, retries=STEP % 10))  # the job resets its counters
    assert "batch size" in full.advice and "expandable_segments" not in full.advice
    assert isinstance(check(AllocatorRetries(), with_memory(retries=2 * (STEP > 50))), Passed)
    assert isinstance(check(AllocatorRetries(), built_run()), Skipped)


def test_batch_size_advises_no_more_than_fits():
    assert "batch_size=64" in check(BatchSize(), with_memory(filled=32, busy=30)).advice
    # 60.2 GB are usable beside the state, and a batch of 32 takes 40.
    assert "batch_size=48" in check(BatchSize(), with_memory(activations=36, filled=52, busy=30)).advice
    # Its peak lies between NVML's samples, because it empties the cache in each step.
    assert isinstance(check(BatchSize(), with_memory(activations=56, filled=40, busy=30)), Passed)


def refusal(wanted, free, allocated, unused):
    return (
        f"CUDA out of memory. Tried to allocate {wanted}. GPU 1 has a total capacity of 74.51 GiB of which {free} is "
        f"free. Process 41 has 9.00 GiB memory in use. Of the allocated memory {allocated} is allocated by PyTorch, "
        f"and {unused} is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting"
    )


FULL = refusal("2.00 GiB", "120.50 MiB", "72.50 GiB", "400.00 MiB")


def report_of_a_failure(folder, message, held=lambda step: 14):
    trace = trainers(folder, 1, **FACTS)[0].steps(40)
    readings = [(step, step * 10**8, False, held(step) * GB, (held(step) + 16) * GB, 76 * GB) for step in range(40)]
    readings.append((40, 4 * 10**9, True, 70 * GB, 75 * GB, 76 * GB))
    rows = b"".join(schema.GPU_MEMORY.pack(*reading, 76 * GB, 0) for reading in readings)
    with trace.path.open("ab") as file:
        file.write(codec.encode_frame(schema.GPU_MEMORY.number, rows))
    trace.note("exception", trace.time, type="OutOfMemoryError", message=message, stack=["train.py:9 in f"], step=40)
    trace.note("close", trace.time, failed=True, step=40)
    return sdp_profile.analyze(folder)


@pytest.mark.parametrize(
    ("message", "evidence", "remedy"),
    [
        (FULL, "tensors held 77.8 GB", "Lower the batch size"),
        (refusal("2.00 GiB", "0 bytes", "53.00 GiB", "20.00 GiB"), "21.5 GB was reserved", "expandable_segments"),
        (refusal("2.00 GiB", "1.00 GiB", "30.00 GiB", "0.51 GiB"), "46.2 GB was in use outside", "another job"),
        (refusal("40.00 GiB", "1.00 GiB", "63.00 GiB", "9.00 GiB"), "asked for 42.9 GB", "Lower the batch size"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "75.0 GB allocated and 76.0 GB", "Lower the batch size"),
    ],
)
def test_out_of_memory_gets_the_remedy_for_its_figures(tmp_path, message, evidence, remedy):
    [finding] = [found for found in report_of_a_failure(tmp_path, message).findings if found.severity != "info"]
    assert finding.cause == "memory"
    assert evidence in " ".join(finding.evidence)
    assert remedy in finding.advice


def test_a_leak_that_ends_the_job_is_one_finding(tmp_path):
    report = report_of_a_failure(tmp_path, FULL, held=lambda step: 14 + step)
    [finding] = [found for found in report.findings if found.severity != "info"]
    assert "growing by 1.0 GB a step" in " ".join(finding.evidence)
    assert "step by step" in finding.advice
    [memory] = report.to_dict()["gpu_memory"]
    assert (memory["peak_allocated_bytes"], memory["growth_bytes"]) == (75 * GB, pytest.approx(GB))
