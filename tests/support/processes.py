"""Runs the product as its users do."""

import contextlib
import io
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sdp_profile.cli import main

ROOT = Path(__file__).parents[2]
JOBS, EXAMPLES = ROOT / "tests" / "jobs", ROOT / "examples"
SHARED = ROOT.parent / "shared"
CLI = [sys.executable, "-m", "sdp_profile"]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared, with other people's recordings")


def words(*parts):
    return [str(part) for part in parts]


def run(*command, env=None, status=0, **options):
    """Run to the end, and check the exit status unless it is None."""
    done = subprocess.run(words(*command), env=os.environ | (env or {}), capture_output=True, text=True, **options)
    assert status is None or done.returncode == status, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*arguments, **options):
    return run(*CLI, *arguments, **options)


def free_port():
    """One below the range that the kernel hands out, where another test's gloo could get it before torchrun starts."""
    for _ in range(100):
        with socket.socket() as listener, contextlib.suppress(OSError):  # it is in use
            listener.bind(("127.0.0.1", 10_000 + secrets.randbelow(20_000)))
            return listener.getsockname()[1]
    pytest.fail("no port is free on 127.0.0.1")


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return words(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *options)


def record(folder, *script, ranks=None, flags=(), **options):
    """Record a script: under torchrun if `ranks` is given, or else under plain Python."""
    return cli("run", "-o", folder, *flags, "--", *(torchrun(ranks) if ranks else [sys.executable]), *script, **options)


def report(*arguments):
    """What `report --json` prints. It runs in this process, which has imported pandas already."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(words("report", *arguments, "--json")) == 0
    return json.loads(printed.getvalue())


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def refusal(done):
    """The one line with which the command turned down bad input."""
    assert done.returncode == 2, done.stderr
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line
