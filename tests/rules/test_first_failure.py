"""A rank's own timeout or lost connection is a cause, and torch.distributed's is a result. torch gives the words."""

import datetime
import multiprocessing

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import sdp_profile
from tests.support.written_traces import fail, trainers

GLOO_LOST_A_PEER = RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection reset by peer")


class Stalled:
    def __init__(self):
        self.released = multiprocessing.Event()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.released.wait()


def raised_by(call):
    with pytest.raises(RuntimeError) as raised:
        call()
    return raised.value


def crash_of(folder, *errors, stack=()):
    for trace, error in zip(trainers(folder, len(errors)), errors, strict=True):
        fail(trace.steps(30), type(error).__name__, str(error), stack)
    [finding] = sdp_profile.analyze(folder, rules=["Crash"]).findings
    return finding


def test_a_loaders_timeout_is_no_lost_peer(tmp_path):
    dataset = Stalled()
    error = raised_by(lambda: list(DataLoader(dataset, num_workers=1, timeout=0.01)))
    dataset.released.set()
    finding = crash_of(tmp_path, GLOO_LOST_A_PEER, error)
    assert finding.summary.startswith("Rank 1 failed first: RuntimeError: DataLoader timed out")
    assert "raise the timeout" in finding.advice


@pytest.mark.parametrize(
    "message",
    [
        "could not fetch shard 7: [Errno 104] Connection reset by peer",
        "failed to send metrics",
        "Timed out waiting for lock: /cache/kernels.lock",
        "cannot open the video: Operation timed out",
    ],
)
def test_nor_is_the_lost_connection_of_other_software(tmp_path, message):
    finding = crash_of(tmp_path, GLOO_LOST_A_PEER, RuntimeError(message))
    assert finding.summary == f"Rank 1 failed first: RuntimeError: {message}"


def test_a_rank_that_waited_for_another_in_the_store_is_not_at_fault(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    error = raised_by(lambda: store.wait(["a peer's address"], datetime.timedelta(milliseconds=10)))
    assert crash_of(tmp_path, error, ValueError("no such layer")).ranks == (1,)


def test_a_dataclasss_generated_method_is_not_the_line_of_a_failure(tmp_path):
    stack = ["<string>:4 in __setattr__", "train.py:7 in main"]
    assert crash_of(tmp_path, AttributeError("cannot assign to field 'lr'"), stack=stack).location == "train.py:7"
