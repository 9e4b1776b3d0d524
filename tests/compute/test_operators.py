"""Operators on a GPU, the rules about them, `compare` and `scale`, on traces and runs whose times are chosen here."""

from dataclasses import replace

import pandas as pd
import pytest
from pytest import approx

import sdp_profile
from sdp_profile.compare.comparison import Comparison
from sdp_profile.compare.document import comparison_document
from sdp_profile.hardware.peaks import peaks_named
from sdp_profile.model.run import table
from sdp_rules import FullPrecision, OptimizerLoop, PaddedBatches, Passed, Skipped, UnfusedAttention
from tests.support.built_runs import built_run, check
from tests.support.invariants import broken_invariants
from tests.support.processes import SHARED, needs_shared
from tests.support.profiler_traces import Trace

A100 = "NVIDIA A100-SXM4-80GB"
BF16 = "c10::BFloat16"
# Name, shapes, type and microseconds. 2 * 8192^3 FLOPs take 3,524 at 312 TFLOP/s.
PRODUCT = ("aten::mm", [[8192, 8192], [8192, 8192]], BF16, 4000)
FUSED_UPDATE = [("aten::_fused_adamw_", [], "TensorList", 200)]


def gpu_trace(forward, update=FUSED_UPDATE, rank=0, world_size=1, idle_after_wait=0, backward=()):
    """Each operator launches one kernel, and they run without a gap. `forward` maps modules to their operators."""
    trace, now = Trace(rank, world_size), 0
    trace.header["deviceProperties"] = [{"name": A100}]

    def run(operators):
        nonlocal now
        for name, shapes, dtype, length in operators:
            trace.host(name, now, 8, **{"Input Dims": shapes, "Input type": [dtype] * len(shapes)})
            trace.kernel("kernel", now + 1, now + 1, length)
            now += length

    for step in range(12):
        start = now
        for module, operators in forward.items():
            began = now
            run(operators)
            trace.note(f"nn.Module: {module}", began, now - began - 1)
            if idle_after_wait:
                trace.host("train.py(31): forward", now - 50, 60, "python_function")
                trace.host("aten::item", now - 40, 45)
                trace.host("cudaStreamSynchronize", now - 39, 43, "cuda_runtime")
                now += idle_after_wait
        if backward:
            began = now
            run(backward)
            trace.host("autograd::engine::evaluate_function: BmmBackward0", began, now - began - 1)
        began = now
        run(update)
        trace.note("Optimizer.step#AdamW.step", began, now - began - 1)
        trace.note(f"ProfilerStep#{step + 20}", start, now - start)
    return trace


@pytest.fixture
def judge(tmp_path):
    def judged(*traces):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        report = sdp_profile.analyze(*(trace.write(folder / f"{rank}.json") for rank, trace in enumerate(traces)))
        assert broken_invariants(report) == []
        return report

    return judged


def only(report, rule):
    assert [finding.rule for finding in report.problems] == [rule]
    return report.problems[0]


def test_a_tuned_job_has_an_mfu_a_roofline_and_no_finding(judge):
    gelu = ("aten::gelu", [[8192, 8192]], BF16, 200)
    report = judge(gpu_trace({name: [PRODUCT, gelu] for name in "abcd"}))
    compute = report.to_dict()["compute"]
    assert report.findings == []
    assert compute["mfu"] == approx(4 * 2 * 8192**3 / 17e-3 / 312e12, rel=1e-3)
    assert compute["uncounted"] == approx(1000 / 17000)
    product, elementwise, _ = compute["operators"]
    assert (product["name"], product["time_s"], product["calls"]) == ("aten::mm", approx(16e-3), 4)
    assert (product["bound"], product["reached"]) == ("arithmetic", approx(3524 / 4000, rel=1e-3))
    assert (elementwise["bound"], elementwise["reached"]) == ("memory", approx(4 * 8192**2 / 200e-6 / 2039e9))
    assert sdp_profile.analyze(report.job.run, peak_tflops=100).to_dict()["compute"]["mfu"] is None


def test_float32(judge):
    report = judge(gpu_trace({"a": [("aten::mm", PRODUCT[1], "float", 64_000)]}))
    assert only(report, "FullPrecision").saving_s == approx(64e-3 * (1 - 19.5 / 312), rel=0.01)


def test_an_odd_vocabulary_but_not_an_odd_batch(judge):
    head = ("aten::mm", [[8192, 768], [768, 50257]], BF16, 9000)
    finding = only(judge(gpu_trace({"a": [PRODUCT], "head": [head]})), "MisalignedSizes")
    assert "50,257 up to 50,304" in finding.advice
    assert finding.saving_s == approx(9e-3 - 2 * 8192 * 768 * 50257 / 312e12 / 0.8, rel=0.01)
    assert judge(gpu_trace({"a": [("aten::mm", [[8191, 768], [768, 50304]], BF16, 9000)]})).problems == []


def test_attention_in_steps(judge):
    scores = [8, 12, 1024, 1024]
    attention = [
        ("aten::bmm", [[96, 1024, 64], [96, 64, 1024]], BF16, 300),
        ("aten::div", [scores], BF16, 500),
        ("aten::_softmax", [scores], BF16, 1500),
        ("aten::bmm", [[96, 1024, 1024], [96, 1024, 64]], BF16, 300),
    ]
    report = judge(gpu_trace({"attention": attention, "mlp": [PRODUCT]}))
    assert only(report, "UnfusedAttention").saving_s == approx(2e-3, rel=0.01)
    assert report.to_dict()["compute"]["kinds_s"]["attention"] == approx(2.6e-3)


def test_a_chain_of_elementwise_kernels(judge):
    chain = [(f"aten::{name}", [[8192, 8192]], BF16, 200) for name in ("mul", "add", "tanh", "mul", "add", "mul")]
    finding = only(judge(gpu_trace({name: [PRODUCT, *chain] for name in "abc"})), "UnfusedElementwise")
    assert finding.saving_s == approx(3 * 5 * 200e-6, rel=0.01)


def attention_with_backward():
    """Passes over the scores take 2 ms of 6.6 in forward, and 4 ms of 12.6 in backward."""
    scores = [8, 12, 1024, 1024]
    first = ("aten::bmm", [[96, 1024, 64], [96, 64, 1024]], BF16, 300)
    second = ("aten::bmm", [[96, 1024, 1024], [96, 1024, 64]], BF16, 300)
    forward = [first, ("aten::_softmax", [scores], BF16, 2000), second, PRODUCT]
    backward = [PRODUCT, PRODUCT, first, ("aten::_softmax_backward_data", [scores, scores], BF16, 4000), second]
    return gpu_trace({"a": forward}, backward=backward)


@pytest.mark.parametrize(
    "recorded",
    [
        pytest.param({"forward": 6.6, "backward": 12.6}, id="backward()"),
        pytest.param({"forward": 19.2, "backward": 0, "backwards": 0}, id="autograd.grad"),
        pytest.param({"forward": 15.2, "backward": 4}, id="gradient penalty"),
        pytest.param({"forward": float("nan"), "other": 6.6, "backward": 12.6}, id="no module and no loader"),
        pytest.param({"forward": 19.2, "backward": float("nan")}, id="timed as one"),
    ],
)
def test_a_saving_is_the_same_whichever_phase_the_recording_has_the_work_in(judge, recorded):
    profiles = judge(attention_with_backward()).job.run.profiles
    run = replace(built_run(ranks=1, optimizer=0.2, transfer=0, **recorded), profiles=profiles)
    assert check(UnfusedAttention(), run).saving_s == approx(6e-3, rel=0.01)


@pytest.mark.parametrize(("forward_ms", "softmax_ms"), [(14, 4), (32, 22)], ids=["only in the capture", "always"])
def test_a_call_that_was_slow_in_a_cpus_capture_counts_as_far_as_the_job_has_time_for_it(judge, forward_ms, softmax_ms):
    trace, now = Trace(), 0
    for step in range(3):
        start = now
        for name, shapes, length in [
            ("aten::mm", [[512, 512], [512, 512]], 10_000),
            ("aten::_softmax", [[8, 512, 512]], 2000),
            ("aten::_softmax", [[8, 512, 512]], 20_000),
        ]:
            trace.host(name, now, length, **{"Input Dims": shapes, "Input type": ["float"] * len(shapes)})
            now += length
        trace.note(f"ProfilerStep#{step + 6}", start, now - start)
    [profile] = judge(trace).job.run.profiles
    run = built_run(ranks=1, forward=forward_ms, backward=0, facts={"device": "cpu"})
    operators = sdp_profile.analyze(replace(run, profiles=(replace(profile, is_capture=True),))).job.operators
    milliseconds = operators.by_operator.set_index("name")["time_s"] * 1000
    assert milliseconds.to_dict() == approx({"aten::mm": 10, "aten::_softmax": softmax_ms}, rel=1e-3)


def test_an_optimizer_that_loops(judge):
    update = [("aten::addcdiv_", [[768]], "float", 20)] * 100
    finding = only(judge(gpu_trace({"a": [PRODUCT]}, update)), "OptimizerLoop")
    assert (finding.saving_s, finding.advice) == (approx(2e-3, rel=0.02), "Pass fused=True to AdamW.")


def test_a_synchronisation_has_its_line(judge):
    finding = only(judge(gpu_trace({"a": [PRODUCT], "b": [PRODUCT]}, idle_after_wait=700)), "Synchronisations")
    assert (finding.location, finding.saving_s) == ("train.py:31", approx(1.4e-3, rel=0.02))


def test_a_module_that_dominates_but_not_a_stack_of_layers(judge):
    layers = {f"blocks.{index}.{part}": [PRODUCT] for index in range(3) for part in ("in", "out")}
    assert judge(gpu_trace(layers)).findings == []
    [note] = judge(gpu_trace(layers | {"blocks.1.in": [PRODUCT] * 4, "blocks.1.out": [PRODUCT] * 4})).findings
    assert (note.severity, note.summary) == ("info", "The module blocks.1 takes 67% of forward and backward.")


def test_a_slow_rank_and_a_comparison_name_what_differs(judge):
    usual = {"a": [PRODUCT], "b": [("aten::sort", [[8192]], BF16, 100)]}
    slow = usual | {"b": [("aten::sort", [[8192]], BF16, 3000)]}
    report = judge(*(gpu_trace(slow if rank == 1 else usual, rank=rank, world_size=3) for rank in range(3)))
    found = report.to_dict()["compute"]["slow_rank"]
    assert (found["rank"], [one["name"] for one in found["operators"] + found["modules"]]) == (1, ["aten::sort", "b"])
    assert "aten::sort (+2.9 ms)" in " ".join(line for finding in report.findings for line in finding.evidence)

    comparison = Comparison(judge(gpu_trace(usual)), judge(gpu_trace(slow)))
    times = {"before_s": approx(1e-4), "after_s": approx(3e-3)}
    moved = {"operators": [{"name": "aten::sort", **times}], "modules": [{"name": "b", **times}]}
    assert comparison.to_dict()["moved"] == moved
    assert "Operators that moved" in [section.title for section in comparison_document(comparison, "", "").sections]


def padded_run(real, trimmed=4096, **settings):
    batches = [{"step": step, "positions": 4096, "trimmed": trimmed, "tokens": real} for step in range(20)]
    return replace(built_run(tokens=4096, **settings), padding=table("padding", batches))


def test_the_advice_on_padding_fits_its_kind():
    assert isinstance(check(PaddedBatches(), built_run()), Skipped)
    assert isinstance(check(PaddedBatches(), padded_run(3900)), Passed)
    assert check(PaddedBatches(), padded_run(2000, 2100)).advice.startswith("Pad each batch only")
    assert check(PaddedBatches(), padded_run(2000)).advice.startswith("Batch rows of like length")


def test_packing_is_faster_for_each_token_although_a_step_is_not():
    comparison = Comparison(sdp_profile.analyze(padded_run(2000)), sdp_profile.analyze(padded_run(4000)))
    assert (comparison.verdict, comparison.total_time.change) == ("faster", approx(-0.5))


def test_scale_and_costs_speak_in_tokens():
    run = padded_run(2048, nodes=2)
    tokens_s = 4 * 2048 / 97.1e-3
    usd = 2 * 36 / 3600 / tokens_s * 1e6
    assert sdp_profile.analyze(run, price=36).to_dict()["usd_per_million_tokens"] == approx(usd, rel=1e-3)
    plan = sdp_profile.scale(run, nodes=[4], price=36)
    measured, predicted = plan.to_dict()["points"]
    assert (measured["tokens_s"], measured["usd_per_million_tokens"]) == approx((tokens_s, usd), rel=1e-3)
    assert predicted["tokens_s"] == approx(predicted["throughput"] * 2048 / 32)
    assert "tokens/s" in str(plan) and "$0.24" in str(plan)


@pytest.mark.parametrize(
    ("precision", "fires"),
    [
        ({"products": "float32"}, True),
        ({"products": "float32", "tf32_products": True}, False),
        ({"products": "float32", "mostly_convolutions": True, "tf32_convolutions": True}, False),
        ({"products": "bfloat16"}, False),
    ],
)
def test_float32_without_a_capture(precision, fires):
    verdict = check(FullPrecision(), built_run(facts={"gpu": A100, "precision": precision}))
    assert isinstance(verdict, Passed) != fires


def test_float32_is_not_judged_where_backward_was_not_timed():
    run = built_run(backward=float("nan"), facts={"gpu": A100, "precision": {"products": "float32"}})
    assert isinstance(check(FullPrecision(), run), Skipped)


def test_a_cpus_default_loop_is_no_alarm_without_a_capture():
    def verdict(**facts):
        optimizer = {"name": "Adam", "implementation": "loop", **facts}
        return check(OptimizerLoop(), built_run(optimizer=50, facts={"device": "cpu", "optimizers": [optimizer]}))

    assert isinstance(verdict(), Skipped)
    assert verdict(loop_was_chosen=True).severity == "warning"


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        *{"Tesla V100-SXM2-16GB": 125, "Tesla T4": 65, "NVIDIA A10G": 70, "NVIDIA L4": 121, "NVIDIA L40S": 362}.items(),
        *{"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989, "NVIDIA B200": 2250, "AMD Instinct MI300X": 1307}.items(),
        *dict.fromkeys(
            ["NVIDIA A10", "NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GB200", f"{A100} MIG 1g.10gb"]
        ).items(),
    ],
)
def test_peaks_are_dense_and_no_variant_borrows_anothers(name, tflops):
    peaks = peaks_named(name)
    assert (peaks and peaks.flops_s["float16"] / 1e12) == tflops


@needs_shared
@pytest.mark.parametrize(
    "case", ["kineto/ddp_rank0_of_8_mi300x", "kineto/two_of_128_ranks", "kineto-more/compile_triton_mi300"]
)
def test_kernel_time_by_operator_adds_up_to_the_devices(case):
    run = sdp_profile.load(SHARED / "recordings" / case)
    for profile, compute_s in zip(run.profiles, run.devices["compute_s"], strict=True):
        rows = pd.DataFrame(profile.columns)
        assert rows.loc[rows["kind"] != "transfer", "time_s"].sum() == approx(compute_s)


def test_a_total_is_withheld_where_much_arithmetic_has_no_formula(judge):
    unknown = ("mylib::ring_attention", [[8, 4096, 64]], BF16, 3000)
    report = judge(gpu_trace({"a": [PRODUCT, unknown]}))
    compute = report.to_dict()["compute"]
    assert (compute["flops"], compute["mfu"], compute["uncounted"]) == (None, None, approx(3200 / 7200))
    assert "such as mylib::ring_attention" in " ".join(str(report).split())
