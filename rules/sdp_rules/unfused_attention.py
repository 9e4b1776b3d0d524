from dataclasses import dataclass

from sdp_profile.job import Job
from sdp_profile.text.wording import duration, percent
from sdp_rules.rule import Passed, Rule, Skipped, Verdict, min_saving_parameter
from sdp_rules.shared.operators import NO_OPERATORS, gain_in_operators, in_modules, timed_operators

_FUSED_EXTRA_ON_CPU = 0.35  # of the products' time, as measured: the fused kernel has a softmax too, and repeats one


@dataclass(frozen=True, kw_only=True)
class UnfusedAttention(Rule):
    """Attention is written out as a product, a softmax and another product, so its scores go through memory.

    It needs a capture, or a profiler trace with shapes. The saving is the time of everything that passes over the
    scores besides the products: scaling, masking, softmax, dropout and copies. On a CPU, the fused kernel's own extra
    time is taken off. On a GPU it also skips the masked half of causal attention, which is not counted. torch has no
    fused attention with dropout on a CPU, so that is left alone. A model that needs the attention weights themselves
    cannot use a fused kernel.

    Call `torch.nn.functional.scaled_dot_product_attention`.
    """

    min_saving: float = min_saving_parameter(10)

    def check(self, job: Job) -> Verdict:
        operators = timed_operators(job)
        if operators is None:
            return Skipped(NO_OPERATORS)
        rows = operators.in_model[operators.in_model["on_scores"]]
        if rows.empty:
            return Passed("no attention is written out in steps")
        if job.on_cpu and rows["name"].str.contains("bernoulli").any():
            return Passed("attention has dropout, for which a CPU has no fused kernel")
        passes = rows[rows["flops"] == 0]
        added = _FUSED_EXTRA_ON_CPU if job.on_cpu else 0.0
        gain = gain_in_operators(job, operators, rows["time_s"].where(rows["flops"] == 0, -added * rows["time_s"]))
        if not gain.share >= self.min_saving / 100:
            return Passed(f"fusing attention would save {percent(gain.share)} of the step")
        evidence = [
            f"Attention takes {duration(rows['time_s'].sum())} a step, and {duration(passes['time_s'].sum())} of that "
            "goes to passes over its scores, such as masking and softmax.",
            *in_modules(rows),
        ]
        if job.on_cpu:
            evidence.append("The saving is rough: on a CPU it depends on the processor and on the memory allocator.")
        advice = (
            "Use torch.nn.functional.scaled_dot_product_attention, with is_causal=True in place of a causal mask. In "
            'transformers that is attn_implementation="sdpa", and in nn.MultiheadAttention need_weights=False.'
        )
        if (rows["name"] == "aten::_safe_softmax").any():  # only the fallback of that function calls it
            advice = (
                "scaled_dot_product_attention has fallen back to its slow path. Give it inputs with four dimensions, "
                "on a GPU in 16 bits. Under torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION) it says why."
            )
        return gain.finding(job, "Attention is not fused.", evidence, advice)
