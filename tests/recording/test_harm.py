"""The job behaves as it does without recording."""

import inspect
import pickle
import signal
import sys
import traceback
from types import FunctionType, ModuleType

import pytest
import torch
import torch.distributed.checkpoint

import sdp_profile
from sdp_core import session
from sdp_core.redaction import redacted
from tests.support.processes import JOBS, record

HARM = JOBS / "harm.py"


def test_every_patched_function_stays_what_it_was(tmp_path):
    patches = session.start(tmp_path).recorder.patches.observed
    try:
        assert {"save", "load", "backward", "forward", "__next__"} <= {patch.name for patch in patches}
        for owner, name, original, ours in patches:
            assert torch.jit._builtins._find_builtin(ours) == torch.jit._builtins._find_builtin(original), name
            if isinstance(owner, ModuleType):
                assert pickle.loads(pickle.dumps(ours)) is getattr(owner, name)
            if isinstance(original, FunctionType):
                assert inspect.getfullargspec(ours) == inspect.getfullargspec(original), name
                assert inspect.signature(ours) == inspect.signature(original), name
                assert ours._torchdynamo_inline is original
    finally:
        session.stop()


def test_no_thread_of_ours_runs_on_while_python_shuts_down(tmp_path):
    """One that dropped a tensor then would abort the process."""
    before = set(sys._current_frames())
    recorder = session.start(tmp_path).recorder
    recorder.open()
    session.stop()
    left = [frame for thread, frame in sys._current_frames().items() if thread not in before]
    functions = {summary.name for frame in left for summary in traceback.extract_stack(frame)}
    assert not functions & {"rest", "_look", "_watch"}


def test_compilers_threads_and_signals_work_as_ever_and_a_caught_exit_is_no_crash(tmp_path):
    # The signal comes before gloo has started threads, which would take it with or without recording.
    cases = ["blocked_sigterm", "join_every_thread", "torchscript", "whole_graph_with_ddp", "caught_exit"]
    assert record(tmp_path, HARM, ",".join(cases), timeout=200).stdout.split() == cases
    report = sdp_profile.analyze(tmp_path)
    assert (report.job.run.state, report.results["Crash"].status) == ("finished", "passed")


def test_a_forked_child_that_trains_is_recorded_although_its_parent_used_a_loader(tmp_path):
    record(tmp_path, HARM, "fork_after_a_loader")
    assert sdp_profile.analyze(tmp_path).to_dict()["job"]["steps"] == 7


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch gives its loader workers no name")
def test_the_stop_action_leaves_no_loader_worker_behind(tmp_path):
    flags = ["--rule", "Hang:timeout=2", "--action", "Hang=stop"]
    # The worker holds the job's output open, so this would not return while it spins.
    done = record(tmp_path, HARM, "spinning_worker", flags=flags, status=128 + signal.SIGTERM, timeout=100)
    assert done.stdout == "the worker spins\n"


def test_secrets_in_an_exception_are_not_stored(tmp_path):
    arguments = ["--token", "from-a-flag", "--db-password=after-equals", "--tokenizer", "wordpiece"]
    record(tmp_path, HARM, "failed_upload", *arguments, env={"HUB_API_KEY": "from-the-environment"}, status=1)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.sdp"))
    assert b"wordpiece" in stored
    assert not [secret for secret in (b"from-a-flag", b"after-equals", b"from-the-environment") if secret in stored]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("GET https://me:hunter2@host/x failed", "GET https://[redacted]@host/x failed"),
        ("https://host/x?X-Amz-Signature=abc123&part=2", "https://host/x?X-Amz-Signature=[redacted]&part=2"),
        ("Authorization: Bearer abcdefgh.12345", "Authorization: Bearer [redacted]"),
        ("bad token hf_" + "aB3" * 11, "bad token hf_[redacted]"),
        ("train.py:7 in hf_load_checkpoint_from_the_hub", "train.py:7 in hf_load_checkpoint_from_the_hub"),
    ],
)
def test_secrets_of_well_known_forms_are_found_in_any_text(text, kept):
    assert redacted({"stack": [text]}) == {"stack": [kept]}
