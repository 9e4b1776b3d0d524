"""Records small jobs unchanged, and scores their reports: `python -m benchmarks.jobs [SET...]`.

A set is a folder of scripts with an answers.json. Each script runs with its fault, and with `--fixed` as a twin that
must get no warning. Runs that are already in the folder are not made again.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import sdp_profile
from tests.support.processes import CLI, torchrun

HERE = Path(__file__).parent
LONGEST_RUN_S = 150


@dataclass(frozen=True)
class Answer:
    script: Path
    ranks: int  # 0 for plain Python
    causes: list  # any of these is right; none for a healthy job
    at_fault: list
    remedy: str
    advice: str = ""  # a pattern that the advice must hold
    line: str | None = None  # a piece of the source line that is to blame
    report: str = ""  # the address of the public report
    hangs: bool = False
    has_twin: bool = True
    shm_mb: int | None = None  # the size of a /dev/shm of its own
    env: dict = field(default_factory=dict)

    @property
    def location(self):
        lines = self.script.read_text().splitlines()
        number = max(number for number, text in enumerate(lines, 1) if self.line in text)
        return f"{self.script.name}:{number}"


def answers(folder):
    listed = json.loads((folder / "answers.json").read_text())
    return [Answer(**entry | {"script": (folder / entry["script"]).absolute()}) for entry in listed]


def record(answer, folder, fixed):
    if folder.exists():
        return
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    launcher = torchrun(answer.ranks) if answer.ranks else [sys.executable]
    stop = ["--action", "Hang=stop"] if answer.hangs else []
    command = [*CLI, "run", "-o", partial, *stop, "--", *launcher, answer.script, *(["--fixed"] if fixed else [])]
    if answer.shm_mb:
        mount = f'mount -t tmpfs -o size={answer.shm_mb}m none /dev/shm && exec "$@"'
        command = ["unshare", "-m", "sh", "-c", mount, "sh", *command]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (answer.env or {})
    with open(folder.with_name(f"{folder.name}.log"), "w") as log:
        subprocess.run(["timeout", str(LONGEST_RUN_S), *command], env=environment, stdout=log, stderr=log, cwd=partial)
    partial.rename(folder)


def warnings_of(report):
    return [finding for finding in report["findings"] if finding["severity"] != "info"]


def mistakes(answer, report):
    """What is wrong with the report's first finding."""
    warnings = warnings_of(report)
    if not answer.causes:
        return ["a false alarm"] if warnings else []
    if not warnings:
        return [f"called {report.get('verdict', 'healthy')}"]
    first = warnings[0]
    checks = {
        "cause": first["cause"] in answer.causes,
        "ranks": first["ranks"] == answer.at_fault,
        "remedy": re.search(answer.advice, first["advice"]),
    }
    return [name for name, is_right in checks.items() if not is_right]


def names_the_line(answer, report):
    if answer.line is None:
        return "-"
    first = next(iter(warnings_of(report)), {})
    return "yes" if (first.get("location") or "").endswith(answer.location) else "no"


def score(listed, runs, twins, verbose):
    print("| Job | Wrong in the first finding | Names the line | Twin | Step, ms | Promised | Twin's step |")
    print("|---|---|---|---|--:|--:|--:|")
    right = quiet = 0
    for answer in listed:
        analysis = sdp_profile.analyze(runs[answer.script])
        report = analysis.to_dict()
        wrong, warnings = mistakes(answer, report), warnings_of(report)
        right += not wrong
        step_s = report["step_time_s"]["mean"]
        saving_s = analysis.findings[0].saving_in_step_s if warnings else None
        times = [step_s, None if saving_s is None else step_s - saving_s, None]
        of_twin = "-"
        if answer.script in twins:
            twin = sdp_profile.analyze(twins[answer.script]).to_dict()
            of_twin = ", ".join(finding["rule"] for finding in warnings_of(twin)) or twin.get("verdict", "healthy")
            quiet += not warnings_of(twin)
            times[2] = twin["step_time_s"]["mean"]
        cells = [answer.script.stem, ", ".join(wrong) or "nothing", names_the_line(answer, report), of_twin]
        cells += ["-" if seconds is None else f"{1000 * seconds:.1f}" for seconds in times]
        print(f"| {' | '.join(cells)} |", flush=True)
        if verbose:
            print(f"    right: {answer.causes} on {answer.at_fault}. {answer.remedy}")
            for finding in warnings[:2]:
                print("    said: {cause} on {ranks}. {summary} {advice}".format(**finding))
    print(f"\n{right} of {len(listed)} are right, and {quiet} of {len(twins)} twins get no warning.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path, default=sorted(p.parent for p in HERE.glob("*/answers.json")))
    parser.add_argument("--folder", type=Path, default=Path("runs/jobs"))
    parser.add_argument("--only", default="", help="run just the scripts whose names match this pattern")
    parser.add_argument("--no-twins", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show the advice beside the remedy that worked")
    args = parser.parse_args()
    for folder in args.sets:
        listed = [answer for answer in answers(folder) if re.search(args.only, answer.script.stem)]
        runs, twins = {}, {}
        for answer in listed:
            runs[answer.script] = args.folder.absolute() / answer.script.stem
            record(answer, runs[answer.script], fixed=False)
            if answer.has_twin and not args.no_twins:
                twins[answer.script] = args.folder.absolute() / f"{answer.script.stem}-fixed"
                record(answer, twins[answer.script], fixed=True)
        score(listed, runs, twins, args.verbose)


if __name__ == "__main__":
    main()
