"""Runs a test's function in rank processes on the stand-in. The function imports `device` itself."""

import contextlib
import functools
import os

import pytest

from tests.support.ranks import Ranks
from tests.support.stand_in.build import built, why_unavailable

needs_stand_in = pytest.mark.skipif(why_unavailable() is not None, reason=why_unavailable() or "")


def stand_in_ranks(size, folder=None, env=None):
    """Ranks that have joined a group on the stand-in, and that record into `folder` if one is given."""
    built()
    return Ranks("0" * size, env=env, join=functools.partial(_join, folder))


def record_on_stand_in(folder, function, *arguments, ranks=2, env=None):
    """Record `function(rank, *arguments)` to its end, and return what each rank returned."""
    return record_together([(folder, ranks, function, *arguments)], env)[0]


def record_together(jobs, env=None):
    """Each job is (folder, ranks, function, *arguments). They mostly wait for their devices, so they share cores."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(stand_in_ranks(ranks, folder, env)) for folder, ranks, *_ in jobs]
        for processes, (_, ranks, function, *arguments) in zip(started, jobs, strict=True):
            for rank in range(ranks):
                processes.start(rank, _run_to_the_end, rank, function, arguments)
        return [processes.results() for processes in started]


def _join(folder, store, rank, size, _timeout_s, variables, _before):
    os.environ.update(variables)
    # A host that queues behind other tests falls behind its device. Only root may go first.
    with contextlib.suppress(PermissionError):
        os.nice(-15)
    from sdp_core import session
    from tests.support.stand_in import device

    if folder is not None:
        session.start(folder)
    device.join(store.parent, init_method=store.as_uri(), rank=rank, world_size=size)


def _run_to_the_end(rank, function, arguments):
    from sdp_core import session
    from tests.support.stand_in import device

    result = function(rank, *arguments)
    device.synchronize()
    session.stop()
    return result
