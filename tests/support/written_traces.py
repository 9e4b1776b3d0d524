"""Traces written from chosen times, for what would take days or several hosts to record."""

import math

from sdp_core.trace import codec, schema

START_NS = 1_700_000_000 * 10**9


class Trace:
    """Times are seconds since the job began. `ahead_s` sets its host's clock wrong."""

    def __init__(self, folder, role="trainer", node="a", pid=1, start=0.0, ahead_s=0, **facts):
        self.path, self.steps_written, self.time = folder / node / f"{role}-{pid}.sdp", 0, start
        self.path.parent.mkdir(parents=True, exist_ok=True)
        header = {"role": role, "node": node, "host": node, "release": "0", "monotonic_ns": _ns(start)}
        header["wall_ns"] = START_NS + _ns(start + ahead_s)
        header["process"] = {"pid": pid, "pid_space": "elsewhere", "started": 0}
        header["tables"] = [table.describe() for table in schema.TRAINER_TABLES if role == "trainer"]
        self.path.write_bytes(codec.encode_start(header))
        self.note("facts", start, **facts)

    def note(self, kind, at, **fields):
        self._append(codec.encode_note({"kind": kind, "time_ns": _ns(at), **fields}))
        return self

    def steps(self, count, work=0.1, input=0.0, wait=0.0, checkpoint=0.0, other=0.0, **columns):
        rows = []
        for _ in range(count):
            step_s = work + input + wait + checkpoint + other
            values = {"step": self.steps_written, "start_ns": _ns(self.time), "step_s": step_s, "input_s": input}
            values |= {"forward_s": work / 2, "backward_s": work / 2, "last_backward_s": work / 2, "syncs": 1}
            values |= {"gradient_wait_s": wait, "checkpoint_s": checkpoint, "backwards": 1, "samples": 8}
            values |= dict.fromkeys(("load_s", "load_cpu_s", "read_bytes", "tokens", "batch_elements"), math.nan)
            values |= {"batches": 1, "forwards": 1} | columns
            rows.append(schema.STEPS.pack(*(values.get(name, 0) for name, _ in schema.STEPS.fields)))
            if checkpoint:
                row = schema.CHECKPOINTS.pack(self.steps_written, _ns(self.time), checkpoint, math.nan)
                self._append(codec.encode_frame(schema.CHECKPOINTS.number, row))
            self.steps_written, self.time = self.steps_written + 1, self.time + step_s
        self._append(codec.encode_frame(schema.STEPS.number, b"".join(rows)))
        return self

    def halt(self, lasting, collective=None, **fields):
        position = {"step": self.steps_written, "backwards": 1, "launched": 0, "last_launched": "all_reduce"}
        position |= {"passes_ended": 0, "pass_batches": 5, "out_of_batches": False, "loops_left": 0, "in_loop": True}
        state = {"phase": "other", "pause": None, "longest_pause_s": 0, "span": [], "stack": ["train.py:7 in main"]}
        self.note("halt", self.time + 2, idle_s=2, collective=collective, **position | state | fields)
        return self.note("heartbeat", self.time + lasting)

    def _append(self, data):
        with self.path.open("ab") as file:
            file.write(data)


def trainers(folder, size, first_pid=1, nodes="a", **options):
    """Ranks dealt over nodes, with one letter for each."""
    return [
        Trace(
            folder, node=nodes[rank * len(nodes) // size], pid=first_pid + rank, rank=rank, world_size=size, **options
        )
        for rank in range(size)
    ]


def _ns(seconds):
    return round(seconds * 1e9)


def fail(trace, kind, message, stack=()):
    trace.note("exception", trace.time, type=kind, message=message, stack=stack).note("close", trace.time, failed=True)
