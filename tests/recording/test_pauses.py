"""Real recompilations, and a real IPython shell that idles."""

import sys

import pytest
import torch

import sdp_profile
from sdp_rules import Hang, Recompilation, StepOutlier
from tests.support.processes import JOBS, run

pytest.importorskip("IPython")
JOB = JOBS / "pauses.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pauses")
    run(sys.executable, JOB, folder)
    return folder


def recompilation(folder):
    return sdp_profile.analyze(folder, rules=[Recompilation(min_saving=0)])


def test_the_first_compilation_is_no_fault_and_not_productive(folder):
    report = recompilation(folder / "once")
    assert report.results["Recompilation"].status == "passed"
    assert report.to_dict()["goodput"]["compilation_s"] > 0


@pytest.mark.parametrize(("name", "advice"), [("sizes", "dynamic=True"), ("value", "tensor"), ("anew", "once")])
def test_the_advice_fits_the_reason(folder, name, advice):
    [finding] = recompilation(folder / name).problems
    assert finding.cause == "compilation" and advice in finding.advice and finding.saving_s > 0
    assert "secret" not in str(finding.evidence)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch keeps no record of reaching its limit")
@pytest.mark.parametrize("name", ["sizes", "value", "anew"])
def test_giving_up_is_reported_only_at_the_limit(folder, name):
    [finding] = recompilation(folder / name).problems
    assert ("gave up" in finding.summary) == (name == "value")


def test_each_recompilation_has_its_reason(folder):
    [finding] = recompilation(folder / "sizes").findings
    reasons = [line for line in finding.evidence if "size mismatch" in line]
    assert [line.partition(":")[0] for line in reasons] == ["Step 5", "Step 10", "Step 15", "Step 20"]
    assert finding.location.startswith(f"{JOB}:")


def test_idle_time_between_cells_is_no_stall_no_hang_and_no_loss(folder):
    report = sdp_profile.analyze(folder / "notebook", rules=[Hang(timeout=2), StepOutlier()])
    data = report.to_dict()
    assert data["job"]["steps"] == 40 and report.job.run.steps["step_s"].max() < 3
    assert "Hang" not in [finding.rule for finding in report.findings]
    assert data["ledger"]["idle_s"] >= 4.5
    assert data["goodput"]["total_s"] <= data["ledger"]["wall_s"] - 4.5
