"""`sdp-profile run --engine`, launchers, and how jobs end."""

import json
import os
import shutil
import sys

import pytest

import sdp_profile
from sdp_core.engine.launchers import export_torchrun_variables
from sdp_core.placement import placement
from tests.support.processes import CLI, JOBS, free_port, record, report, run


def test_an_unchanged_gloo_script_gets_gloos_weights_and_the_engines_trace(forked_job, tmp_path):
    on_the_engine = record(tmp_path, JOBS / "plain.py", ranks=2, flags=["--engine"])
    assert on_the_engine.stdout == forked_job[1].stdout
    data, rows = report(tmp_path), sdp_profile.load(tmp_path).collectives
    assert (data["job"]["backend"], data["job"]["state"]) == ("smddp", "finished")
    assert sum(bucket["bytes"] for bucket in data["buckets"]) == data["job"]["gradient_bytes"]
    for bucket in data["buckets"]:
        assert (bucket["algorithm"], bucket["exchange_s"]) == ("shared_memory", 0)
        assert bucket["transfer_s"] == pytest.approx(bucket["local_s"])
    assert not rows.duplicated(["rank", "step", "sequence"]).any()
    stages_s = rows[["queued_s", "peers_s", "local_s", "exchange_s"]]
    assert (stages_s >= 0).all(axis=None)
    assert (stages_s.sum(axis=1) - rows["duration_s"]).abs().median() < 0.002
    assert "local reduce" in str(sdp_profile.analyze(tmp_path))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_a_script_for_awss_library_under_mpirun(tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    done = run(*mpirun, *loopback, *CLI, "run", "--engine", "-o", tmp_path, "--", sys.executable, JOBS / "for_aws.py")
    assert sorted(done.stdout.splitlines()) == ["rank 0 of 2, local 0", "rank 1 of 2, local 1"]
    recorded = sdp_profile.load(tmp_path)
    waits = recorded.collectives.query("step > 1").groupby(["bucket", "rank"])["peers_s"].median()
    assert waits[0, 0] > 0.03 > waits[0, 1]
    assert waits[-1, 1] > 0.01
    assert recorded.steps.query("rank == 1")["collective_wait_s"].median() > 0.01
    assert [finding.ranks for finding in sdp_profile.analyze(recorded, rules=["Straggler"]).findings] == [(1,)]


IMPORT_AWS = "import smdistributed.dataparallel.torch.torch_smddp as library; print(getattr(library, 'MAKER', None))"


def with_installed(folder, *modules):
    for module in modules:
        (folder / module).parent.mkdir(parents=True, exist_ok=True)
        (folder / module).write_text("MAKER = 'AWS'")
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def test_awss_library_is_never_shadowed(tmp_path):
    env = with_installed(tmp_path, "smdistributed/dataparallel/torch/torch_smddp.py")
    assert record(tmp_path / "job", "-c", IMPORT_AWS, flags=["--engine"], env=env).stdout == "AWS\n"


def test_an_old_release_of_awss_library_is_not_added_to(tmp_path):
    env = with_installed(tmp_path, "smdistributed/dataparallel/torch/__init__.py")
    assert "No module named" in record(tmp_path / "job", "-c", IMPORT_AWS, flags=["--engine"], env=env, status=1).stderr


def test_without_the_flag_there_is_no_stand_in(tmp_path):
    assert "No module named 'smdistributed'" in record(tmp_path, "-c", IMPORT_AWS, status=1).stderr


def test_other_ways_to_ask_for_gloo_under_slurm_with_nowhere_to_record(tmp_path):
    script = """
from torch.distributed import destroy_process_group, get_backend, init_process_group, monitored_barrier, new_group
for backend in (None, "GLOO", "cpu:gloo"):
    init_process_group(backend)
    monitored_barrier()
    print(get_backend(), get_backend(new_group()), get_backend(new_group(backend="gloo")))
    destroy_process_group()
"""
    (tmp_path / "file").touch()
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
    done = record(tmp_path / "file" / "job", "-c", script, flags=["--engine"], env=slurm)
    assert done.stdout.split() == ["smddp"] * 9
    assert "unrecorded" in done.stderr


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-06,09],cpu1", "gpu03"), ("a1,b[1-2]", "a1"), ("rack[2-3]-n[10,12]", "rack2-n10")]
)
def test_slurms_variables_become_torchruns(monkeypatch, nodes, first):
    slurm = {"PROCID": "5", "NTASKS": "8", "LOCALID": "1", "JOB_ID": "77", "STEP_NODELIST": nodes, "NNODES": "2"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()} | {"MASTER_PORT": "9"})
    before = placement()
    export_torchrun_variables()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    assert [os.environ[name] for name in names] == ["5", "8", "1", first, "9"]
    assert placement() == before


def test_exit_never_hangs_or_aborts(tmp_path):
    statuses = json.loads(run(sys.executable, JOBS / "endings.py", tmp_path, timeout=200).stdout)
    assert len(statuses) == 12
    assert statuses == {name: [1, 1] if name.startswith("crash") else [0, 0] for name in statuses}
