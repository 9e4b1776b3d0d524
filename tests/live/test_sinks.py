"""What sinks are given, and what they cannot do to a job. integration/test_sinks.py reads each of them back."""

import sys
import threading
from types import SimpleNamespace

import pytest

import sdp_profile
from sdp_profile.cli import main
from sdp_profile.findings.selection import configured_rules
from sdp_profile.live.actions import MonitoredJob
from sdp_profile.live.job_log import JobLog
from sdp_profile.live.live_rules import LiveRules
from sdp_profile.live.settings import MonitorSettings
from sdp_profile.live.sinks import meter, parse_sinks, publisher
from sdp_profile.live.sinks.figures import RankSeries, shown_findings
from sdp_profile.live.sinks.mlflow import _as_seen_from
from sdp_profile.live.sinks.reading import Figures, RankLateness, Reading
from sdp_profile.live.sinks.series import Series
from sdp_profile.live.sinks.sink import Sink
from sdp_profile.live.window import Window
from sdp_profile.model.config import Config
from sdp_profile.model.options import Options
from sdp_profile.monitor.cpu_budget import CpuBudget
from sdp_rules import Finding
from tests.support.processes import ROOT, wait_until
from tests.support.written_traces import START_NS, trainers


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    monkeypatch.setattr(CpuBudget, "allows", lambda *_, **__: True)


@pytest.fixture
def log():
    return JobLog(SimpleNamespace(note=lambda *_, **__: None))


@pytest.fixture
def parse():
    return pytest.importorskip("prometheus_client.parser").text_string_to_metric_families


class Watched:
    def __init__(self, folder, since_ns=0):
        rules = configured_rules()
        self.live = LiveRules(Window(folder, since_ns), rules, Options())
        self.meter = meter.Meter(MonitoredJob(folder, None, None), self.live, rules, Config())

    def read(self, judge=False):
        if judge:
            self.live.scan()
        self.live.window.poll()
        return self.meter.reading_if_due()


def train(ranks, steps, late=None, late_s=0.05):
    """Steps of 0.1 s of compute, 0.01 s of transfer and 8 samples a rank. The late rank waits for its input."""
    for rank, trace in enumerate(ranks):
        lost_s = 0 if late is None else late_s
        trace.steps(steps, input=lost_s * (rank == late), wait=0.01 + lost_s * (rank != late))


def reading(findings=(), **figures):
    return Reading("job", 1.0, "running", 10, 2, Figures(**figures), findings)


@pytest.mark.parametrize(
    ("sink", "says"),
    [
        ("promethues:a.prom", "Did you mean prometheus?"),
        ("prometheus", "`prometheus:FILE`"),
        ("tensorboard: ", "`tensorboard:DIR`"),
        ("prometheus:.", "is a folder"),
        ("tensorboard:file", "is a file"),
        ("tensorboard:s3://bucket/logs", "not an address"),
        ("mlflow:http://me:hunter2@127.0.0.1", "MLFLOW_TRACKING_URI"),
        ("mlflow,wandb", "unknown sink"),
        ("", "unknown sink"),
    ],
)
def test_a_mistyped_sink_is_one_error_before_the_job_starts(sink, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["run", "-o", "job", "--sink", sink, "--", "touch", "started"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert says in line and "hunter2" not in line
    with pytest.raises(sdp_profile.InputError, match=says.replace("?", "")):
        sdp_profile.attach("job", sinks=[sink])
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(("text", "says"), [('["wand"]', "Did you mean wandb?"), ('"wandb"', "must be a list")])
def test_a_config_files_sinks_are_checked_too(text, says, tmp_path, capsys):
    (tmp_path / "sdp.toml").write_text(f"sinks = {text}")
    assert main(["run", "-o", str(tmp_path / "job"), "--config", str(tmp_path / "sdp.toml"), "--", "true"]) == 2
    assert says in capsys.readouterr().err


def test_a_missing_library_is_named_with_its_extra_even_beside_a_folder_of_its_logs(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(sdp_profile.InputError, match=r"pip install 'sdp-profile\[wandb\]'"):
        parse_sinks("wandb")


def test_a_reading_is_of_the_latest_steps_and_leaves_out_what_is_not_measured(tmp_path):
    ranks, watched = trainers(tmp_path, 4), Watched(tmp_path)
    train(ranks, 3)
    assert Series().values(watched.read()) == {}
    train(ranks, 200)
    assert watched.read().figures.step_time_s["mean"] == pytest.approx(0.11)
    train(ranks, 200, late=2)
    late = watched.read()
    assert late.steps == 403
    expected = {f"step_time_s/{name}": 0.16 for name in ("mean", "p50", "p95")}
    phases_s = {"compute": 0.1, "input": 0.05 / 4, "communication": 0.01, "peer_wait": 0.05 * 3 / 4}
    expected |= {f"breakdown/{name}": seconds / 0.16 for name, seconds in phases_s.items()}
    expected |= {f"breakdown/{name}": 0 for name in ("checkpoint", "gc", "other")}
    expected |= {f"lateness_s/rank_{rank}": 0.05 * (rank == 2) for rank in range(4)}
    expected |= {"lateness_s/median": 0, "lateness_s/max": 0.05, "latest_rank": 2, "throughput/samples_s": 32 / 0.16}
    assert Series().values(late) == pytest.approx({f"sdp/{name}": value for name, value in expected.items()}, abs=1e-4)


def test_a_stall_between_two_readings_is_in_the_second(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: ranks[0].time, time=lambda: 0)
    ranks = trainers(tmp_path, 2)
    monkeypatch.setattr(meter, "time", clock)
    watched = Watched(tmp_path)
    train(ranks, 500)
    watched.read()
    train(ranks, 1, late=1, late_s=11)
    train(ranks, 99)
    assert watched.read().figures.step_time_s["mean"] == pytest.approx(0.22, rel=0.02)


@pytest.mark.parametrize("steps_written", [0, 9])
def test_figures_wait_for_a_rank_whose_file_is_behind(steps_written, tmp_path):
    ranks, watched = trainers(tmp_path, 2), Watched(tmp_path)
    ranks[0].steps(30, wait=0.06)
    ranks[1].steps(steps_written, input=0.05, wait=0.01)
    assert watched.read().figures == Figures()
    ranks[1].steps(30 - steps_written, input=0.05, wait=0.01)
    figures = watched.read().figures
    assert figures.breakdown["communication"] == pytest.approx(0.01 / 0.16)
    assert figures.latest.rank == 1


def test_figures_do_not_wait_for_ever_for_a_rank_that_cannot_be_seen(tmp_path, monkeypatch):
    ranks = trainers(tmp_path, 2)
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: ranks[0].time, time=lambda: 0))
    watched = Watched(tmp_path)
    ranks[0].steps(30)
    watched.read()
    ranks[0].steps(100)
    assert watched.read().figures.step_time_s["mean"] == pytest.approx(0.1)


def test_no_findings_are_claimed_before_the_rules_have_judged_and_one_that_clears_goes_to_zero(tmp_path):
    ranks, watched, series = trainers(tmp_path, 2), Watched(tmp_path), Series()
    seen = []
    for late, steps in [(None, 10), *[(None, 100)] * 2, *[(1, 100)] * 3, *[(None, 100)] * 3]:
        train(ranks, steps, late)
        now = watched.read(judge=True)
        values = series.values(now)
        series.note_sent(now)
        seen.append((values.get("sdp/findings/critical"), values.get("sdp/firing/Straggler")))
    assert list(dict.fromkeys(seen)) == [(None, None), (0, None), (1, 1), (0, 0)]


def test_steps_go_on_from_those_of_an_earlier_launch(tmp_path):
    train(trainers(tmp_path, 2), 70)
    train(trainers(tmp_path, 2, first_pid=10, nodes="b", start=100), 30)
    assert Watched(tmp_path, since_ns=START_NS + 50 * 10**9).read().steps == 100


def test_the_final_reading_is_the_report():
    folder = ROOT / "tests/recordings/version-1"
    final, report = Watched(folder).meter.final_reading("finished", False), sdp_profile.analyze(folder).to_dict()
    assert (final.steps, final.verdict) == (report["job"]["steps"], "problem")
    assert (final.figures.step_time_s, final.figures.samples_s) == (report["step_time_s"], report["throughput"])
    assert final.figures.breakdown == report["breakdown"]
    assert [found.saving_s for found in final.findings] == [found["saving_s"] for found in report["findings"]]
    assert final.figures.latest.rank == 1


def test_of_1024_ranks_only_the_straggler_has_a_series(tmp_path, parse):
    train(trainers(tmp_path / "job", 1024), 8, late=777)
    now = Watched(tmp_path / "job").read()
    [sink] = parse_sinks([f"prometheus:{tmp_path}/new/sdp.prom"] * 2)
    sink.write(now)
    samples = [sample for family in parse(sink.path.read_text()) for sample in family.samples]
    assert len(samples) < 30 and len(Series().values(now)) < 30
    [late] = [sample for sample in samples if "rank" in sample.labels]
    assert (late.labels["rank"], late.value) == ("777", pytest.approx(0.05))


def test_the_ranks_series_stay_bounded_while_each_rank_in_turn_is_late():
    series, named = RankSeries(), set()
    for late in range(0, 1024, 8):
        lateness = [RankLateness(rank, "host", 0.5 * (late <= rank < late + 8)) for rank in range(1024)]
        named |= {chosen.rank for chosen in series.choose(lateness, step_s=1.0, world_size=1024)}
    assert len(named) == 64


def test_users_text_stays_text_and_loses_its_secrets(tmp_path, monkeypatch, parse):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    location = 'a"} 1\nsdp_running{b="\\hunter2-hunter2\udcff.py:3'
    twice = [
        Finding(summary=f"{n} with hunter2-hunter2", rule="Mine", location=location, saving_s=0.1) for n in range(2)
    ]
    findings = shown_findings(twice)
    assert "hunter2" not in str(findings)
    [sink] = parse_sinks(f"prometheus:{tmp_path}/sdp.prom")
    sink.write(reading(findings))
    families = {family.name: family.samples for family in parse(sink.path.read_text())}
    [finding], [_running] = families["sdp_finding"], families["sdp_running"]
    assert finding.labels["location"] == 'a"} 1\\nsdp_running{b="\\[redacted]\\udcff.py:3'


def test_a_reader_keeps_the_whole_of_the_file_that_it_opened(tmp_path, parse):
    [sink] = parse_sinks(f"prometheus:{tmp_path}/sdp.prom")
    sink.write(reading(mfu=0.25))
    before = sink.path.read_text()
    with sink.path.open() as opened:
        sink.write(reading())
        assert opened.read() == before
    assert "sdp_mfu_ratio" in before and "sdp_mfu_ratio" not in sink.path.read_text()
    assert list(tmp_path.iterdir()) == [sink.path]


class Kept(Sink):
    name = "kept"

    def __init__(self, name, hindrance=lambda: None):
        super().__init__()
        self.name, self._hindrance, self.readings = name, hindrance, []

    def write(self, reading):
        self.readings.append(reading)
        self._hindrance()


def test_a_stuck_and_a_failing_sink_warn_once_each_and_hold_up_no_other(tmp_path, log, monkeypatch):
    def refuse():
        raise OSError(f"https://me:hunter2@host refused call {len(failing.readings)}")

    released = threading.Event()
    stuck, failing, sound = Kept("stuck", released.wait), Kept("failing", refuse), Kept("sound")
    sinks = publisher.Publisher(MonitorSettings(sinks=(stuck, failing, sound)), log)
    ranks, watched = trainers(tmp_path, 2), Watched(tmp_path)
    sinks.start(watched.meter)
    for count in (1, 2, 3):
        train(ranks, 10)
        watched.live.window.poll()
        sinks.publish_if_due()
        wait_until(lambda count=count: stuck.readings and len(sound.readings) == len(failing.readings) == count)
    monkeypatch.setattr(publisher, "DELIVERY_TIMEOUT_S", 2)
    sinks.conclude("finished")
    sinks.close()
    assert [(each.steps, each.is_final) for each in sound.readings[2:]] == [(30, False), (30, True)]
    assert log.problems == {
        "the sink stuck had not finished when the job ended",
        "the sink failing failed: OSError: https://[redacted]@host refused call 1",
    }
    released.set()


def test_a_report_that_takes_too_long_leaves_the_latest_figures(tmp_path, log, monkeypatch):
    released, sink, watched = threading.Event(), Kept("sound"), Watched(tmp_path)
    train(trainers(tmp_path, 2), 30)
    watched.read()
    monkeypatch.setattr(publisher, "FINAL_TIMEOUT_S", 0.01)
    monkeypatch.setattr(watched.meter, "final_reading", lambda *_: released.wait())
    sinks = publisher.Publisher(MonitorSettings(sinks=(sink,)), log)
    sinks.start(watched.meter)
    sinks.conclude("finished")
    released.set()
    [last] = sink.readings
    assert (last.state, last.verdict, last.figures.step_time_s["mean"]) == ("finished", None, pytest.approx(0.11))
    assert len(log.problems) == 1


@pytest.mark.parametrize(
    ("address", "seen"),
    [
        ("sqlite:///a.db", "sqlite:////job/a.db"),
        ("file:./mlruns", "file:/job/mlruns"),
        ("../mlruns", "/mlruns"),
        *[(same, same) for same in ("sqlite:////a.db", "file:///a", "/a", "databricks", "http://host:5000/a")],
    ],
)
def test_an_mlflow_store_is_found_from_the_scripts_folder(address, seen):
    assert _as_seen_from("/job", address) == seen
