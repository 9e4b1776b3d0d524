from dataclasses import dataclass, replace

from sdp_profile.job import Job
from sdp_profile.text.wording import duration, name_list, percent
from sdp_rules.rule import Passed, Rule, Skipped, Verdict, min_saving_parameter
from sdp_rules.shared.audits import line_that_calls_the_model
from sdp_rules.shared.operators import NO_OPERATORS, between_operators_s, gain_in_operators, in_modules, timed_operators

_LEAST_CALLS = 10  # a step
_ARITHMETIC_ON_CPU = 0.25  # of an element-wise operator's time, as measured


@dataclass(frozen=True, kw_only=True)
class UnfusedElementwise(Rule):
    """Chains of element-wise operators each read and write whole tensors, where one fused kernel would do.

    It needs a capture, or a profiler trace. A chain is three or more such operators in a row, in forward or backward.
    The saving is their time, less that of the longest in each chain, plus their share of the time between operators.
    On a GPU that is an upper bound for these chains. On a CPU a quarter of their time is taken to remain, as measured.
    The time to compile is not counted.

    Compile the model, or the function that holds the chains, with `torch.compile`.
    """

    min_saving: float = min_saving_parameter(15)

    def check(self, job: Job) -> Verdict:
        operators = timed_operators(job, needs_shapes=False)
        if operators is None or not operators.profile.has_patterns:
            return Skipped(NO_OPERATORS)
        rows = operators.in_model
        calls = rows["fusable_calls"].sum()
        if calls < _LEAST_CALLS:
            return Passed("there are few chains of element-wise operators")
        # A GPU's kernels wait for memory, and hide their arithmetic. A CPU's fused loop still has to do it.
        saved_s = rows["fusable_s"] * (1 - _ARITHMETIC_ON_CPU) if job.on_cpu else rows["fusable_s"]
        between_s = rows["phase"].map(between_operators_s(job, operators))
        saved_s = saved_s + between_s * rows["fusable_calls"] / rows.groupby("phase")["calls"].transform("sum")
        gain = gain_in_operators(job, operators, saved_s)
        if not gain.share >= self.min_saving / 100:
            return Passed(f"fusing element-wise operators would save {percent(gain.share)} of the step")
        names = rows.groupby("name")["fusable_s"].sum().sort_values(ascending=False)
        evidence = [
            f"Fusing would remove {calls:,.0f} calls a step, which take {duration(rows['fusable_s'].sum())}: "
            f"{name_list(names.index[names > 0], 3)}.",
            *in_modules(rows, "fusable_s"),
        ]
        if job.on_cpu:
            evidence.append("The saving is rough: chains of plain arithmetic gain more than those with tanh or exp.")
        else:
            evidence.append("The saving is an upper bound for these chains.")
        advice = "Compile the model with torch.compile, or only the modules that hold these chains."
        if operators.profile.is_compiled:
            advice = "These run outside the compiled code. Compile them too, and see TORCH_LOGS=graph_breaks."
        summary = "Many element-wise operators run one after another, and compilation would fuse them."
        finding = gain.finding(job, summary, evidence, advice, line_that_calls_the_model(job))
        is_mostly_launches = operators.profile.on_gpu and rows["fusable_s"].sum() < gain.compute_s / 2
        return replace(finding, loss="launches") if is_mostly_launches else finding
