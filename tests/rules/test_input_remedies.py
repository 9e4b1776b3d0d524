"""Each kind of slow input gets its own remedy, and the saving of that remedy. A step computes for 97 ms."""

from dataclasses import replace

import numpy as np
import pytest

from sdp_profile.model.observations import Audit
from sdp_profile.model.run import table
from sdp_rules import CPUBottleneck, Dataloader, IOBottleneck, Passed, SkippedBatches, Straggler
from sdp_rules.shared.remedy import AT_MOST
from tests.support.built_runs import MS, built_run, check, with_counters, with_samples

STEP = np.arange(60)[:, None]
EPOCH_START = STEP % 20 == 0


def run_with(loader=None, facts=None, workers=0, **times):
    loader = {"num_workers": workers, "batch_size": 32, "sampler": "RandomSampler"} | (loader or {})
    return built_run(1, workers=workers, facts={"loader": loader} | (facts or {}), **({"epoch": 0} | times))


def test_one_worker_is_promised_only_what_one_worker_gives():
    finding = check(CPUBottleneck(), run_with(input=150, cores=2))
    assert "num_workers=1 " in finding.advice and AT_MOST not in finding.advice
    assert finding.saving_s == pytest.approx((247 - 150) * MS)  # the worker's 150 ms set the pace


@pytest.mark.parametrize("cores", [2, 16])
def test_the_line_that_takes_most_of_loading_is_named_whether_or_not_workers_can_keep_up(cores):
    run = with_samples(run_with(input=150, cores=cores), ["data.py:9 in resample"], 150, "input")
    assert "do the work of data.py:9 once" in check(CPUBottleneck(), run).advice


@pytest.mark.parametrize(("frame", "call"), [("train.py:9 in main", ""), ("train.py:9 in get_batch", "next")])
def test_where_a_library_makes_the_batches_the_loops_line_is_not_called_their_work(frame, call):
    run = with_samples(run_with(input=150), [frame], 150, "input", call=call, library="PIL.ImageFile.load")
    advice = check(CPUBottleneck(), run).advice
    assert "train.py:9" not in advice and "PIL.ImageFile.load" in advice


@pytest.mark.parametrize(
    ("call", "library", "advised"),
    [
        ("img.convert", "PIL.ImageFile.load", "Scale the images down"),
        ("cv2.imread", "", "Scale the images down"),
        ("np.load", "numpy.lib.format.read_array", "not its whole file"),
    ],
)
def test_files_that_are_far_larger_than_their_samples(call, library, advised):
    run = run_with(input=150, read_bytes=32 * 1.25e6, batch_elements=32 * 3 * 64 * 64)
    run = with_samples(run, ["data.py:9 in __getitem__"], 150, "input", call=call, library=library)
    assert advised in check(CPUBottleneck(), run).advice


@pytest.mark.parametrize(
    ("kernel_cores", "advised"),
    [([0.35] * 10, True), ([0.03] * 10, False), ([1] * 3 + [0.03] * 7, False), ([], False)],
    ids=["always", "never", "while they start", "not measured"],
)
def test_workers_that_spend_their_time_in_the_kernel(kernel_cores, advised):
    counters = {"loader_cores": {0: [1] * 10}, "loader_kernel_cores": {0: kernel_cores}}
    run = with_counters(run_with(input=150, workers=1), **counters)
    assert ("MALLOC_TRIM_THRESHOLD_" in check(CPUBottleneck(), run).advice) == advised


@pytest.mark.parametrize(("library", "advised"), [("PIL.ImageFile.load", True), ("tokenizers.encode", False)])
def test_the_first_worker_of_a_job_that_decodes_images_comes_with_the_allocators_settings(library, advised):
    run = with_samples(run_with(input=150), ["data.py:9 in __getitem__"], 150, "input", library=library)
    assert ("MALLOC_TRIM_THRESHOLD_" in check(CPUBottleneck(), run).advice) == advised


def test_without_a_free_core_the_figure_is_a_bound():
    finding = check(CPUBottleneck(), run_with(input=150, cores=1))
    assert "num_workers" not in finding.advice and AT_MOST in finding.advice
    assert finding.saving_s == pytest.approx(150 * MS)


@pytest.mark.parametrize(
    ("call", "library", "advised"),
    [
        ("torch.tensor", "", "torch.from_numpy"),
        ("", "pandas.core.indexing._getitem_axis", "to_numpy()"),
        ("np.array", "PIL.ImageFile.load", "num_workers"),
    ],
)
def test_a_conversion_that_takes_most_of_the_wait_gets_its_own_remedy(call, library, advised):
    run = with_samples(run_with(input=150), ["data.py:9 in collate"], 150, "input", call=call, library=library)
    assert advised in check(CPUBottleneck(), run).advice


@pytest.mark.parametrize(("allowed", "advised"), [((0,), True), (tuple(range(16)), False)])
def test_workers_that_inherit_a_pinned_core_are_named(allowed, advised):
    run = run_with(input=150, workers=4, cpu_share=0.25, load_queued_s=0.7)
    run = replace(run, audits=(Audit(attempt=0, rank=0, step=5, threads=1, allowed_cores=allowed),))
    assert ("sched_setaffinity" in check(CPUBottleneck(), run).advice) == advised


def test_workers_beyond_the_cores_are_named():
    finding = check(CPUBottleneck(), run_with(input=150, cores=2, workers=8))
    assert "More than 2 workers" in finding.advice


@pytest.mark.parametrize(("epoch", "advised"), [(0, False), (STEP // 20, True)])
def test_workers_are_kept_only_if_there_is_another_epoch(epoch, advised):
    assert (
        "persistent_workers" in check(IOBottleneck(), run_with(input=50, cpu_share=0, epoch=epoch)).advice
    ) == advised


def restarting(**loader):
    load_s = np.where(EPOCH_START, 1.6, 0.010)
    settings = {"persistent_workers": False, "location": "train.py:7"} | loader
    wait = np.where(EPOCH_START, 800, 0)
    return run_with(settings, workers=2, input=wait, epoch=STEP // 20, load_s=load_s, load_cpu_s=0.005)


def test_workers_that_start_again_are_kept():
    finding = check(Dataloader(), restarting())
    assert (finding.cause, finding.location) == ("input", "train.py:7")
    assert "persistent_workers=True" in finding.advice
    assert finding.saving_s == pytest.approx(2 * (800 - 10) / 58 * MS)
    assert isinstance(check(IOBottleneck(), restarting()), Passed)


def test_keeping_workers_does_not_keep_a_streams_buffer():
    advice = check(IOBottleneck(), restarting(sampler="_InfiniteConstantSampler")).advice
    assert "shuffle buffer" in advice and "persistent_workers" not in advice


@pytest.mark.parametrize(("first_pass_batches", "remedy"), [(None, "next(iter(loader))"), (1, "persistent_workers")])
def test_a_new_iterator_in_every_step_is_not_an_epoch_of_one_batch(first_pass_batches, remedy):
    facts = {"first_pass_batches": first_pass_batches}
    run = run_with({"persistent_workers": False}, facts, workers=2, input=80, epoch=STEP, load_s=0.01, load_cpu_s=0.01)
    assert remedy in check(Dataloader(), run).advice


def test_batches_that_are_dearer_to_pass_on_than_to_make_need_no_workers():
    finding = check(Dataloader(), run_with(workers=4, input=60, load_s=0.01, load_cpu_s=0.01))
    assert "num_workers=0" in finding.advice
    assert finding.saving_s == pytest.approx(50 * MS)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_sampler_is_not_given_more_workers(workers):
    code = {"sampler_code": {"file": "data.py", "first_line": 10, "last_line": 14}}
    run = run_with(code, workers=workers, input=60, load_s=0.001, load_cpu_s=0.001)
    finding = check(Dataloader(), with_samples(run, ["data.py:12 in __iter__"], 59, phase="input"))
    assert "sampler" in finding.summary and finding.location == "data.py:12"


def test_a_collate_function_is_named_with_its_line():
    run = run_with({"collate_code": {"file": "data.py", "first_line": 10, "last_line": 14}}, input=60, cores=1)
    finding = check(CPUBottleneck(), with_samples(run, ["data.py:3 in pad", "data.py:12 in join"], 59, phase="input"))
    assert "collate function" in finding.advice and finding.location == "data.py:3"


def test_with_workers_the_line_is_the_datasets():
    run = run_with({"dataset_location": "data.py:5"}, workers=1, input=60)
    assert check(CPUBottleneck(), with_samples(run, ["train.py:9 in main"], 59, phase="input")).location == "data.py:5"


@pytest.mark.parametrize(("read_bytes", "wasteful"), [(32 * 30e6, True), (32 * 2e6, False)])
def test_whole_files_are_told_from_large_photos(read_bytes, wasteful):
    run = run_with(input=60, read_bytes=read_bytes, batch_elements=32 * 3 * 224 * 224)
    assert ("memory-mapped" in check(CPUBottleneck(), run).advice) == wasteful


@pytest.mark.parametrize(("samples", "one_by_one"), [(4096, True), (64, False)])
def test_many_cheap_samples_are_fetched_at_once(samples, one_by_one):
    run = run_with({"batch_size": samples}, input=40, samples=samples)
    assert ("data[indices]" in check(CPUBottleneck(), run).advice) == one_by_one


@pytest.mark.parametrize(("wait", "grows"), [(2 * STEP + 1, True), (np.where(STEP < 30, 40, 64), False)])
def test_loading_that_slows_with_the_index_is_not_a_core_that_slows_once(wait, grows):
    assert ("slower as an epoch" in check(CPUBottleneck(), run_with(input=wait)).summary) == grows


def test_queueing_for_a_core_is_not_the_loaders_work():
    run = run_with(input=40, load_cpu_s=0.001, load_queued_s=0.039, preempted_s=0.06)
    for rule in (CPUBottleneck(), IOBottleneck(), Dataloader()):
        assert not hasattr(check(rule, run), "advice")


def test_a_rank_that_loads_for_all_shares_the_reading_out():
    run = built_run(2, input=[40, 0], cpu_share=0)
    sent = run.collectives.assign(operation="broadcast", bucket=-1, in_backward=False, duration_s=0.0)
    (finding,) = check(Straggler(), replace(run, collectives=table("collectives", sent)))
    assert (finding.cause, finding.ranks) == ("storage", (0,))
    assert "own shard" in finding.advice
    assert finding.saving_s == pytest.approx(20 * MS)


@pytest.mark.parametrize(("first_batches", "is_named"), [(1000, True), (1, False)])
def test_batches_that_are_loaded_only_to_be_skipped(first_batches, is_named):
    run = run_with(input=np.where(STEP == 0, 5000, 1), batches=np.where(STEP == 0, first_batches, 1))
    verdict = check(SkippedBatches(), replace(run, ranks=run.ranks.assign(pid=1, closed=True)))
    assert isinstance(verdict, Passed) != is_named
    assert not is_named or "5.0 s" in verdict.summary
