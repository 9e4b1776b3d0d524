"""Profiles of TensorFlow and JAX. Expected values are those that the files were built from."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import sdp_profile
from sdp_profile.readers.xplane import events
from sdp_rules import Skipped, Synchronisations, UnfusedElementwise
from tests.support.xla_profiles import BEGAN_NS, MAP, Profile, cpu_job, field, gpu_job

TESTS = Path(__file__).parents[1]
SLOW_INPUT_ON_RANK_1 = TESTS / "recordings/version-1"
SAMPLES = TESTS.parents[1] / "shared/recordings/tensorflow"
FORMS = ["algo-1.xplane.pb", "algo-1.trace.json"]
PHASES = ["step_s", "input_s", "forward_s", "backward_s", "optimizer_s"]


@pytest.fixture(params=FORMS)
def load(request, tmp_path):
    return lambda profile: sdp_profile.load(profile.write(tmp_path / request.param))


def milliseconds(run, columns=PHASES):
    return (run.steps[columns].mean() * 1000).tolist()


def evidence(run):
    return " ".join(line for finding in sdp_profile.analyze(run).findings for line in finding.evidence)


def test_steps_and_phases_on_a_cpu(load):
    run = load(cpu_job())
    assert (run.facts.framework, run.facts.device, run.ranks["host"].tolist()) == ("tensorflow", "cpu", ["algo-1"])
    assert run.steps["step"].tolist() == list(range(6))
    assert milliseconds(run) == approx([37, 30, 2, 4, 1])
    assert not [notice for notice in run.notices if notice.kind == "damaged"]


def test_layers_without_the_work_of_the_input_pipeline(load):
    operators = sdp_profile.analyze(load(cpu_job())).job.operators
    modules = operators.by_module * 1000
    assert modules.index.tolist() == ["model.wide", "model.head"]
    assert modules[["forward_s", "backward_s"]].to_numpy().ravel() == approx([1.5, 3, 0.5, 1])
    assert (operators.by_kind * 1000).to_dict() == approx({"matrix": 6, "optimizer": 1})
    assert operators.flops is None


def test_a_stage_function_on_a_training_thread_is_no_compute(load):
    profile = cpu_job(steps=1)
    profile.add("tf_data_iterator_resource", "InstantiatedCapturedFunction::Run", 5000, 20_000, id=-7)
    profile.add("tf_Compute", "ExecutorState::Process", 5000, 20_000, id=-7)
    profile.add("tf_Compute", "decode/DecodeJpeg:DecodeJpeg", 5010, 19_000)
    assert milliseconds(load(profile)) == approx([37, 30, 2, 4, 1])


def test_steps_follow_the_gpu(load):
    run = load(gpu_job())
    assert milliseconds(run) == approx([33, 1, 10, 20, 2])
    assert run.devices[["span_s", "compute_s"]].iloc[0].tolist() == approx([0.197, 0.192])
    assert run.kernels.set_index("name")["count"].to_dict() == {
        "wgrad_alg0_engine": 6,
        "volta_scudnn": 6,
        "ApplyAdamKernel": 6,
    }
    report = sdp_profile.analyze(run)
    assert report.job.operators.by_module["time_s"].to_dict() == approx({"model.conv": 0.030})
    assert [finding.summary for finding in report.findings if finding.severity != "info"] == []


@pytest.mark.parametrize("rule", [Synchronisations, UnfusedElementwise])
def test_what_is_not_looked_for_in_these_profiles_does_not_pass(load, rule):
    assert isinstance(rule().check(sdp_profile.analyze(load(gpu_job())).job), Skipped)


def test_a_slow_gpu_among_those_of_two_hosts(tmp_path):
    gpu_job(gpus=2, slow_gpu=-1, host="a").write(tmp_path / "a.xplane.pb")
    gpu_job(gpus=2, slow_gpu=1, host="b").write(tmp_path / "b.xplane.pb")
    run = sdp_profile.load(tmp_path)
    assert run.ranks[["host", "gpu"]].to_numpy().tolist() == [["a", 0], ["a", 1], ["b", 0], ["b", 1]]
    assert set(run.collectives["operation"]) == {"all_reduce"}
    assert (run.steps.groupby("rank")["collective_wait_s"].mean() * 1000).tolist() == approx([19, 19, 19, 4])
    finding = sdp_profile.analyze(run).findings[0]
    assert finding.ranks == (3,) and finding.saving_s == approx(0.015, rel=0.02)


def test_a_slow_worker_on_the_same_host(tmp_path):
    inside = "plugins/profile/2026_01_02_03_04_05/algo-1.xplane.pb"
    cpu_job(input_us=1000, peer_wait_us=31_000).write(tmp_path / "worker1" / inside)
    cpu_job(input_us=30_000, peer_wait_us=2000).write(tmp_path / "other-worker0" / inside)
    run = sdp_profile.load(tmp_path / "worker1", tmp_path / "other-worker0")
    finding = sdp_profile.analyze(run).findings[0]
    assert run.world_size == 2 and finding.ranks == (0,) and finding.saving_s == approx(0.029, rel=0.02)
    assert "slow stage of tf.data is map" in evidence(run)


def test_two_profiles_of_one_host_are_no_more_ranks(tmp_path):
    """Older files have no date of their own."""
    for minute in (10, 20):
        gpu_job(gpus=2, began_ns=0).write(tmp_path / f"plugins/profile/2021_01_02_03_{minute}_00/algo-1.xplane.pb")
    run = sdp_profile.load(tmp_path)
    assert run.world_size == 2 and len(run.steps) == 24


def test_the_json_beside_a_profile_is_not_read_again(tmp_path):
    profile = gpu_job()
    profile.write(tmp_path / "algo-1.xplane.pb")
    for name in ("algo-1.trace.json.gz", "perfetto_trace.json.gz"):
        (tmp_path / name).write_bytes(gzip.compress(profile.json()))
    run = sdp_profile.load(tmp_path)
    assert run.devices["source"].tolist() == ["algo-1.xplane.pb"]
    assert run.steps["start_ns"].iloc[0] == BEGAN_NS + 1_000_000
    assert milliseconds(sdp_profile.load(tmp_path / "algo-1.trace.json.gz")) == approx(milliseconds(run))


def test_a_summary_long_after_the_step_is_no_idle_time(load):
    profile = gpu_job(steps=1)
    profile.launch("MemcpyD2H", 900_000, 900_010, 2, stream=15)
    run = load(profile)
    assert run.devices["idle_s"].tolist() == approx([0])
    assert any("left out 1 short GPU event" in notice for notice in run.notices)


def test_marked_steps_keep_their_numbers(load):
    profile = cpu_job(steps=3)
    for step in range(3):
        profile.add("python", "train", 1000 + 37_000 * step, 37_000, step_num=500 + step)
    profile.add("python", "test", 200_000, 5000, step_num=0)
    run = load(profile)
    assert run.steps["step"].tolist() == [500, 501, 502]
    assert not any("marks no steps" in notice for notice in run.notices)


def test_validation_of_the_same_name_is_in_no_step(load):
    profile = Profile()
    for number in range(7):
        trains, start = number not in (3, 4), 10_000 * number
        profile.call(start, 10_000, "one_step_on_data", graph=1 if trains else 2)
        profile.add("tf_Compute", f"{'gradient_tape/' * trains}model/dense/MatMul:MatMul", start + 10, 9000)
    assert load(profile).steps["step_s"].tolist() == approx([0.01] * 5)


def test_a_checkpoint_gets_the_whole_pause(load):
    profile = cpu_job(steps=1)
    profile.add("python", "EagerLocalExecute: SaveV2", 50_000, 20_000)
    profile.call(88_000, 5000)
    profile.add("tf_Compute", "gradient_tape/model/wide/MatMul:MatMul", 88_000, 5000)
    assert load(profile).steps["checkpoint_s"].tolist() == approx([0, 0.05])


@pytest.mark.parametrize("replicas", [1, 2])
def test_several_steps_in_one_marked_call(load, replicas):
    profile = Profile()
    profile.call(0, 40_000, "multi_step_on_iterator")
    profile.add("python", "train", 0, 40_000, step_num=0)
    for start in range(0, 40_000, 10_000):
        for replica in range(replicas):
            profile.fetch(start, 4000, f"tf_data_iterator_get_next/{replica}")
            profile.add("tf_data_multi_device_iterator_get_next", f"GetNextFromShard{replica}", start, 5)
        profile.add("tf_Compute", "while/gradient_tape/model/dense/MatMul:MatMul", start + 4000, 6000)
    run = load(profile)
    assert len(run.steps) == 4 and milliseconds(run, ["step_s", "input_s"]) == approx([10, 4])


def test_an_eager_loop_has_steps_and_no_backward(load):
    profile = Profile()
    for start in range(0, 40_000, 10_000):
        profile.fetch(start, 4000)
        profile.add("python", "EagerLocalExecute: MatMul", start + 4000, 6000)
    run = load(profile)
    assert len(run.steps) == 3 and milliseconds(run, ["step_s", "input_s"]) == approx([10, 4])
    assert run.steps["backward_s"].isna().all()


def jax_job(functions):
    """The host is done after 1 ms, long before the GPU."""
    profile, free = Profile(), 100
    for number, (name, kernels) in enumerate(functions):
        profile.add("python", f"PjitFunction({name})", 100 * number, 90)
        for index, (path, length) in enumerate(kernels):
            stats = {"hlo_op": f"fusion.{index}", "hlo_module": f"jit_{name}", "name": f"jit({name})/{path}"}
            profile.launch(f"fusion_{index}", 100 * number + 10 * index, max(free, 100 * number + 50), length, **stats)
            free += length
    return profile


def test_jax_runs_ahead_of_its_gpu(load):
    step = [("jvp(Net)/Dense_0/dot_general", 3000), ("transpose(jvp(Net))/Dense_0/dot_general", 6000), ("sub", 1000)]
    run = load(jax_job([("f", step)] * 5))
    assert run.facts.framework == "jax" and run.steps["input_s"].isna().all()
    assert (run.steps[["step_s", *PHASES[2:]]].iloc[-1] * 1000).tolist() == approx([10, 3, 6, 1])
    assert sdp_profile.analyze(run).job.operators.by_module.index.tolist() == ["Net.Dense_0"]


def test_single_operators_of_jax_are_no_steps(load):
    run = load(jax_job([("matmul", [("dot_general", 3000)]), ("exp", [("exp", 2000)])] * 4))
    assert run.steps.empty and run.devices["compute_s"].tolist() == approx([0.02])


def test_a_timeline_of_tensorflow_1(tmp_path):
    planes = ["/job:localhost/replica:0/task:0/device:GPU:0", "/device:GPU:0/stream:13", "/device:GPU:0/stream:all"]
    trace = [
        {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": f"{plane} Compute"}}
        for pid, plane in enumerate(planes)
    ]
    for pid, length in ((0, 20), (1, 4000), (2, 4000)):
        for start, name in ((10**15, "conv1/Conv2D"), (10**15 + 4000, "train/gradients/conv1/Conv2D_grad/Filter")):
            args = {"name": name, "op": "Conv2D"}
            trace.append(
                {
                    "ph": "X",
                    "cat": "Op",
                    "name": "Conv2D",
                    "pid": pid,
                    "tid": 0,
                    "ts": start,
                    "dur": length,
                    "args": args,
                }
            )
    (tmp_path / "timeline.json").write_text(json.dumps({"traceEvents": trace}))
    report = sdp_profile.analyze(tmp_path / "timeline.json")
    assert milliseconds(report.job.run, ["step_s", "forward_s", "backward_s"]) == approx([8, 4, 4])
    assert report.job.operators.by_module["time_s"].to_dict() == approx({"conv1": 0.008})


def pipeline(stages, top=("Root", "Prefetch")):
    """Training waits for 30 ms a step. Each stage is a thread, its path below `top`, its start and its length."""
    profile = Profile()
    for now in range(1000, 200_000, 35_000):
        profile.fetch(now, 30_000, stages=top)
        for thread, path, start, length in stages:
            stats = {"parallelism": 2} if path.rpartition("::")[2].startswith("Parallel") else {}
            profile.add(
                f"tf_data_iterator_resource/{thread}",
                f"Iterator::{'::'.join(top)}::{path}",
                now + start,
                length,
                **stats,
            )
        profile.call(now + 30_000, 5000)
        profile.add("tf_Compute", "gradient_tape/model/dense/MatMul:MatMul", now + 30_000, 5000)
    return profile


@pytest.mark.parametrize(
    ("stages", "named"),
    [
        (
            [(1, "Map", 0, 30_000), (1, "Map::BatchV2", 0, 3000)],
            "map (before prefetch; without num_parallel_calls): it causes 90%",
        ),
        (
            [(1, "ParallelMapV2", 0, 30_000), (2, "ParallelMapV2::TFRecord", 0, 3000)],
            "map (before prefetch; 2 calls at a time): it causes 90%",
        ),
        (
            [
                (1, "ParallelMapV2", 0, 30_000),
                (2, "ParallelMapV2::FlatMap", 0, 27_000),
                (2, "ParallelMapV2::FlatMap[0]::Generator", 0, 27_000),
            ],
            "from_generator (before map, prefetch): it causes 90%",
        ),
        (
            [
                (1, "ParallelInterleaveV4", 0, 30_000),
                *[(2 + n, f"ParallelInterleaveV4[{n}]::TFRecord", 0, 30_000) for n in range(3)],
            ],
            "TFRecordDataset (before interleave, prefetch): it causes 100%",
        ),
        # The reader is always busy, but behind a buffer that is never empty.
        (
            [(1, "Map", 0, 30_000), (1, "Map::Prefetch", 0, 300), (2, "Map::Prefetch::TFRecord", 0, 35_000)],
            "map (before prefetch; without num_parallel_calls): it causes 99%",
        ),
    ],
)
def test_the_slow_stage(tmp_path, stages, named):
    run = sdp_profile.load(pipeline(stages).write(tmp_path / FORMS[0]))
    assert f"The slow stage of tf.data is {named} of the wait" in evidence(run)


def test_no_stage_is_blamed_for_a_call_that_the_profile_lacks(tmp_path):
    run = sdp_profile.load(pipeline([(1, "ParallelMapV2", 0, 30_000)]).write(tmp_path / FORMS[0]))
    assert "Input wait is 30.0 ms" in evidence(run) and "stage" not in evidence(run)


def test_a_capture_gives_a_recording_its_operators_and_stage(tmp_path):
    shutil.copytree(SLOW_INPUT_ON_RANK_1, tmp_path, dirs_exist_ok=True)
    alone = sdp_profile.load(tmp_path)
    cpu_job(steps=3).write(tmp_path / "algo-1/capture-rank1-step6-77.xplane.pb")
    run = sdp_profile.load(tmp_path)
    [profile] = run.profiles
    assert (profile.rank, profile.steps, profile.is_capture) == (1, (6, 7, 8), True)
    assert run.steps.equals(alone.steps) and run.notices == alone.notices
    assert run.input_stages.set_index("stage").loc[MAP.removeprefix("Iterator::"), "wait_s"] == approx(0.027)
    assert "slow stage of tf.data is map" in evidence(run)


def test_a_capture_has_the_operators_of_its_ordinary_steps(tmp_path):
    profile = cpu_job(steps=3)
    for step in range(3):
        profile.add("python", "train", 1000 + 37_000 * step, 37_000, step_num=6 + step)
    profile.call(2000, 9000, "test_step")
    profile.add("tf_Compute", "model/wide/Relu:_FusedMatMul", 2000, 9000)
    operators = sdp_profile.analyze(profile.write(tmp_path / "capture-rank0-step7-77.xplane.pb")).job.operators
    assert operators.profile.steps == (7, 8) and operators.time_s == approx(0.007)


def test_a_capture_that_found_the_buffers_full_names_the_busiest_stage(tmp_path):
    shutil.copytree(SLOW_INPUT_ON_RANK_1, tmp_path, dirs_exist_ok=True)
    profile = cpu_job(steps=3, input_us=100)
    profile.add("tf_data_iterator_resource/2", MAP, 1000, 100_000)
    profile.write(tmp_path / "algo-1/capture-rank1-step6-77.xplane.pb")
    assert "busiest stage of tf.data in the profiled steps is map" in evidence(sdp_profile.load(tmp_path))


def test_a_step_that_traced_is_told_of_and_gives_no_operators(load):
    profile = cpu_job(steps=2)
    profile.call(75_000, 500_000, traced="traced")
    profile.add("tf_Compute", "gradient_tape/model/wide/MatMul:MatMul", 570_000, 3000)
    run = load(profile)
    assert (run.steps[PHASES[2:]].iloc[-1] * 1000).tolist() == approx([0, 3, 0])
    assert run.profiles[0].steps == (0, 1) and any("traced or compiled in 1 step" in notice for notice in run.notices)


def tpu():
    profile = cpu_job(steps=1)
    profile.add("XLA Ops", "fusion", 0, 10, "/device:TPU:0")
    return profile.binary()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gpu_job().binary()[:900], "cut short or damaged"),
        (gzip.compress(gpu_job().binary())[:-200], "cut short or damaged"),
        (b"", "it is empty"),
        (b"\x07" * 100, "nor a file of the profiler of PyTorch, TensorFlow or JAX"),
        (field(1, field(2, "/host:CPU")), "holds no event"),
        (tpu(), "a profile of a TPU"),
        (gpu_job(gpus=65, steps=1).binary(), "more than 64 devices"),
    ],
    ids=["cut", "cut-packed", "empty", "other", "no-events", "tpu", "devices"],
)
def test_one_clear_error(tmp_path, content, cause):
    (tmp_path / FORMS[0]).write_bytes(content)
    with pytest.raises(sdp_profile.InputError, match=rf"algo-1\.xplane\.pb: .*{cause}"):
        sdp_profile.load(tmp_path)


def test_the_limit_on_events(load, monkeypatch):
    monkeypatch.setattr(events, "MOST_EVENTS", 10)
    with pytest.raises(sdp_profile.InputError, match="more than 10 events"):
        load(cpu_job())


def test_json_that_is_cut_short_says_so(tmp_path):
    (tmp_path / FORMS[1]).write_bytes(cpu_job().json()[:-300])
    run = sdp_profile.load(tmp_path)
    assert any("cut short" in notice for notice in run.notices)


def test_json_needs_no_protobuf(tmp_path):
    code = "import sys, sdp_profile; sdp_profile.load(sys.argv[1]); assert 'google.protobuf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, cpu_job().write(tmp_path / FORMS[1])], check=True)


@pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not in ../shared")
def test_the_public_samples():
    """The values are from the files' own events."""
    jax = sdp_profile.load(SAMPLES / "jax_xplane")
    assert (jax.facts.framework, jax.kernels["count"].sum()) == ("jax", 87 + 18)
    tensorflow = sdp_profile.load(SAMPLES / "trace_json")
    assert tensorflow.steps["step_s"].tolist() == approx([0.063929222])
    assert tensorflow.steps[["input_s", "forward_s"]].isna().all(axis=None)
