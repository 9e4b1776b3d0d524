"""Recordings that tests in several files read. Each is made once in a run, by the first worker that needs it."""

import os
import pickle
import shutil

import pytest
from filelock import FileLock

from tests.support.processes import EXAMPLES, JOBS, record


def _shared(tmp_path_factory, name, make):
    """The recording's folder, which tests must leave as it is, and the finished `run` that `make(folder)` returns."""
    own = tmp_path_factory.getbasetemp()
    home = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / name
    folder, outcome = home / "job", home / "outcome.pickle"
    with FileLock(home.with_suffix(".lock")):
        if not outcome.exists():
            shutil.rmtree(home, ignore_errors=True)  # what another worker left when it failed
            home.mkdir()
            outcome.write_bytes(pickle.dumps(make(folder)))
    return folder, pickle.loads(outcome.read_bytes())


@pytest.fixture(scope="session")
def example_job(tmp_path_factory):
    """The example on 2 ranks under torchrun."""

    def make(folder):
        arguments = [EXAMPLES / "train.py", "--steps", 40, "--batch-size", 8]
        return record(folder, *arguments, ranks=2, env={"MY_TOKEN": "hunter2-secret"})

    return _shared(tmp_path_factory, "example", make)


@pytest.fixture(scope="session")
def forked_job(tmp_path_factory):
    """`plain.py` on 2 ranks that it forks itself, on gloo."""

    def make(folder):
        return record(folder, JOBS / "plain.py", "--start", "fork", "--store", folder.with_name("store").as_uri())

    return _shared(tmp_path_factory, "forked", make)
