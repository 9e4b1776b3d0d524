from dataclasses import dataclass, replace

from sdp_profile.analysis.operators import Operators
from sdp_profile.analysis.step_time import compute_phases_s
from sdp_profile.hardware.peaks import Peaks, peaks_named
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Passed, Rule, Skipped, Verdict, min_saving_parameter
from sdp_rules.shared.audits import line_that_calls_the_model
from sdp_rules.shared.operators import Gain, gain_in_operators, gain_of, timed_operators

_COMPUTE_BOUND = 0.75  # of the step. With less, a measured wait should not rank below an upper bound.
_LEAST_BUSY = 50  # percent; a GPU that is less busy gains little from faster kernels


@dataclass(frozen=True, kw_only=True)
class FullPrecision(Rule):
    """The model multiplies in float32, on a GPU whose tensor cores are several times as fast in 16 bits.

    The saving is an upper bound: every float32 product and convolution gets faster by the ratio of the GPU's peaks.
    Without a capture, all of forward and backward is taken for such work. A job that uses TF32 is left alone. Some
    models need float32 to converge, so compare the loss. While over a quarter of the step is not compute, this is
    only a note.

    Run forward and the loss under `torch.autocast`. From Ampere on, TF32 is a smaller step that needs one line.
    """

    min_saving: float = min_saving_parameter(20)

    def check(self, job: Job) -> Verdict:
        peaks, operators = peaks_named(job.run.facts.gpu), timed_operators(job)
        if job.grid is None:
            return Skipped(NO_STEPS)
        if peaks is None:
            return Skipped("it needs a GPU whose peaks are in the catalogue")
        keep = peaks.flops_s["float32"] / peaks.flops_s["float16"]
        if operators is not None:
            gain, seen = _from_operators(job, operators, keep)
        elif (reason := _why_settings_show_no_gain(job)) is not None:
            return reason
        elif (passes_s := _passes_s(job)) is None:
            return Skipped("it needs the times of forward and backward, or a capture")
        else:
            gain = gain_of(job, {phase: seconds * (1 - keep) for phase, seconds in passes_s.items()})
            seen = "The products are in float32, with TF32 off. A capture would show how much of the step they take."
        if not gain.share >= self.min_saving / 100:
            return Passed(f"products in plain float32 cost at most {percent(gain.share)} of the step")
        evidence = [seen, f"The {peaks.name} is {1 / keep:.0f} times as fast in 16 bits. The saving is an upper bound."]
        summary = "The model computes in float32, on a GPU that has much faster formats."
        finding = gain.finding(job, summary, evidence, _advice(peaks), line_that_calls_the_model(job))
        is_compute_bound = (job.breakdown["compute"] or 0.0) >= _COMPUTE_BOUND
        return finding if is_compute_bound else replace(finding, severity="info")


def _from_operators(job: Job, operators: Operators, keep: float) -> tuple[Gain, str]:
    time_s = operators.arithmetic.loc[operators.arithmetic["dtype"] == "float32", "time_s"]
    seen = f"Products and convolutions in float32, without TF32, take {duration(time_s.sum())} a step."
    return gain_in_operators(job, operators, time_s * (1 - keep)), seen


def _passes_s(job: Job) -> dict[str, float] | None:
    """With only one of the two, the saving would be no upper bound."""
    seconds = compute_phases_s(job.grid)
    if seconds["forward"] is None or seconds["backward"] is None:
        return None
    return {"forward": seconds["forward"], "backward": seconds["backward"]}


def _why_settings_show_no_gain(job: Job) -> Passed | Skipped | None:
    precision = job.run.facts.precision
    if precision is None or precision.products is None:
        return Skipped("it needs the type of the model's products, which a capture shows")
    if precision.products != "float32":
        return Passed(f"the products are in {precision.products}")
    peaks = peaks_named(job.run.facts.gpu)
    uses_tf32 = precision.tf32_convolutions if precision.mostly_convolutions else precision.tf32_products
    if uses_tf32 and peaks is not None and "tf32" in peaks.flops_s:
        return Passed("the products use TF32; autocast to bfloat16 could be twice as fast again")
    busy = job.counters.loc[job.counters["name"] == "gpu_percent", "value"]
    if busy.mean() < _LEAST_BUSY:
        return Passed("the GPU is mostly idle, so faster products would gain little")
    return None


def _advice(peaks: Peaks) -> str:
    if "bfloat16" not in peaks.flops_s:
        return 'Run forward and the loss under torch.autocast("cuda", torch.float16), with a GradScaler.'
    advice = 'Run forward and the loss under torch.autocast("cuda", torch.bfloat16).'
    if peaks.flops_s.get("tf32", 0) > peaks.flops_s["float32"]:
        advice += ' If the model needs more precision, torch.set_float32_matmul_precision("high") turns on TF32.'
    return advice
