from dataclasses import replace

import numpy as np
import pytest

from sdp_profile.analysis.buckets import split_collectives
from sdp_profile.analysis.step_time import steps_per_epoch, warmup
from sdp_profile.job import Job
from sdp_profile.model.run import table
from tests.support.built_runs import built_run, with_samples


def test_waiting_for_a_peer_is_told_from_transfer():
    job = Job(built_run(2, input=[0, 40], forward=10, backward=20, optimizer=10, transfer=20))
    assert job.step_time.mean == pytest.approx(0.1)
    expected = {
        "compute": 0.4,
        "input": 0.2,
        "communication": 0.2,
        "peer_wait": 0.2,
        "checkpoint": 0,
        "gc": 0,
        "other": 0,
    }
    assert job.breakdown == pytest.approx(expected, abs=1e-6)
    [bucket] = job.buckets.to_dict("records")
    assert (bucket["wait_s"], bucket["transfer_s"], bucket["bus_bytes_s"]) == pytest.approx((0.02, 0.02, 25e6 / 0.02))


def test_queueing_behind_an_earlier_bucket_is_not_transfer_and_clocks_need_not_agree():
    hour_ns = 3600 * 10**9
    rows = [
        {"rank": 0, "sequence": 0, "start_ns": 0, "duration_s": 5.0},
        {"rank": 0, "sequence": 1, "start_ns": 10**9, "duration_s": 7.0},
        {"rank": 1, "sequence": 0, "start_ns": hour_ns + 2 * 10**9, "duration_s": 3.0},
        {"rank": 1, "sequence": 1, "start_ns": hour_ns + 3 * 10**9, "duration_s": 5.0},
    ]
    split = split_collectives(table("collectives", rows))
    assert split["wait_s"].tolist() == [2, 2, 0, 0]
    assert split["transfer_s"].tolist() == [3, 3, 3, 3]


def test_warm_up_lasts_until_times_settle_and_later_stalls_count():
    forward = np.full((60, 1), 35.0)
    forward[:4], forward[30] = 500, 35 + 560
    run = built_run(2, input=0, forward=forward, transfer=0)
    assert warmup(run)[0] == 4
    assert Job(run).step_time.mean == pytest.approx(0.110)
    assert steps_per_epoch(run) == 20


def test_one_rank_of_two_cannot_show_peer_wait():
    run = built_run(2)
    assert Job(replace(run, steps=run.steps.query("rank == 0"))).breakdown["peer_wait"] is None


def test_inference_in_every_step_is_part_of_training():
    job = Job(built_run(2, input=0, transfer=5, validation_s=0.02))
    assert job.step_time.mean == pytest.approx(0.120)


def test_other_time_that_samples_found_inside_a_module_is_compute():
    run = with_samples(built_run(2, input=0, transfer=0, other=30), ["a.py:1 in forward"], 30, in_model=True)
    assert Job(run).breakdown["compute"] == pytest.approx(1)


def test_time_on_the_way_to_backward_is_compute_only_where_samples_found_the_model():
    run = built_run(2, input=0, transfer=0, forward=60, backward=35, inferred_s=0.06, facts={"device": "cpu"})
    run = with_samples(run, ["a.py:1 in forward"], 20, phase="inferred", in_model=True)
    run = with_samples(run, ["a.py:9 in next_batch"], [40, 40], phase="inferred")
    assert Job(run).breakdown["other"] == pytest.approx(0.4)


@pytest.mark.parametrize(("facts", "other_share"), [({}, 0.25), ({"models": None}, 0)])
def test_a_line_beside_ddps_forward_is_no_model_although_no_sample_met_that_forward(facts, other_share):
    """A host may queue forward between two samples every time. Without DDP, the line may be the model itself."""
    run = built_run(2, input=0, transfer=0, forward=80, backward=75, inferred_s=0.04, facts=facts)
    run = with_samples(run, ["a.py:9 in log"], 40, phase="inferred")
    run = replace(run, lines=run.lines.assign(device="idle"))
    assert Job(run).breakdown["other"] == pytest.approx(other_share, abs=1e-6)


def test_a_prefetch_thread_that_never_rests_makes_the_wait_input():
    run = built_run(2, input=np.nan, transfer=5, other=[0, 100], load_s=[0.01, 0.2], load_cpu_s=0.001)
    assert Job(run).breakdown["input"] == pytest.approx(0.25)
    assert Job(built_run(2, input=np.nan, other=100, load_s=0.01)).breakdown["input"] is None
