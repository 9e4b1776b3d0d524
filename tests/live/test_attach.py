"""`attach` and the marks, in this process and in scripts."""

import gc
import shutil
import sys
import threading
import time
import warnings
from dataclasses import dataclass

import pytest
import smdebug_rulesconfig as debugger
import torch

import sdp_profile
from sdp_core import session, warn
from sdp_profile import InputError
from sdp_profile.findings.selection import chosen_rules
from sdp_rules import CPUBottleneck, Finding, Hang, Rule
from tests.support.processes import JOBS, cli, record, run, torchrun

ATTACHED_LATE = """
import dataclasses, sys, quick_start, torch, torch.distributed as dist
import sdp_profile, sdp_rules

@dataclasses.dataclass(frozen=True)
class Mine(sdp_rules.Rule):
    word: str = "default"

    def check(self, job):
        print("a rule may print")
        return sdp_rules.Finding(summary=f"{self.word} on {job.run.world_size} ranks")

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sdp_profile.attach(sys.argv[1], rules=[Mine("mine")], on_finding=lambda finding: print("got", finding.summary))
for _ in range(30):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
dist.barrier()
"""


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    monkeypatch.setattr(warn, "_claims", {})
    yield
    session.stop()


def train(steps=5):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(2 * steps, 2), 2):
        model(batch).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("under_run", [False, True])
def test_a_scripts_own_rule_is_delivered_once_and_nothing_is_recorded_twice(tmp_path, under_run):
    script, job = tmp_path / "train.py", tmp_path / "job"
    script.write_text(ATTACHED_LATE)
    shutil.copy(JOBS / "quick_start.py", tmp_path)
    done = record(job, script, job, ranks=2) if under_run else run(*torchrun(2), script, job)
    assert done.stdout == "got mine on 2 ranks\n"
    assert done.stderr.count("sdp-profile: Mine started") == 1
    recorded = sdp_profile.load(job)
    assert (recorded.state, recorded.ranks["steps"].tolist(), len(recorded.nodes)) == ("finished", [30, 30], 1)
    assert len(list(job.glob("*/rank*.sdp"))) == 2
    assert not recorded.counters.duplicated(["name", "device", "time_ns"]).any()
    assert "step 30: " in cli("watch", job).stdout


def test_detaching_puts_everything_back_and_a_failing_callback_reaches_nobody(tmp_path, capsys):
    def patched():
        functions = torch.save, torch.load, torch.autograd.backward, sys.excepthook, sys.exit
        return functions, torch.multiprocessing.ProcessExitedException.__init__, list(gc.callbacks), list(sys.meta_path)

    @dataclass(frozen=True)
    class Always(Rule):
        def check(self, job):
            return Finding(summary="Always.")

    train()
    before = patched()
    with sdp_profile.attach(tmp_path, rules=[Always()], on_finding=lambda _: 1 / 0):
        train()
    assert patched() == before
    train()
    assert len(sdp_profile.load(tmp_path).steps) == 5
    assert "on_finding raised ZeroDivisionError" in capsys.readouterr().err


def test_the_warnings_of_a_sinks_library_stay_out_of_the_jobs_output_but_not_those_of_a_rule(tmp_path, capfd):
    @dataclass(frozen=True)
    class Warns(Rule):
        def check(self, job):
            warnings.warn_explicit("SOCKS support", Warning, "socks.py", 50, module="urllib3.contrib.socks")
            warnings.warn("of my own", stacklevel=1)
            return []

    with sdp_profile.attach(tmp_path, rules=[Warns()]):
        train()
    printed = capfd.readouterr().err
    assert "of my own" in printed and "SOCKS" not in printed


def test_an_exception_that_leaves_the_block_is_the_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("SM_OUTPUT_DATA_DIR", str(tmp_path))
    with pytest.raises(KeyError), sdp_profile.attach():
        train()
        raise KeyError("label")
    assert sdp_profile.analyze(tmp_path / "sdp-profile").findings[0].summary == "Rank 0 failed: KeyError: 'label'"


def test_a_crash_is_logged_although_other_rules_were_chosen(tmp_path, capfd):
    heard = []
    with (
        pytest.raises(KeyError),
        sdp_profile.attach(tmp_path, rules=[CPUBottleneck(min_saving=100)], on_finding=heard.append),
    ):
        train()
        raise KeyError("label")
    assert "Crash started (critical): Rank 0 failed: KeyError" in capfd.readouterr().err and heard == []


@dataclass(frozen=True)
class HoldsALock(Rule):
    lock: object = None

    def check(self, job):
        return []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rules": ["Stragler"]}, "Did you mean Straggler?"),
        ({"rules": [42]}, "is not a rule"),
        ({"rules": [debugger.vanishing_gradient()]}, "looks at tensors"),
        ({"rules": [HoldsALock(threading.Lock())]}, "cannot be sent to the monitor"),
        ({"rules": [Hang()], "actions": ["Straggler=stop"]}, "unknown rule or severity"),
        ({"on_finding": "print"}, "must be a function"),
        ({"job_dir": None}, "needs a folder"),
        ({"job_dir": "s3://bucket/job"}, "local or mounted"),
        ({"job_dir": [Hang()]}, "folder first"),
    ],
)
def test_bad_arguments_fail_at_the_call(tmp_path, arguments, cause):
    with pytest.raises(InputError, match=cause):
        sdp_profile.attach(**{"job_dir": tmp_path} | arguments)
    assert session.current is None


def test_debuggers_rule_objects_become_ours():
    from smdebug_rulesconfig.profiler_rules import rules

    for kind in rules.ProfilerRuleBase.__subclasses__():
        assert kind.__name__ in [rule.name for rule in chosen_rules([kind()])] or kind is debugger.ProfilerReport
    assert chosen_rules(debugger.CPUBottleneck(threshold=30)) == [CPUBottleneck(threshold=30)]
    assert CPUBottleneck(cpu_threshold=85) in chosen_rules([debugger.ProfilerReport(CPUBottleneck_cpu_threshold=85)])
    stalled = debugger.stalled_training_rule()
    stalled["DebugRuleConfiguration"]["RuleParameters"]["threshold"] = "120"
    assert chosen_rules([stalled]) == [Hang(timeout=120)]


def test_marks_describe_a_loop_with_no_optimizer(tmp_path):
    session.start(tmp_path)
    for _ in range(2):
        sdp_profile.mark_epoch()
        for batch in torch.utils.data.DataLoader(torch.ones(6, 2), 2):
            with sdp_profile.step(samples=5, tokens=batch.sum()), sdp_profile.span("augment"):
                time.sleep(0.01)
    session.stop()
    steps = sdp_profile.load(tmp_path).steps
    assert steps[["epoch", "samples", "tokens"]].to_numpy().tolist() == [[0, 5, 4]] * 3 + [[1, 5, 4]] * 3
    assert (steps["validation_s"] == 0).all()
    [span] = sdp_profile.analyze(tmp_path).to_dict()["spans"]
    assert (span["name"], span["count"]) == ("augment", 6) and span["mean_s"] >= 0.01


def test_a_marked_step_replaces_the_optimizers_and_survives_a_bad_count(tmp_path, capsys):
    session.start(tmp_path)
    for _ in range(2):
        with sdp_profile.step(samples="many"):
            train(3)
    session.stop()
    assert sdp_profile.load(tmp_path).steps[["backwards", "samples"]].to_numpy().tolist() == [[3, 6]] * 2
    assert "needs one number" in capsys.readouterr().err


def test_marks_do_nothing_while_nothing_records():
    code = "import sys, sdp_profile as p\nwith p.step(1), p.span('a'): p.mark_epoch()\n"
    code += "print({'torch', 'pandas'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
