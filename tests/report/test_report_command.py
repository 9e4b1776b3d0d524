import json
import re
import shutil
import struct
import sys
import zipfile
from xml.etree import ElementTree

import pytest

import sdp_profile
from sdp_core.trace import codec
from tests.support.processes import ROOT, cli, refusal, report, run


@pytest.fixture
def copy(example_job, tmp_path):
    return shutil.copytree(example_job[0], tmp_path / "job")


def test_the_example_agrees_with_its_own_clock_and_sizes(example_job):
    folder, done = example_job
    step_ms, parameters = re.search(r"40 steps, ([\d.]+) ms a step, (\d+) parameters", done.stdout).groups()
    data = json.loads(cli("report", folder, "--json").stdout)
    assert (data["job"]["steps"], data["job"]["world_size"], data["job"]["state"]) == (40, 2, "finished")
    assert sum(bucket["bytes"] for bucket in data["buckets"]) == 4 * int(parameters)
    # The script's mean starts at its fourth step.

    own = sdp_profile.load(folder).steps.query("rank == 0 and step >= 3")
    assert own["step_s"].mean() * 1000 == pytest.approx(float(step_ms), rel=0.05)
    assert data["notices"] == []


def test_no_secret_is_stored(example_job):
    assert not any(b"hunter2" in path.read_bytes() for path in example_job[0].rglob("*.sdp"))


def test_text_fits_100_columns_and_the_page_stands_alone(copy):
    done = cli("report", copy)
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "\x1b" not in done.stdout
    assert done.stdout.index("Step time") < done.stdout.index("Gradient buckets") < done.stdout.index("Ranks\n")
    assert str(copy / "report.html") in done.stderr
    page = (copy / "report.html").read_text()
    assert ElementTree.fromstring(re.search(r"<svg.*?</svg>", page, re.S)[0]).tag.endswith("svg")
    assert not re.search(r'(src|href)="(https?:)?//', page)


def test_json_writes_no_page_and_imports_no_torch(copy):
    imports = run(sys.executable, "-X", "importtime", "-m", "sdp_profile", "report", copy, "--json").stderr
    assert not re.search(r"\| +(torch|matplotlib)$", imports, re.M)
    assert not (copy / "report.html").exists()


def test_a_missing_rank_and_a_cut_file_are_notices(copy):
    next(copy.glob("*/rank1-*")).unlink()
    trace = next(copy.glob("*/rank0-*"))
    trace.write_bytes(trace.read_bytes()[:-5])
    data = report(copy)
    assert data["job"]["ranks"] == [0]
    assert data["breakdown"]["peer_wait"] is None
    assert "no trace of rank 1" in data["notices"][0]
    assert "cut off" in data["notices"][1]


def test_unusable_input_gets_one_message(tmp_path):
    assert "does not exist" in refusal(cli("report", tmp_path / "absent", status=2))
    assert "holds no" in refusal(cli("report", tmp_path, status=2))
    (tmp_path / "notes.txt").write_text("remember the milk")
    assert "notes.txt" in refusal(cli("report", tmp_path / "notes.txt", status=2))
    (tmp_path / "new.sdp").write_bytes(codec.MAGIC + struct.pack("<I", codec.VERSION + 1))
    assert "Upgrade" in refusal(cli("report", tmp_path, status=2))


def test_rules_are_listed_and_explained():
    assert "Straggler" in cli("rules").stdout
    assert "cpu_threshold=90" in cli("rules", "cpubottleneck").stdout
    assert "Did you mean Straggler?" in refusal(cli("rules", "Stragler", status=2))


def test_the_wheel_gives_the_same_report(example_job, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    installed = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    assert str(tmp_path) in run(sys.executable, "-c", "import sdp_rules; print(sdp_rules)", **installed).stdout
    arguments = ("report", example_job[0], "--html", tmp_path / "page.html")
    assert cli(*arguments, **installed).stdout == cli(*arguments).stdout


def test_the_demo_finds_its_bottleneck(tmp_path):
    assert "Rank 1 holds up the job" in cli("demo", cwd=tmp_path).stdout
    [job] = tmp_path.glob("runs/*")
    first = report(job, "--rule", "CPUContention:enabled=false")["findings"][0]  # other tests share the cores
    assert (first["cause"], first["ranks"]) == ("preprocessing", [1])
