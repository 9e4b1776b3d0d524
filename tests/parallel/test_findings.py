"""Each fault is acted out with and without its fix, and the saving must be the difference."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import sdp_profile
from sdp_profile.compare.comparison import Comparison
from sdp_profile.errors import InputError
from sdp_profile.job import Job
from sdp_profile.replay import recorded
from sdp_profile.replay.edits import without
from sdp_profile.scaling.build import scale
from tests.support.acted_runs import Work, acted_run, blocking, gpipe, one_f_one_b, pipeline_script
from tests.support.built_runs import MS
from tests.support.invariants import broken_invariants


def pipeline(layers=(4, 4, 4, 4), microbatches=16, replicas=1, factor=lambda *_: 1, fixed_ms=0, script=(), **settings):
    """A layer's forward takes 16 ms for the batch. `factor(rank, step, microbatch)` stretches a pass."""

    def pass_ms(rank, step, stage, task, microbatch):
        forward_ms = layers[stage] * (fixed_ms + 16 / microbatches) * factor(rank, step, microbatch)
        return forward_ms * (1 if task == "forward" else 2)

    orders = one_f_one_b(len(layers), microbatches)
    acting = pipeline_script(orders, pass_ms, replicas, **{"message_ms": 0.2, "sync_ms": 3} | dict(script))
    names = {1 + place: "dp" for place in range(len(layers))}
    return acted_run(acting, len(layers) * replicas, schedule="Schedule1F1B", group_names=names, **settings)


def step_s(run):
    return Job(run).step_time.mean


def only_problem(run):
    report = sdp_profile.analyze(run)
    assert not broken_invariants(report)
    [problem] = report.problems
    return problem


def test_a_balanced_pipeline_with_a_small_bubble_is_healthy_and_counts_its_batch_once():
    run = pipeline(replicas=2, steps=14)
    report = sdp_profile.analyze(run)
    data = report.to_dict()
    assert data["verdict"] == "healthy"
    assert "2 data x 4 pipeline" in str(report)
    assert data["throughput"] == approx(2 * 32 / step_s(run))
    assert [stage["ranks"] for stage in data["pipeline"]["stages"]] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert sum(sum(filter(None, rank.values())) - rank["rank"] for rank in data["critical_path"]) == approx(
        step_s(run), rel=0.01
    )


def test_the_breakdown_parts_bubble_slower_stage_and_transfer():
    # 16 passes of 21 ms on the last stage and three of 9 ms to fill, where balanced stages would take 19 of 12 ms.
    silent = pipeline((3, 3, 3, 7), replicas=2, script={"message_ms": 0, "sync_ms": 0})
    job = Job(pipeline((3, 3, 3, 7), replicas=2, script={"message_ms": 0, "sync_ms": 20}))
    assert step_s(silent) == approx(363 * MS)
    seconds = {name: share * job.step_time.mean / MS for name, share in job.breakdown.items() if share}
    expected = {"compute": 192, "bubble": 36, "peer_wait": 363 - 228, "communication": 20}
    assert {name: seconds[name] for name in expected} == approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("layers", "microbatches", "rank", "move"),
    [((3, 3, 3, 7), 4, 3, "19% from stage 3 to 2"), ((7, 3, 3, 3), 16, 0, "19% from stage 0 to 1")],
)
def test_uneven_stages(layers, rank, move, microbatches):
    run = pipeline(layers, microbatches)
    finding = only_problem(run)
    assert (finding.cause, finding.ranks) == ("stage_imbalance", (rank,))
    assert move in finding.advice
    assert step_s(run) - finding.saving_s == approx(step_s(pipeline(microbatches=microbatches)), rel=0.002)


def test_a_large_bubble_gets_a_bound_that_holds():
    run = pipeline(microbatches=4, fixed_ms=1)
    finding = only_problem(run)
    assert (finding.cause, finding.ranks) == ("bubble", (0, 1, 2, 3))
    assert "8 micro-batches" in finding.advice and "0.5 times" in finding.advice
    assert "upper bound" in finding.evidence[-1]
    assert finding.saving_s > step_s(run) - step_s(pipeline(microbatches=8, fixed_ms=1)) > 0


def test_a_batch_that_cannot_be_split_further_gets_another_schedule():
    assert "Interleaved1F1B" in only_problem(pipeline(microbatches=4, samples=4)).advice


def test_two_counts_of_micro_batches_predict_a_third():
    runs = {count: pipeline(microbatches=count, fixed_ms=1) for count in (4, 8, 16, 32)}
    comparison = Comparison(sdp_profile.analyze(runs[4]), sdp_profile.analyze(runs[8]))
    points = {point["microbatches"]: point for point in comparison.to_dict()["microbatches"]}
    assert {count: point["step_time_s"] for count, point in points.items()} == approx(
        {count: step_s(run) for count, run in runs.items()}, rel=0.01
    )
    assert points[16]["step_time_s"] > points[8]["step_time_s"]  # which one recording would have promised as a gain


def test_a_slow_rank_is_judged_against_its_stage():
    run = pipeline((4, 4, 4, 4), replicas=2, factor=lambda rank, *_: 1.5 if rank == 6 else 1)
    finding = only_problem(run)
    assert (finding.rule, finding.ranks) == ("Straggler", (6,))
    assert step_s(run) - finding.saving_s == approx(step_s(pipeline(replicas=2)), rel=0.002)


@pytest.mark.parametrize("replicas", [1, 3])
def test_uneven_sequences(replicas):
    lengths = np.random.default_rng(0).choice([0.5, 0.5, 0.5, 2.5], (replicas, 12, 16))
    run = pipeline(replicas=replicas, factor=lambda rank, step, microbatch: lengths[rank // 4, step, microbatch])
    even = pipeline(replicas=replicas, factor=lambda _rank, step, _microbatch: lengths[:, step].mean())
    finding = sdp_profile.analyze(run).problems[0]
    assert finding.rule == "UnevenMicrobatches"
    assert step_s(run) - finding.saving_s == approx(step_s(even), rel=0.02)


def test_noise_in_single_passes_is_not_called_uneven_sequences():
    noise = np.random.default_rng(0)
    results = sdp_profile.analyze(pipeline(factor=lambda *_: noise.choice([0.5, 0.5, 0.5, 2.5]))).results
    assert results["UnevenMicrobatches"].status == "passed"


@pytest.mark.parametrize("clock_ms", [(0, 0.05, -0.05, 0), (0, 40, -3000, 7)])
def test_hosts_clocks_do_not_change_the_answer(clock_ms):
    job = Job(pipeline((3, 3, 3, 7), nodes=4, clock_ms=clock_ms, script={"message_ms": 1}))
    assert job.replayed_step_s == approx(job.step_time.mean, rel=0.002)
    assert [kind.transfer_s / kind.calls for kind in job.collective_kinds] == approx([1 * MS] * 2, rel=0.05)


@pytest.mark.parametrize("most_cells", [recorded.MOST_CELLS, 3000])
def test_steps_between_the_samples_are_replayed_with_their_own_work(monkeypatch, most_cells):
    """With few cells, some steps stand in for the rest."""
    monkeypatch.setattr(recorded, "MOST_CELLS", most_cells)
    acting = pipeline_script(gpipe(2, 8), lambda *_: 5)

    def script(rank, step):
        return [Work("checkpoint", 400 * (rank == 0 and step % 50 == 30)), *acting(rank, step)]

    job = Job(acted_run(script, 2, steps=102, recorded=range(8)))
    assert job.replayed_step_s == approx(job.step_time.mean, rel=0.005)
    assert job.saving_s(without("checkpoint")) == approx(2 * 0.4 / 100, rel=0.03)


def test_a_pipeline_that_cannot_be_replayed_says_so_and_calls_nothing_transfer():
    run = pipeline(microbatches=4, steps=14)
    first_release = replace(run, actions=run.actions.iloc[:0], collectives=run.collectives.assign(peer=-1, number=-1))
    lost_rank = replace(run, **{name: getattr(run, name).query("rank != 2") for name in ("steps", "actions")})
    for lacking in (first_release, lost_rank):
        data = sdp_profile.analyze(lacking).to_dict()
        assert (data["verdict"], data["pipeline"], data["breakdown"]["communication"]) == ("unknown", None, None)
        assert data["job"]["global_batch"] == 32


def test_an_exchange_between_neighbours_is_no_pipeline():
    def script(rank, _step):
        out, back = (blocking("send" if rank == source else "recv", (source, 1 - source), 1) for source in (0, 1))
        return [Work("forward", 30), *out, *back, Work("backward", 60 + 40 * rank)]

    report = sdp_profile.analyze(acted_run(script, 2))
    assert report.to_dict()["layout"] == {"data": 2, "pipeline": 1, "tensor": 1, "expert": 1}
    assert [(finding.rule, finding.ranks) for finding in report.problems] == [("Straggler", (1,))]


def experts(load=lambda *_: 1, slow=None):
    """Two layers on four ranks. `load(rank, step, layer)` is against the mean."""

    def script(rank, step):
        events = []
        for phase, ms in (("forward", 10), ("backward", 20)):
            for layer in range(2):
                tokens, details = load(rank, step, layer), {"in_backward": phase == "backward"}
                events += [Work(phase, 2), *blocking("all_to_all", range(4), 1, bytes=10_000, **details)]
                events.append(Work(phase, ms * tokens * (1.6 if rank == slow else 1)))
                events += blocking("all_to_all", range(4), 1, bytes=int(10_000 * tokens), **details)
        return [*events, Work("optimizer", 1)]

    return acted_run(script, 4)


@pytest.mark.parametrize(
    ("hot", "ranks"), [(lambda *_: 2, (2,)), (lambda step, layer: (step + layer) % 4, (0, 1, 2, 3))]
)
def test_a_hot_expert(hot, ranks):
    run = experts(lambda rank, step, layer: 2.5 if rank == hot(step, layer) else 0.5)
    finding = only_problem(run)
    assert (finding.cause, finding.ranks) == ("routing", ranks)
    assert step_s(run) - finding.saving_s == approx(step_s(experts()), rel=0.002)
    assert Job(run).throughput == approx(4 * 32 / step_s(run))


def test_a_slow_rank_with_an_ordinary_load_is_no_hot_expert():
    finding = only_problem(experts(lambda rank, step, _: 1.15 if rank == step % 4 else 0.95, slow=1))
    assert (finding.rule, finding.ranks) == ("Straggler", (1,))


def tensor_by_data(tensor_is_last, hosts=2):
    """Hosts of two ranks, and tensor groups of two. A megabyte takes 1 ms within a host, and 10 ms between them."""
    ranks = np.arange(2 * hosts)
    mesh = ranks.reshape(hosts, 2) if tensor_is_last else ranks.reshape(2, hosts).T
    tensor_groups, data_groups = ([tuple(group) for group in groups.tolist()] for groups in (mesh, mesh.T))

    def number(members):
        return 10 * members[0] + members[1]

    def script(rank, _step):
        def summed(groups, megabytes, **details):
            [members] = [group for group in groups if rank in group]
            ms = megabytes * (1 if members[0] // 2 == members[-1] // 2 else 10)
            return blocking("all_reduce", members, ms, bytes=megabytes * 10**6, group=number(members), **details)

        forward = [Work("forward", 10), *summed(tensor_groups, 1)] * 4
        backward = [Work("backward", 20), *summed(tensor_groups, 1, in_backward=True)] * 4
        return [*forward, *backward, *summed(data_groups, 2), Work("optimizer", 1)]

    names = dict.fromkeys(map(number, data_groups), "dp")
    return acted_run(script, 2 * hosts, nodes=hosts, steps=14, group_names=names)


def test_tensor_parallelism_across_hosts():
    crossing, within = tensor_by_data(tensor_is_last=False), tensor_by_data(tensor_is_last=True)
    finding = only_problem(crossing)
    assert (finding.rule, finding.cause) == ("TensorParallelAcrossHosts", "communication")
    # The fast link shows only one size, so all its time may be latency, and the saving is on the safe side.
    assert step_s(within) <= step_s(crossing) - finding.saving_s <= 1.06 * step_s(within)
    data = sdp_profile.analyze(within).to_dict()
    assert (data["verdict"], data["layout"]["tensor"], data["job"]["global_batch"]) == ("healthy", 2, 64)


def test_tensor_parallelism_across_hosts_where_no_transfer_shows_the_link_within_one():
    finding = only_problem(tensor_by_data(tensor_is_last=False, hosts=4))
    assert (finding.rule, finding.saving_s) == ("TensorParallelAcrossHosts", None)
    assert "at most 80.0 ms" in " ".join(finding.evidence)  # 8 all-reduces of 10 ms


def test_scale_adds_replicas_to_a_hybrid_job():
    noise = np.random.default_rng(0).uniform(0.8, 1.2, (8, 40))

    def on_nodes(nodes):
        """A node holds a replica, and a ring of n sends 2(n - 1)/n of the gradients."""
        script = {"sync_ms": 60 * 2 * (nodes - 1) / nodes, "sync_bytes": 10**8}
        settings = {"nodes": nodes, "steps": 40, "backend": "gloo", "script": script}
        return pipeline((4, 4), 4, nodes, lambda rank, step, _: noise[rank // 2, step], **settings)

    _, predicted = scale(on_nodes(2), nodes=[8]).to_dict()["points"]
    assert (predicted["basis"], predicted["ranks"]) == ("predicted", 16)
    assert predicted["throughput"] == approx(8 * 32 / step_s(on_nodes(8)), rel=0.03)


def test_scale_gives_a_lone_replica_its_gradients_to_send():
    run = pipeline((4, 4), 4, backend="gloo", gradient_bytes=10**8)
    with pytest.raises(InputError, match="--network"):
        scale(run, nodes=[2])
    point = scale(run, nodes=[2], network="8Gbit/s").to_dict()["points"][-1]
    # Two stages send 100 MB each over a link of 1 GB/s, of which TCP gets most.
    assert 0.2 < point["step_time_s"] - step_s(run) < 0.3
