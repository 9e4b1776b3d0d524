from dataclasses import dataclass

from sdp_profile.analysis.operators import Operators
from sdp_profile.analysis.step_time import compute_phases_s
from sdp_profile.job import NO_STEPS, Job
from sdp_profile.text.wording import counted, duration, percent
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, min_saving_parameter
from sdp_rules.shared.audits import line_of
from sdp_rules.shared.operators import Gain, gain_of, timed_operators

_ADAMS = ("Adam", "AdamW")
_HAVE_FUSED = (*_ADAMS, "SGD")
_HAVE_FOREACH = (*_HAVE_FUSED, "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_FUSED_ADAM_KEEPS = 0.12  # of the loop's time on a CPU: one pass over the state in place of eight, with no temporaries
_LEAST_CALLS = 50  # a step; fewer are no loop worth the name


@dataclass(frozen=True, kw_only=True)
class OptimizerLoop(Rule):
    """The optimizer updates one tensor at a time, with several operators for each.

    On a GPU, each of those is a launch. The saving there is an upper bound: all of the optimizer's time. On a CPU only
    Adam and AdamW gain much, and the saving is 88% of their time, as measured. Looping is torch's default on
    a CPU, so there the rule waits for a capture, unless the job has asked for the loop with `foreach=False`.

    Pass `fused=True`, or `foreach=True` to an optimizer that has no fused form.
    """

    min_saving: float = min_saving_parameter(10)

    def check(self, job: Job) -> Verdict:
        optimizer_s = compute_phases_s(job.grid)["optimizer"]
        if job.grid is None or optimizer_s is None:
            return Skipped(NO_STEPS if job.grid is None else "the optimizer's time was not measured")
        operators, facts = timed_operators(job, needs_shapes=False), job.optimizer
        if facts.implementation is not None:
            name, loops = facts.name, facts.implementation == "loop"
        elif operators is not None and operators.profile.optimizer in _HAVE_FOREACH:
            name, loops = operators.profile.optimizer, _loops_in_trace(operators)
        else:
            return Skipped("it needs one of torch's own optimizers, in a recording or a profiler trace")
        if not loops:
            return Passed("the optimizer updates many tensors at once")
        if job.on_cpu and name not in _ADAMS:
            return Passed(f"on a CPU, {name} gains little from another form")
        if job.on_cpu and operators is None and not facts.loop_was_chosen:
            return Skipped("a loop is torch's default on a CPU, so it is judged only with a capture")

        gain = gain_of(job, {"optimizer": optimizer_s * (1 - _FUSED_ADAM_KEEPS) if job.on_cpu else optimizer_s})
        if not gain.share >= self.min_saving / 100:
            return Passed(f"the optimizer's loop costs {percent(gain.share)} of the step")
        return _finding(job, name, optimizer_s, gain)


def _finding(job: Job, name: str | None, optimizer_s: float, gain: Gain) -> Finding:
    tensors = f" for {counted(job.optimizer.tensors, 'tensor')}" if job.optimizer.tensors else ""
    evidence = [f"{name} takes {duration(optimizer_s)} a step{tensors}."]
    if job.on_cpu:
        evidence.append("The saving is rough: on a CPU it depends on the processor and on the sizes of the tensors.")
    else:
        evidence.append("The saving is an upper bound: a fused optimizer still reads and writes its state once.")
    advice = f"Pass fused=True to {name}." if name in _HAVE_FUSED else f"Pass foreach=True to {name}."
    summary = "The optimizer updates one tensor at a time."
    return gain.finding(job, summary, evidence, advice, line_of(job, "optimizer"))


def _loops_in_trace(operators: Operators) -> bool:
    rows = operators.computing[operators.computing["phase"] == "optimizer"]
    if rows["name"].str.contains("foreach|fused|multi_tensor|triton|Compiled", case=False).any():
        return False
    return bool(rows["calls"].sum() >= _LEAST_CALLS)
