import ast
import os
import shutil
import subprocess
import sys

import pytest

import sdp_profile
from tests.support.processes import CLI, JOBS, ROOT, cli, free_port, record, report, run, torchrun, words

PLAIN = JOBS / "plain.py"


def other_python(*versions):
    for version in versions:
        found = [
            shutil.which(f"python{version}"),
            *(p for p in (ROOT.home() / ".pyenv/versions").glob(f"{version}.*/bin/python")),
        ]
        for python in filter(None, found):
            if run(python, "-V", status=None).returncode == 0:
                return python
    pytest.skip(f"needs Python {' or '.join(versions)}")


def test_weights_are_bit_identical_at_three_ranks(tmp_path):
    recorded = record(tmp_path / "job", PLAIN, ranks=3).stdout
    forked = ["--start", "fork", "--ranks", 3, "--store", (tmp_path / "store").as_uri()]  # so torch is imported once
    assert recorded.count("weights") == 3
    assert recorded == run(sys.executable, PLAIN, *forked).stdout
    assert report(tmp_path / "job")["job"]["ranks"] == [0, 1, 2]


def test_plain_python_with_spawned_workers(tmp_path):
    record(tmp_path, PLAIN, "--workers", "spawn", "--sleep", 0.002)
    run = sdp_profile.load(tmp_path)
    assert (run.world_size, len(run.ranks), len(run.steps), run.state) == (1, 1, 12, "finished")
    assert run.steps["load_s"].sum() >= 12 * 16 * 0.002
    assert {"cpu_percent", "core_percent", "memory_used_bytes", "trainer_cores", "loader_cores"} <= set(
        run.counters["name"]
    )


def test_mp_spawn_with_either_start_method(forked_job, tmp_path):
    record(tmp_path / "job", PLAIN, "--start", "spawn", "--store", (tmp_path / "store").as_uri())
    for folder in (tmp_path / "job", forked_job[0]):
        ranks = sdp_profile.load(folder).ranks
        assert ranks[["rank", "steps", "closed"]].to_numpy().tolist() == [[0, 12, True], [1, 12, True]]


def test_two_launchers_are_two_nodes_of_one_job_and_so_are_their_copies(tmp_path):
    port = free_port()
    launchers = [
        subprocess.Popen(
            words(
                *CLI,
                "run",
                "-o",
                tmp_path / "job",
                "--",
                *torchrun(1, "--nnodes", 2, "--node-rank", node, port=port),
                PLAIN,
            )
        )
        for node in (0, 1)
    ]
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    job = report(tmp_path / "job")["job"]
    assert (job["nodes"], job["ranks"], job["steps"], job["attempts"]) == (2, [0, 1], 12, 1)
    for number, node in enumerate((tmp_path / "job").iterdir()):
        shutil.copytree(node, tmp_path / "copies" / f"host{number}" / node.name)
    assert report(tmp_path / "copies")["job"] == report(tmp_path / "copies", tmp_path / "job")["job"] == job


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_under_mpirun_a_host_has_one_monitor(tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    job = [sys.executable, PLAIN, "--store", (tmp_path / "store").as_uri()]
    run(*mpirun, *loopback, *CLI, "run", "-o", tmp_path / "job", "--", *job)
    assert len(list(tmp_path.glob("job/*/monitor-*"))) == 1
    job = report(tmp_path / "job")["job"]
    assert (job["nodes"], job["ranks"], job["state"]) == (1, [0, 1], "finished")


def test_under_srun_a_host_has_one_monitor_and_ranks_choose_one_folder(tmp_path):
    for rank in "01":
        slurm = {
            "SLURM_JOB_ID": "7",
            "SLURM_STEP_ID": "0",
            "SLURM_NTASKS": "2",
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank,
        }
        cli("run", "--", "true", env=slurm, cwd=tmp_path)
    [node] = tmp_path.glob("runs/*/*")
    assert sorted(path.name.split("-")[0] for path in node.iterdir()) == ["launcher", "launcher", "monitor"]


def test_an_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'yes'")
    code = "import sys; print(sys.modules['sitecustomize'].MINE, 'torch' in sys.modules)"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert record(tmp_path / "job", "-c", code, env={"PYTHONPATH": path}).stdout == "yes False\n"


def test_an_interpreter_that_has_only_torch_is_recorded(tmp_path):
    import torch

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    python = tmp_path / "bare/bin/python"
    # A folder on PYTHONPATH has its .pth files ignored, so this lends torch without our editable install.
    lent = {"PYTHONPATH": os.path.dirname(torch.__path__[0])}
    assert run(python, "-c", "import sdp_core", env=lent, cwd=tmp_path, status=None).returncode == 1
    command = ["env", f"PYTHONPATH={ROOT}/sdp_core/recording/_boot:{lent['PYTHONPATH']}", python, PLAIN]
    cli("run", "-o", tmp_path / "job", "--", *command, cwd=tmp_path)
    assert report(tmp_path / "job")["job"]["steps"] == 12


def test_sdp_core_parses_as_python_3_10():
    files = list((ROOT / "sdp_core").rglob("*.py"))
    assert all(ast.parse(path.read_text(), feature_version=(3, 10)) for path in files) and files


@pytest.mark.parametrize("versions", [("3.9", "3.8"), ("2.7",)])
def test_an_older_python_is_warned_and_runs(tmp_path, versions):
    done = cli("run", "-o", tmp_path, "--", other_python(*versions), "-c", "print('trained')")
    assert done.stdout == "trained\n"
    assert done.stderr.count("needs Python 3.10") == 1
