from dataclasses import dataclass

from sdp_profile.job import Job
from sdp_profile.text.wording import duration
from sdp_rules.rule import Finding, Passed, Skipped, Verdict, parameter
from sdp_rules.shared.debugger import DebuggerRule


@dataclass(frozen=True, kw_only=True)
class MaxInitializationTime(DebuggerRule):
    """The job takes too long to reach its first step.

    It measures from the start of the recording on each node to the start of that node's first step.

    Unlike Debugger's rule, it is skipped for a source that could not have shown steps, such as utilisation samples.
    A profiler trace alone does not show when its job began.

    Look at what comes before the loop: downloading data, scanning a dataset, or waiting for other nodes.
    """

    threshold: float = parameter(20, "minutes")

    def check(self, job: Job) -> Verdict:
        run = job.run
        nodes = run.nodes[run.nodes["start_ns"] > 0].set_index("node")
        first = run.steps[(run.steps["step"] == 0) & (run.steps["attempt"] == 0)]
        starts = first.merge(run.ranks[["attempt", "rank", "node"]]).groupby("node")["start_ns"].min()
        waits_ns = (starts - nodes["start_ns"]).dropna()
        # Only a job that `run` launched is known to have taken no step, rather than to have shown none.
        never_stepped = bool(run.settings) and not run.ranks["steps"].any()
        if never_stepped:
            waits_ns = nodes["end_ns"] - nodes["start_ns"]
        is_only_a_trace = not (run.settings or run.facts.framework_release) and run.counters.empty
        if waits_ns.empty or is_only_a_trace:
            return Skipped("the start of the job is not in the recording")
        wait_s = float(waits_ns.max()) / 1e9
        if wait_s <= self.threshold * 60:
            return Passed(f"start-up took {duration(wait_s)}")
        what = "No step had begun" if never_stepped else "The first step began only"
        return Finding(
            ranks=job.ranks_on(waits_ns.index[waits_ns > self.threshold * 60e9]),
            summary=f"{what} after {duration(wait_s)}.",
            evidence=(f"Start-up was longest on {job.node_label(waits_ns.idxmax())}.",),
            advice="Stream the data instead of copying it first, cache the dataset's index, and check that all nodes "
            "start together.",
        )
