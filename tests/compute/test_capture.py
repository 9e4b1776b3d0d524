"""A capture does no harm, yields to the job's own profiler, and stays out of the job's figures."""

import copy
import gc
import io
import subprocess
import sys
import time

import pytest
import torch
from torch.profiler import profile, schedule

import sdp_profile
from sdp_core import session
from sdp_core.trace.captures import CaptureRequest, read_request, write_request
from sdp_profile.cli import main
from sdp_profile.live.actions import MonitoredJob
from sdp_profile.live.announcement import Announcement
from sdp_profile.live.triggers import parse_actions
from tests.support.processes import CLI, JOBS, record, wait_until, words
from tests.support.small_models import Mlp, Transformer, recorded, train

JOB = JOBS / "captured.py"


def captured_steps(folder):
    return [found.steps for found in sdp_profile.load(folder).profiles]


def train_mlp(steps=12, each_step=lambda step: None):
    train(Mlp(), torch.randn(Mlp.INPUT), steps, each_step=each_step)


def test_weights_are_the_same_bit_for_bit_and_the_model_can_be_saved_meanwhile(tmp_path):
    def weights():
        model, copies = Transformer(), []
        model.embedding = torch.nn.Sequential(model.embedding, torch.nn.Dropout(0.1))

        def save(step):
            if step == 6:
                torch.save(model, io.BytesIO())
                copies.append(copy.deepcopy(model))

        train(model, torch.randint(200, (2, 16)), each_step=save)
        assert not any(part._forward_hooks or part._forward_pre_hooks for part in copies[0].modules())
        tables = vars(torch.nn.modules.module).items()
        assert not any(hooks for name, hooks in tables if name.startswith("_global_") and "hooks" in name)
        return [parameter.tolist() for parameter in model.parameters()]

    assert recorded(tmp_path / "with", weights) == recorded(tmp_path / "without", weights, capture=False)
    assert captured_steps(tmp_path / "with") == [(6, 7, 8)]
    assert captured_steps(tmp_path / "without") == []


def test_captured_steps_and_the_next_are_left_out_of_the_report(tmp_path):
    recorded(tmp_path, train_mlp, 30, lambda step: time.sleep(0.1 * (5 <= step <= 8)))
    report = sdp_profile.analyze(tmp_path)
    steps = set(report.job.grid.index["step"])
    assert steps >= set(range(10, 30)) and not steps & {6, 7, 8, 9}
    assert report.to_dict()["job"]["steps"] == 30
    assert not any("profiler" in audit.switches for audit in report.job.run.audits)
    assert report.job.run.devices.empty and not [notice for notice in report.notices if notice.kind == "mismatch"]


def test_modules_keep_their_names_in_a_job_that_froze_its_heap(tmp_path):
    def frozen():
        model, teacher, batch = Mlp(), Mlp(), torch.randn(Mlp.INPUT)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        gc.freeze()  # as GarbageCollection advises
        train(lambda inputs: teacher(inputs) + model(inputs), batch, optimizer=optimizer)

    recorded(tmp_path, frozen)
    names = set(sdp_profile.analyze(tmp_path).job.operators.by_module.index)
    assert names >= {f"{prefix}layers.{place}" for prefix in ("", "Mlp.") for place in (0, 2, 4)}


def products(profiler):
    return sum(event.name == "aten::addmm" for event in profiler.events())


def test_the_jobs_profiler_takes_over_and_keeps_every_event(tmp_path):
    def overlapping():
        theirs = profile()
        train_mlp(each_step=lambda step: {6: theirs.start, 9: theirs.stop}.get(step, lambda: None)())
        return products(theirs)

    assert recorded(tmp_path, overlapping) == 3 * 3
    assert captured_steps(tmp_path) == [(6,)]


def test_it_waits_out_the_warm_up_of_the_jobs_profiler(tmp_path):
    def scheduled():
        with profile(schedule=schedule(wait=3, warmup=6, active=2, repeat=1)) as theirs:
            train_mlp(18, lambda _: theirs.step())
        return products(theirs)

    assert recorded(tmp_path, scheduled) == 2 * 3
    assert captured_steps(tmp_path) == [(12, 13, 14)]


def test_attach_within_that_warm_up_waits_too(tmp_path):
    def attached_late():
        session.stop()
        model, batch = Mlp(), torch.randn(Mlp.INPUT)
        theirs = profile(schedule=schedule(wait=0, warmup=8, active=1, repeat=1))
        with theirs, sdp_profile.attach(tmp_path, capture=2):
            train(model, batch, 14, each_step=lambda _: theirs.step())
        return products(theirs)

    assert recorded(tmp_path, attached_late, capture=False) == 3
    assert captured_steps(tmp_path) == [(10, 11)]


def test_a_profiler_that_never_stops_is_named_as_the_reason(tmp_path):
    def always():
        with profile():
            train_mlp()

    recorded(tmp_path, always)
    assert (
        "rank 0: no steps were captured, because the job's own profiler was running"
        in sdp_profile.load(tmp_path).notices
    )


def test_a_compilation_in_the_window_finds_no_hook(tmp_path):
    def compiles_late():
        model, batch = Mlp(), torch.randn(Mlp.INPUT)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        compiled = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
        for step in range(14):
            (compiled if step >= 7 else model)(batch).backward()
            optimizer.step()

    recorded(tmp_path, compiles_late)
    report = sdp_profile.analyze(tmp_path)
    assert len(report.job.run.compilations) == 1
    assert (report.job.operators.profile.steps, report.job.operators.flops) == ((6, 8), Mlp.FLOPS)


def test_validation_is_no_part_of_a_capture_and_no_worker_inherits_it(tmp_path):
    class Probe(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return torch.autograd._profiler_enabled()

    def validates():
        model, batches = Mlp(), [torch.randn(Mlp.INPUT)] * 12
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(torch.utils.data.DataLoader(batches, batch_size=None)):
            model(batch).backward()
            optimizer.step()
            with torch.no_grad():
                if step == 5:
                    list(map(model, torch.utils.data.DataLoader(batches, batch_size=None)))
                if step == 7:
                    [inherited] = torch.utils.data.DataLoader(Probe(), num_workers=1, multiprocessing_context="fork")
        return bool(inherited)

    assert recorded(tmp_path, validates) is False
    operators = sdp_profile.analyze(tmp_path).job.operators
    assert (operators.profile.steps, operators.flops) == ((7,), Mlp.FLOPS)


@pytest.mark.parametrize(("case", "status"), [("exit", 3), ("thread", 0)])
def test_a_job_that_ends_in_the_window_exits_as_it_would_have(tmp_path, case, status):
    record(tmp_path, JOB, case, flags=["--capture"], status=status)
    assert captured_steps(tmp_path) == [(6,)]


def test_a_running_job_captures_on_request(tmp_path, capsys):
    folder, done = tmp_path / "job", tmp_path / "done"
    folder.mkdir()
    write_request(folder, CaptureRequest())  # an earlier attempt's
    with subprocess.Popen(words(*CLI, "run", "-o", folder, "--", sys.executable, JOB, "endless", done)) as job:
        try:
            wait_until(lambda: list(folder.glob("*/launcher-*")))
            assert main(words("capture", folder, "--ranks", "1")) == 2
            assert "the job has 1 rank, counted from 0, so it has no rank 1" in capsys.readouterr().err
            assert main(words("capture", folder, "--steps", 2)) == 0
        finally:
            done.touch()
    assert job.returncode == 0
    [file] = folder.glob("*/capture-*")
    assert capsys.readouterr().out == f"{file}\n"
    operators = sdp_profile.analyze(folder).job.operators
    assert len(operators.profile.steps) == 2
    assert operators.flops == 2 * 32 * (2 * 64 * 256 + 3 * 256 * 8)
    assert main(words("capture", folder)) == 2
    assert "no job is running" in capsys.readouterr().err


def test_stop_after_ends_all_ranks_at_one_step(tmp_path):
    done = record(tmp_path, JOB, "endless", tmp_path / "never", ranks=2, flags=["--stop-after", 25, "--capture"])
    assert done.stdout.count("cleaned up") == 2
    report = sdp_profile.analyze(tmp_path)
    assert list(report.job.run.ranks["steps"]) == [25, 25]
    assert report.job.run.state == "finished"
    assert not [finding for finding in report.findings if finding.loss == "failure"]
    assert list(report.job.operators_by_rank) == [0, 1]
    assert set(report.job.operators.by_module.index) == {"0", "1", "2"}


def test_stop_after_ends_a_job_that_catches_everything(tmp_path):
    done = record(tmp_path, JOB, "catches", flags=["--stop-after", 5])
    assert done.stdout == "caught\n"
    run = sdp_profile.load(tmp_path)
    assert (run.state, len(run.steps)) == ("finished", 5)


def test_the_action_asks_for_the_ranks_at_fault_and_only_a_few_times(tmp_path):
    class Log:
        def write(self, lines):
            pass

    [trigger] = parse_actions(["Straggler=capture"])
    requests = set()
    for _ in range(5):
        trigger.action.carry_out(Announcement(summary="", ranks=(41,)), MonitoredJob(tmp_path, None, Log()))
        requests.add(read_request(tmp_path))
    assert [request.ranks for request in requests] == [(*range(8), 41)] * 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --stop-after 0 -- true", "a whole number of steps"),
        ("run --stop-after 1.5 -- true", "a whole number of steps"),
        ("capture . --ranks 3-1", "ranks such as 0,3"),
        ("capture . --steps 1000", "at most 100"),
        ("capture missing", "is not a folder"),
        ("report . --peak-tflops fast", "a number of TFLOP/s"),
        ("report . --peak-tflops 312e12", "such as 312"),
    ],
)
def test_bad_flags(line, cause, capsys):
    assert main(line.split()) == 2
    assert cause in capsys.readouterr().err
