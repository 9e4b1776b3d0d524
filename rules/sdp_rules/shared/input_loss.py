"""Some ranks' wait for input, and what the recording shows about it."""

import math
from dataclasses import dataclass
from functools import cached_property

from sdp_core.recording.stacks import Origin, origin_of
from sdp_profile.analysis.grid import Grid, Matrix
from sdp_profile.analysis.lines import Line, lines_by_time
from sdp_profile.analysis.loading import Loading, load_work_s, loading
from sdp_profile.analysis.system import mean_by_node
from sdp_profile.analysis.worker_lines import worker_lines
from sdp_profile.job import Job
from sdp_profile.model.facts import Facts, LoaderFacts, SourceSpan
from sdp_profile.text.wording import counted, duration, percent
from sdp_rules.rule import Cause
from sdp_rules.shared.input_stages import slow_stage_evidence

_WORTH_A_WORD = 1 / 3  # of the wait


def loading_cause(cpu_share: float) -> Cause:
    """By the share of the loader's time that wants a CPU."""
    if math.isnan(cpu_share):
        return "input"
    return "preprocessing" if cpu_share > 0.5 else "storage"


def _is_mostly_in(lines: list[Line], function: SourceSpan | None) -> bool:
    if function is None:
        return False
    share = 0.0
    for line in lines:
        if any(function.holds(frame.file, frame.line) for frame in (line.frame, *line.callers)):
            share += line.share
    return share > 0.5


@dataclass(frozen=True)
class InputLoss:
    job: Job
    grid: Grid
    ranks: tuple[int, ...]
    loading: Loading

    @classmethod
    def of(cls, job: Job, ranks: tuple[int, ...]) -> "InputLoss":
        assert job.grid is not None
        return cls(job, job.grid, ranks, loading(job.grid, ranks, job.workers))

    @property
    def cause(self) -> Cause:
        return loading_cause(self.loading.cpu_share)

    @cached_property
    def columns(self) -> Matrix:
        return self.grid.positions(self.ranks)

    @cached_property
    def work_s(self) -> Matrix:
        """For each step and every rank of the job."""
        return load_work_s(self.grid)

    def mean_of(self, column: str) -> float:
        return self.grid.mean(self.grid.known(column)[:, self.columns])

    @property
    def pipeline(self) -> LoaderFacts:
        """That of the first of these ranks, which may differ from its peers'."""
        facts: Facts | None = self.job.ranks["facts"].get(self.ranks[0])
        return (facts and facts.loader) or self.job.loader

    @property
    def saw_queueing(self) -> bool:
        return self.grid.has("load_queued_s")

    @property
    def outside_share(self) -> float:
        """The share of the wait that neither making batches nor queueing explains. NaN if that was not measured."""
        if math.isnan(self.loading.load_s):
            return math.nan
        if self.job.workers:
            return 1 - self.mean_of("load_s") / self.loading.wait_s
        return 1 - (self.loading.load_s + self.loading.queued_s) / self.loading.wait_s

    @property
    def kernel_share(self) -> float:
        """Of the workers' CPU time in a usual sample, which leaves out their start. NaN if that was not measured."""
        counters = self.job.counters[self.job.counters["device"].isin(self.ranks)]
        cores = counters.loc[counters["name"] == "loader_cores", "value"].median()
        kernel_cores = counters.loc[counters["name"] == "loader_kernel_cores", "value"].median()
        return float(kernel_cores / cores) if cores > 0 else math.nan

    @property
    def restarts_workers(self) -> bool:
        persistent = self.job.loader.persistent_workers
        return bool(self.job.workers) and persistent is not None and not persistent

    @cached_property
    def epoch_start_share(self) -> float:
        """The share of the wait that is for an epoch's first batch."""
        wait_s = self.grid.known("input_s")[:, self.columns].sum(axis=1)
        if not wait_s.any():
            return 0.0
        return self.grid.total(wait_s * self.grid.epoch_starts) / self.grid.total(wait_s)

    @cached_property
    def _lines(self) -> list[Line]:
        return lines_by_time(self.job.run, self.grid, self.ranks, ("input",))

    @cached_property
    def _loading_lines(self) -> list[Line]:
        """Of whoever makes the batches."""
        if self.job.workers:
            return worker_lines(self.job.run, self.ranks)
        return self._lines

    @property
    def main_line(self) -> Line | None:
        """The line that takes more than half of the time in which batches are made, if there is one."""
        return next((line for line in self._loading_lines if line.share > 0.5), None)

    @property
    def sampled_location(self) -> str | None:
        """Where the training thread spends most of the wait."""
        return self._lines[0].location if self._lines else None

    @property
    def location(self) -> str | None:
        """Where the batches are made. A trainer that has workers only waits in its loop."""
        loader = self.job.loader
        if self.job.uses_tensorflow:  # its pipeline mostly runs on other threads, and the loop only waits
            return self.pipeline.dataset_location or self.sampled_location
        if not self.job.workers:
            return self.sampled_location or loader.dataset_location or loader.location
        if self._loading_lines and origin_of(self._loading_lines[0].frame.file) is Origin.USER:
            return self._loading_lines[0].location
        return loader.dataset_location or loader.location or self.sampled_location

    @property
    def workers_were_sampled(self) -> bool:
        return bool(self.job.workers and self._loading_lines)

    @property
    def is_in_sampler(self) -> bool:
        """A sampler runs in the training process, however many workers there are."""
        return _is_mostly_in(self._lines, self.job.loader.sampler_code)

    @property
    def is_in_collate(self) -> bool:
        return _is_mostly_in(self._loading_lines, self.job.loader.collate_code)

    @cached_property
    def cores_a_rank(self) -> float:
        """On the fullest of the ranks' nodes."""
        trainers = self.job.ranks["node"].value_counts()
        cores = self.job.run.nodes.set_index("node")["cores"] / trainers
        return float(cores.reindex(self.job.ranks.loc[list(self.ranks), "node"].unique()).min())

    @cached_property
    def free_cores(self) -> float:
        """For each rank on the fullest of the ranks' nodes. Trainers and workers are given at least a core a rank."""
        job = self.job
        nodes = job.ranks.loc[list(self.ranks), "node"].value_counts()
        cores = job.run.nodes.set_index("node")["cores"].reindex(nodes.index)
        busy = mean_by_node(job.counters, "cpu_percent").reindex(nodes.index) / 100 * cores
        trainers = job.ranks["node"].value_counts().reindex(nodes.index)
        measured_free = cores - busy.clip(lower=trainers)
        free = measured_free.fillna(cores - trainers * (1 + job.workers))  # without samples, a core for each process
        return float((free.clip(lower=0) / nodes).min())

    def evidence(self) -> str:
        sentences = [self._wait_evidence()]
        if self._slow_stage:
            sentences.append(self._slow_stage)
        if self.epoch_start_share >= _WORTH_A_WORD:
            sentences.append(f"{percent(self.epoch_start_share)} of the wait is for the first batch of an epoch.")
        if self.loading.queued_s >= _WORTH_A_WORD * self.loading.wait_s:
            sentences.append(f"For {duration(self.loading.queued_s)} of the wait, the loader queues for a core.")
        if self.workers_were_sampled and (line := self._loading_lines[0]).share >= _WORTH_A_WORD:
            sentences.append(f"Workers spend {percent(line.share)} of their work at {line.frame}.")
        return " ".join(sentences)

    @cached_property
    def _slow_stage(self) -> str | None:
        return slow_stage_evidence(self.job, self.ranks, self.loading.wait_s)

    def _wait_evidence(self) -> str:
        wait_s, cpu_share, workers = self.loading.wait_s, self.loading.cpu_share, self.job.workers
        wait = f"Input wait is {duration(wait_s)} a step."
        if math.isnan(self.loading.load_s):
            return wait if self._slow_stage else f"{wait} What the loader does meanwhile was not measured."
        if self.cause == "input" and workers:
            return f"{wait} It goes into starting workers, choosing samples or passing batches on."
        if self.cause == "input":
            return f"{wait} Only {duration(self.loading.load_s)} of it goes into making batches."
        if self.cause == "preprocessing":
            share, what = cpu_share, "CPU work"
        else:
            share, what = 1 - cpu_share, "blocked, using no CPU"
        if workers == 0:
            own_s = (wait_s - self.loading.queued_s) * share
            return f"{duration(own_s)} of the {duration(wait_s)} of input wait a step is {what}."
        return (
            f"{wait} A step's batches take {duration(self.loading.load_s)} to make, "
            f"shared by {counted(workers, 'worker')}, and {percent(share)} of that is {what}."
        )
