import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

import sdp_profile
from sdp_core.trace import schema
from sdp_core.trace.writer import TraceWriter
from sdp_profile.compare.comparison import Comparison
from sdp_profile.compare.document import comparison_document
from sdp_profile.findings.catalogue import markdown
from sdp_profile.model.run import Run
from sdp_rules import ProfilerReport, Rule, Straggler
from tests.support.built_runs import built_run, noise, with_counters
from tests.support.processes import ROOT, cli, refusal, report

OWN_RULE = '''
from dataclasses import dataclass
from sdp_rules import Finding, Passed, Rule

@dataclass(frozen=True)
class TooFewSteps(Rule):
    """The job is short."""
    least: int = 10

    def check(self, job):
        return Finding(summary="Too [bold]short\\x1b[2J") if len(job.grid) < self.least else Passed()
'''


def findings(run, **options):
    return [(found.rule, found.cause, found.ranks) for found in sdp_profile.analyze(run, **options).findings]


def test_one_root_cause_gives_one_finding():
    run = with_counters(built_run(input=[1, 1, 60, 1], cpu_share=0), gpu_percent={2: [40] * 20}, cpu_percent=[5] * 20)
    result = sdp_profile.analyze(run)
    [finding] = result.findings
    assert (finding.rule, finding.cause, finding.ranks) == ("Straggler", "storage", (2,))
    assert {"IOBottleneck", "LowGPUUtilization"} <= set(finding.also_seen_by)
    assert result.results["IOBottleneck"].status == "fired"


def test_a_loader_that_is_slow_everywhere_is_not_one_ranks_fault():
    assert findings(built_run(input=[60, 60, 80, 60])) == [("CPUBottleneck", "preprocessing", (0, 1, 2, 3))]


def test_two_faults_that_hide_each_other_are_replayed_together_and_priced():
    run = built_run(nodes=2, input=[50, 0, 0, 0], cpu_share=0, forward=[30, 30, 30, 60])
    data = sdp_profile.analyze(run, price=18).to_dict()
    assert [(found["ranks"], found["saving_s"]) for found in data["findings"]] == [
        ([0], pytest.approx(0.020, rel=1e-3)),
        ([3], pytest.approx(0, abs=1e-6)),
    ]
    assert data["replay"]["all_fixes_saving_s"] == pytest.approx(0.050, rel=1e-3)
    assert data["replay"]["saved_usd"] == pytest.approx(60 * 0.050 / 3600 * 2 * 18, rel=1e-3)


def test_a_tensor_parallel_job_is_not_replayed():
    run = built_run(forward=[30, 30, 90, 30])
    data = sdp_profile.analyze(replace(run, collectives=run.collectives.assign(group_size=2))).to_dict()
    assert data["replay"] is None
    assert "tensor-parallel" in data["rules"]["Straggler"]["reason"]


@pytest.mark.parametrize("run", [Run(), built_run(1, 1), built_run(2, 2), built_run(2, input=np.nan, forward=np.nan)])
def test_thin_runs_give_strict_json_and_no_rule_raises(run):
    result = sdp_profile.analyze(run)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["schema_version"] == 1
    assert not [notice for notice in result.notices if "raised" in notice]
    assert "Not measured, and how to measure it" in result._repr_html_()


def test_a_rule_that_raises_is_a_notice_and_the_others_still_run():
    @dataclass(frozen=True)
    class Broken(Rule):
        def check(self, job):
            raise KeyError("oops")

    result = sdp_profile.analyze(built_run(forward=[30, 30, 90, 30]), rules=[Broken(), Straggler()])
    assert result.notices == ["rule Broken was skipped: it raised KeyError: 'oops'"]
    assert [found.rule for found in result.findings] == ["Straggler"]


def test_profiler_report_overrides():
    run = built_run(input=40)
    assert findings(run, rules=[ProfilerReport()])
    assert not findings(run, rules=[ProfilerReport(cpubottleneck_min_saving=90, Dataloader_min_saving=90)])
    assert not findings(run, rules=["CPUBottleneck:min_saving=90", ProfilerReport(Dataloader_min_saving=90)])
    with pytest.raises(sdp_profile.InputError, match="Did you mean cpu_threshold"):
        findings(run, rules=[ProfilerReport(CPUBottleneck_cpu_treshold=1)])


def test_a_rule_of_your_own_from_a_file_a_module_or_a_config(example_job, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_RULE)
    config = '[rules."mine.py"]\r\nleast = 500\r\n[rules.Straggler]\r\nenabled = false\r\n'
    (tmp_path / "sdp.toml").write_text(config, encoding="utf-8-sig")
    rules = report(example_job[0], "--config", tmp_path / "sdp.toml")["rules"]
    assert rules["TooFewSteps"]["status"] == "fired" and "Straggler" not in rules
    flags = ["--config", tmp_path / "sdp.toml", "--rule", f"{tmp_path}/mine.py:least=1"]
    assert report(example_job[0], *flags)["rules"]["TooFewSteps"]["status"] == "passed"
    flags = ["--rule", "mine:TooFewSteps:least=500", "--fail-on", "warning", "--html", tmp_path / "page.html"]
    assert r"Too [bold]short\x1b[2J" in cli("report", example_job[0], *flags, cwd=tmp_path, status=1).stdout


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("CPUBottleneck:treshold=5", "Did you mean threshold?"),
        ("CPUBottleneck:threshold=150", "from 0 to 100"),
        ("CPUBottleneck:threshold=high", "must be a number"),
        ("CPUBottleneck:threshold=nan", "must be a number"),
        ("CPUBottleneck:threshold", "has no value"),
        ("absent.py", "absent.py"),
    ],
)
def test_bad_rules_are_refused(rule, message):
    with pytest.raises(sdp_profile.InputError) as refused:
        sdp_profile.analyze(Run(), rules=[rule])
    assert message in str(refused.value)


def test_the_catalogue_is_current():
    assert (ROOT / "docs/rules.md").read_text() == markdown(), "run `make docs`"


def compared(before, after):
    return Comparison(sdp_profile.analyze(before), sdp_profile.analyze(after)).to_dict()


def test_compare_sets_the_promise_beside_the_real_saving():
    data = compared(built_run(input=[0, 0, 50, 0], transfer=5), built_run(input=[0, 0, 5, 0], transfer=5))
    assert (data["verdict"], data["step_time"]["change"]) == ("faster", pytest.approx(105 / 150 - 1))
    assert data["saving_s"] == pytest.approx({"promised": 0.050, "real": 0.045}, rel=1e-3)
    assert ([found["rule"] for found in data["findings_gone"]], data["findings_new"]) == (["Straggler"], [])


def test_compare_lists_a_mostly_fixed_finding_once():
    reports = [sdp_profile.analyze(built_run(input=[0, 0, late_ms, 0])) for late_ms in (80, 20)]
    titles = [section.title for section in comparison_document(Comparison(*reports), "a", "b").sections]
    assert [title for title in titles if title.startswith("Findings")] == ["Findings that are mostly fixed"]


def test_noise_alone_is_the_same_and_the_range_holds_the_truth():
    runs = [built_run(forward=30 + noise(60, 4, 20, seed)) for seed in range(6)]
    results = [compared(runs[0], run) for run in runs[1:]]
    assert {data["verdict"] for data in results} == {"same"}
    assert all(low < 0 < high for low, high in (data["step_time"]["range"] for data in results))


def test_a_longer_step_with_twice_the_samples_is_faster():
    data = compared(built_run(), built_run(backward=100, samples=64))
    assert data["step_time"]["change"] > 0 and data["verdict"] == "faster"


def write_trace(folder, input_s):
    trace = TraceWriter(folder / "node", "trainer", schema.TRAINER_TABLES)
    for step in range(20):
        row = {"step": step, "step_s": 0.1 + input_s, "input_s": input_s, "backward_s": 0.1}
        trace.row(schema.STEPS, *(row.get(name, 0) for name, _ in schema.STEPS.fields))
    trace.close()
    return folder


def test_compare_as_a_gate(tmp_path):
    folders = write_trace(tmp_path / "before", 0), write_trace(tmp_path / "after", 0.05)
    cli("compare", *folders, "--fail-on-slowdown", "45%", status=1)
    done = cli("compare", *folders, "--fail-on-slowdown", 55, "--html", tmp_path / "page.html")
    assert "New findings" in done.stdout and "New findings" in (tmp_path / "page.html").read_text()
    cli("compare", *folders, "--fail-on", "critical", status=1)
    assert "percentage" in refusal(cli("compare", *folders, "--fail-on-slowdown", "much", status=2))


def test_stalls_at_the_same_steps_in_both_runs_do_not_hide_a_slowdown():
    epoch_starts = np.zeros((60, 1))
    epoch_starts[::25] = 900
    assert compared(built_run(input=epoch_starts), built_run(input=epoch_starts, forward=50))["verdict"] == "slower"


def test_compare_notices_a_run_that_had_to_share_its_cores():
    alone = built_run(preempted_s=0.001)
    [notice] = compared(alone, built_run(forward=60, preempted_s=0.031))["notices"]
    assert "for 1.0 ms a step before, and 31.0 ms after" in notice
    assert compared(alone, built_run(forward=60, preempted_s=0.002))["notices"] == []
    assert compared(built_run(), built_run(preempted_s=0.031))["notices"] == []
