"""Checks what is said about the inside of compute. Run it from the repository's root.

python -m benchmarks.compute remedies [JOB...]    the promised gain of each remedy, against the real one
python -m benchmarks.compute flops                FLOPs under Inductor, against counts by hand
"""

import json
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.compute.jobs import JOBS
from sdp_core import session
from tests.support.small_models import ConvNet, Mlp, Transformer, train


def report_on(work, capture):
    with tempfile.TemporaryDirectory() as folder:
        recording = session.start(folder)
        if capture:
            recording.capture.early(3)
        work()
        session.stop()
        command = [sys.executable, "-m", "sdp_profile", "report", folder, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def real_gain(before, after, steps):
    """As a share of the step. The two take turns, so that a busy machine slows both alike."""
    seconds = {before: 0.0, after: 0.0}
    for _ in range(2):
        after()
    for _ in range(steps):
        for step in seconds:
            start = time.perf_counter()
            step()
            seconds[step] += time.perf_counter() - start
    return 1 - seconds[after] / seconds[before]


def remedy(job):
    rule, capture, recorded_steps, timed_steps = JOBS[job]
    before = job(fixed=False)
    report = report_on(lambda: [before() for _ in range(recorded_steps)], capture)
    step_s = report["step_time_s"]["mean"]
    real = real_gain(before, job(fixed=True), timed_steps)
    finding = next((finding for finding in report["findings"] if finding["rule"] == rule), None)
    if finding is None:
        print(f"{job.__name__}: real gain {real:.1%}, but {rule} says: {report['rules'][rule]['reason']}")
        return
    promised = finding["saving_s"] / step_s
    print(f"{job.__name__}: step {step_s * 1e3:.0f} ms, promised {promised:.1%}, real {real:.1%}", end=", ")
    print(f"off by {real / promised - 1:+.0%}\n  {' '.join(finding['evidence'])}\n  {finding['advice']}", flush=True)


def flops():
    ids = torch.randint(200, (4, 48))
    cases = {
        "MLP": (Mlp(), torch.randn(Mlp.INPUT), Mlp.FLOPS),
        "convolutions": (ConvNet(), torch.randn(ConvNet.INPUT), ConvNet.FLOPS),
        "transformer": (Transformer(layers=1), ids, Transformer(layers=1).flops(*ids.shape)),
        "checkpointed": (Transformer(layers=1, reentrant=False), ids, Transformer(layers=1).flops(*ids.shape)),
    }
    for name, (model, batch, by_hand) in cases.items():
        report = report_on(lambda model=model, batch=batch: train(torch.compile(model), batch), capture=True)
        counted, again = report["compute"]["flops"], report["compute"]["recomputed_flops"]
        print(f"{name}: {counted:,.0f} against {by_hand:,} by hand, and {again:,.0f} recomputed", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if sys.argv[1:] == ["flops"]:
        flops()
    else:
        for job in JOBS:
            if job.__name__ in sys.argv[2:] or not sys.argv[2:]:
                remedy(job)
