"""Pages of several kinds of job, each made once, and a browser's view of them."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import sdp_profile
from sdp_profile.compare.comparison import Comparison
from sdp_profile.compare.document import comparison_document
from sdp_profile.model.run import table
from sdp_profile.render.html import render_document
from tests.support.acted_runs import acted_run, one_f_one_b, pipeline_script
from tests.support.built_runs import built_run, noise, with_counters
from tests.support.processes import ROOT, SHARED

DESK, PHONE = 1000, 375
STRAGGLER = 700  # of the large job
STALLS = {"checkpoint": (0, 100, 4000), "input": (411, 250, 900), "gc": (3, 333, 400)}  # its rank, step and ms


def _small():
    options = {"instance": "ml.p3.16xlarge", "dataset_size": "100GB", "fsx": "SCRATCH_2:1200"}
    return sdp_profile.analyze(ROOT / "tests/recordings/version-1", **options).document()


def _large():
    steps, ranks = 400, 1024
    times = {name: np.zeros((steps, ranks)) for name in STALLS}
    for name, (rank, step, milliseconds) in STALLS.items():
        times[name][step, rank] = milliseconds
    forward = 30 + noise(steps, ranks, 1)
    forward[:, STRAGGLER] += 25
    run = built_run(ranks, steps, nodes=128, forward=forward, **times)
    rows = run.steps.loc[run.steps["step"] % 40 == 0, ["rank", "step"]]
    held = 14e9 + rows["step"] * 1e5
    memory = rows.assign(allocated_bytes=held, peak_allocated_bytes=2 * held, reserved_bytes=3 * held)
    memory = table("gpu_memory", memory.assign(peak_reserved_bytes=3 * held))
    run = replace(run, gpu_memory=memory, collectives=run.collectives[run.collectives["step"] % 100 < 4])
    samples = {"cpu_percent": 50 + noise(120, 1, 5)[:, 0], "network_rx_bytes_s": [0] * 120}
    return sdp_profile.analyze(with_counters(run, **samples)).document()


def _pipeline():
    def pass_ms(rank, step, _stage, task, _microbatch):
        return (10 if task == "forward" else 20) * (2 if rank == 3 else 1) * (3 if (rank, step) == (1, 9) else 1)

    script = pipeline_script(one_f_one_b(4, 8), pass_ms, message_ms=0.2)
    return sdp_profile.analyze(acted_run(script, 4, steps=16)).document()


def _comparison():
    checkpoint = np.zeros((300, 4))
    checkpoint[100::100, 0] = 900
    before = built_run(steps=300, input=[1, 1, 40, 1], checkpoint=checkpoint, forward=30 + noise(300, 4, 1))
    after = built_run(steps=200, forward=36 + noise(200, 4, 1))
    return comparison_document(Comparison(sdp_profile.analyze(before), sdp_profile.analyze(after)), "before", "after")


def _plan():
    question = {"nodes": [2, 3, 4, 8, 16, 64], "instance": "ml.p3.16xlarge", "steps": 10**6}
    return sdp_profile.scale(ROOT / "tests/recordings/version-1", **question).document()


DOCUMENTS = {
    "small": _small,
    "large": _large,
    "pipeline": _pipeline,
    "comparison": _comparison,
    "scale": _plan,
    "fsx": lambda: sdp_profile.size_fsx(dataset_size="100GB", epoch_time="30s", nodes=16).document(),
    "gpu_trace": lambda: sdp_profile.analyze(SHARED / "recordings/kineto/dlrm_8rank_v100").document(),
    "operators": lambda: sdp_profile.analyze(SHARED / "recordings/kineto/resnet50_num_workers_0").document(),
}


@cache
def html_of(name):
    return render_document(DOCUMENTS[name]())


@cache
def _context(browser, width, **options):
    """Pages share it, because a context takes longer to start than a page to load."""
    return browser.new_context(viewport={"width": width, "height": 800}, has_touch=width == PHONE, **options)


def opened(browser, html, width=DESK, **options):
    """As a file, without a network. An error in its script fails the test."""
    page = _context(browser, width, **options).new_page()
    page.problems = []
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or page.problems.append(request.url))
    page.on("pageerror", lambda error: page.problems.append(error.message))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
    if options.get("java_script_enabled", True):
        page.locator("html.is-interactive").wait_for(timeout=20_000)
    assert page.problems == []
    return page
