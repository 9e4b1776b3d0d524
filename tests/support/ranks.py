"""Real rank processes on the engine, which run the functions that a test sends them."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle

# Forked from a server that has imported torch, a rank starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.jobs.quick_start", "torch.distributed.fsdp", "pytest", "hypothesis"])
PATIENCE_S = 120


class Ranks:
    def __init__(self, nodes, timeout_s=PATIENCE_S, env=None, before=None, join=None):
        """`nodes` gives each rank's node, as in "0011". `before(rank)` runs before the group is made.

        `join` makes another kind of group than the engine's.
        """
        self.size = len(nodes)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank, node in enumerate(nodes):
            ours, theirs = _CONTEXT.Pipe()
            self._pipes.append(ours)
            self.processes.append(_CONTEXT.Process(target=_serve, args=(theirs,), daemon=True))
            self.processes[-1].start()
            theirs.close()
            variables = os.environ | {"GROUP_RANK": node} | (env or {})
            store = Path(self._folder.name, "store")
            self.start(rank, join or _join, store, rank, self.size, timeout_s, variables, before)
        try:
            self.results()
        except BaseException:
            self.close()
            raise

    def start(self, rank, function, *arguments):
        self._pipes[rank].send_bytes(cloudpickle.dumps((function, arguments)))

    def result(self, rank):
        return self.results([rank])[0]

    def results(self, ranks=None):
        answers = {}
        for rank in range(self.size) if ranks is None else ranks:
            answered = self._pipes[rank].poll(PATIENCE_S)
            answers[rank] = cloudpickle.loads(self._pipes[rank].recv_bytes()) if answered else ("it hangs", None)
        if failures := [f"rank {rank} failed: {failure}" for rank, (failure, _) in answers.items() if failure]:
            raise AssertionError("\n".join(failures))
        return [value for _, value in answers.values()]

    def run(self, function, *arguments, ranks=None):
        """Call `function(rank, *arguments)` on every rank, or on some, and return what each returned."""
        for rank in range(self.size) if ranks is None else ranks:
            self.start(rank, function, rank, *arguments)
        return self.results(ranks)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve(pipe):
    while True:
        function, arguments = cloudpickle.loads(pipe.recv_bytes())
        try:
            answer = None, function(*arguments)
        except BaseException:
            answer = traceback.format_exc(), None
        pipe.send_bytes(cloudpickle.dumps(answer))


def _join(store, rank, size, timeout_s, variables, before):
    os.environ.update(variables)
    import torch.distributed as dist

    import sdp_core.torch_smddp  # noqa: F401

    if before is not None:
        before(rank)
    dist.init_process_group("smddp", store.as_uri(), timedelta(seconds=PATIENCE_S), size, rank)
    dist.group.WORLD.set_timeout(timedelta(seconds=timeout_s))
