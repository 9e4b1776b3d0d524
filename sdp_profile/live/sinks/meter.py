"""Takes readings of a job: of its latest steps while it runs, and of its report at the end."""

import time
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from sdp_profile.analysis.step_time import step_count
from sdp_profile.analysis.warmup import LEAST_STEPS as LEAST_WARMUP_STEPS
from sdp_profile.job import Job
from sdp_profile.live.actions import MonitoredJob
from sdp_profile.live.live_rules import LiveRules
from sdp_profile.live.sinks.figures import RankSeries, figures_of, shown_findings, shown_text
from sdp_profile.live.sinks.reading import Figures, Reading
from sdp_profile.live.window import LEAST_STEPS, RECENT_S, RECENT_STEPS, Extent, Window
from sdp_profile.model.config import Config
from sdp_profile.model.operators import OperatorProfile
from sdp_profile.model.run import Run
from sdp_profile.model.state import State
from sdp_profile.monitor.cpu_budget import CpuBudget
from sdp_profile.readers import load
from sdp_rules import Rule

INTERVAL_S = 5.0
_LONGEST_INTERVAL_S = 60.0
_CORE_SHARE = 0.05  # readings come less often where they would take more
_FIRST_STEPS = 2 * LEAST_WARMUP_STEPS + 1  # with fewer, warm-up would count
_RANK_PATIENCE_S = 5.0  # ranks write once a second, so one that is missing for longer is not merely behind


class Meter:
    def __init__(self, job: MonitoredJob, live: LiveRules, rules: Sequence[Rule], config: Config) -> None:
        self._job, self._live, self._rules, self._config = job, live, rules, config
        self._budget = CpuBudget(_CORE_SHARE, reserve_s=1.0, longest_rest_s=_LONGEST_INTERVAL_S)
        self._series = RankSeries()
        self._latest: Reading | None = None
        self._figures = Figures()
        self._own_steps = 0  # of this launch
        self._progress = 0
        self._measured_at_s = time.monotonic()
        self._lacks_ranks_since_s: float | None = None
        self._plain_layout: tuple[int, int] | None = None  # the job and world size that are known to be data-parallel
        self._capture = _Capture(live.window)

    def reading_if_due(self) -> Reading | None:
        """Call it on the thread that runs the rules. A finding that starts or clears is passed on at once."""
        is_due = self._budget.allows(INTERVAL_S if self._figures.step_time_s else 1.0)
        if is_due:
            with self._budget.spending():
                self._measure()
        reading = self.latest_reading()
        earlier, self._latest = self._latest, reading
        if is_due or earlier is None or _kinds(reading) != _kinds(earlier):
            return reading
        return None

    def latest_reading(self) -> Reading:
        active = list(self._live.tracker.active.values())
        is_stuck = self._live.tracker.has_hang  # the steps before a hang say nothing of the pace now
        return Reading(
            job=shown_text(self._job.name),
            time_s=time.time(),
            state="running",
            steps=self._live.window.earlier_steps() + self._own_steps,
            world_size=self._live.window.world_size or None,
            figures=Figures() if is_stuck else self._figures,
            findings=shown_findings(active) if active or self._live.has_judged_steps else None,
        )

    def final_reading(self, state: State, with_page: bool) -> Reading:
        """`state` is for a recording that seems to run only because its launcher is waiting for this."""
        from sdp_profile.report.build import build_report  # start-up time

        run = load(self._job.folder)
        if run.state == "running" and state != "unknown":
            run = replace(run, state=state)
        report = build_report(run, self._config, self._rules)
        has_judged = report.findings or report.job.grid is not None
        reading = Reading(
            job=shown_text(self._job.name),
            time_s=time.time(),
            state=state if run.state == "running" else run.state,
            steps=report.outline.steps or 0,
            world_size=run.world_size,
            figures=figures_of(report.job, self._series),
            findings=shown_findings(report.findings) if has_judged else None,
            is_final=True,
            verdict=report.verdict,
        )
        if not with_page:
            return reading
        from sdp_profile.render.html import render_document  # start-up time

        return replace(reading, page=render_document(report.document()))

    def _measure(self) -> None:
        """Over all steps since the last time, so that a rare stall is in some reading."""
        window = self._live.window
        if window.progress == self._progress:
            return
        layout = (window.job_number, window.world_size)
        seconds = max(time.monotonic() - self._measured_at_s, RECENT_S)
        # Few steps have their collectives recorded, and only those show which ranks share a batch or a stage.
        steps = RECENT_STEPS if layout == self._plain_layout else LEAST_STEPS
        run = window.latest(Extent(steps, seconds))
        if run is None or run.steps.empty:
            return
        self._progress, self._measured_at_s = window.progress, time.monotonic()
        self._own_steps = step_count(run) or 0
        if run.steps["step"].nunique() < _FIRST_STEPS:
            return
        job = Job(self._capture.added_to(run), self._config.options)
        if self._waits_for_ranks(job):
            return
        self._figures = figures_of(job, self._series)
        is_plain = job.grid is not None and job.replay_obstacle is None and job.order is None
        if is_plain and job.grid is not None and len(job.grid) >= RECENT_STEPS:
            self._plain_layout = layout

    def _waits_for_ranks(self, job: Job) -> bool:
        """Without a rank whose file is behind, the others' wait for it would be published as communication."""
        if job.grid is None or len(job.grid.ranks) >= job.grid.world_size:
            self._lacks_ranks_since_s = None
            return False
        if self._lacks_ranks_since_s is None:
            self._lacks_ranks_since_s = time.monotonic()
        return time.monotonic() - self._lacks_ranks_since_s < _RANK_PATIENCE_S


class _Capture:
    """The latest capture of the first rank that has one. MFU needs its FLOPs for as long as the job runs."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._file: str | None = None
        self._profiles: tuple[OperatorProfile, ...] = ()
        self._steps = pd.DataFrame()  # the captured ones, against which the size of later batches is measured

    def added_to(self, run: Run) -> Run:
        attempt = run.steps["attempt"].max()
        captures = [
            event
            for event in run.events
            if event.kind == "captured" and "file" in event.details and event.attempt == attempt
        ]
        if not captures:
            return run
        capture = max(captures, key=lambda event: (-(event.rank or 0), event.time_ns))
        if capture.details["file"] != self._file:
            self._file, self._profiles = capture.details["file"], ()  # a file that cannot be read is tried once
            self._profiles = load(self._window.folder / capture.details["file"]).profiles
            numbers = [step for profile in self._profiles for step in profile.steps]
            held = (self._window.latest(Extent(seconds=2 * _LONGEST_INTERVAL_S)) or run).steps
            self._steps = held[held["step"].isin(numbers)]
        if not self._profiles:
            return run
        earlier = self._steps[self._steps["step"] < run.steps["step"].min()]
        return replace(run, profiles=self._profiles, steps=pd.concat([earlier, run.steps], ignore_index=True))


def _kinds(reading: Reading) -> list[tuple[str, str, str]] | None:
    if reading.findings is None:
        return None
    return sorted((finding.rule, finding.severity, finding.ranks) for finding in reading.findings)
