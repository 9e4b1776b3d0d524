"""The tables of a trace. Each file repeats its tables in its header, so readers select fields by name."""

from __future__ import annotations

import struct
from typing import Any

OPERATIONS = (
    "other",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "all_to_all",
    "gather",
    "scatter",
    "barrier",
    "send",
    "recv",
)
PHASES = (
    "other",
    "input",
    "forward",
    "backward",
    "gradient_wait",
    "collective_wait",
    "optimizer",
    "checkpoint",
    "gc",
    "validation",
    "validation_input",
    "inferred",  # next to the model on the way to backward: forward and the loss, unless samples show otherwise
    "compilation",
    "idle",  # between a notebook's cells
)
# At a stack sample: the device has nothing queued, has come to the host's phase, or is still in an earlier one.
DEVICE_STATES = ("unknown", "idle", "working", "behind")
DTYPES = ("other", "float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool")
ALGORITHMS = ("unknown", "shared_memory", "sharded", "ring", "gloo")  # the engine's
ACTION_KINDS = ("work", "launch", "wait")
TASKS = ("", "forward", "backward", "backward_input", "backward_weight")  # of a pipeline's stage


class Table:
    """Fixed-width little-endian rows. Each field is written `name:code`, with a `struct` type code."""

    def __init__(self, number: int, name: str, fields: str, **labels: tuple[str, ...]) -> None:
        self.number = number
        self.name = name
        self.fields = [field.split(":") for field in fields.split()]
        self.labels = labels
        self.pack = struct.Struct("<" + "".join(code for _, code in self.fields)).pack

    def describe(self) -> dict[str, Any]:
        return {"number": self.number, "name": self.name, "fields": self.fields, "labels": self.labels}


# In every table, a float that was not measured is NaN, and `*_ns` is the process's monotonic clock.
STEPS = Table(
    1,
    "steps",
    """step:I epoch:i start_ns:q step_s:f validation_s:f
    input_s:f forward_s:f backward_s:f gradient_wait_s:f collective_wait_s:f optimizer_s:f checkpoint_s:f gc_s:f
    last_backward_s:f after_backward_s:f before_wait_s:f cpu_s:f preempted_s:f
    load_s:f load_cpu_s:f read_bytes:f samples:f batch_elements:f tokens:f backwards:H syncs:H
    validation_input_s:f inferred_s:f compile_s:f idle_s:f load_queued_s:f batches:H forwards:H
    untimed_waits:B host_timed:B""",
)
COLLECTIVES = Table(
    2,
    "collectives",
    """step:I sequence:I group:I group_size:I operation:B dtype:B bucket:h in_backward:B
    bytes:q start_ns:q duration_s:f algorithm:B queued_s:f peers_s:f local_s:f exchange_s:f
    copy_out_s:f copy_back_s:f stack:H number:H peer:i tag:i""",
    algorithm=ALGORITHMS,
    operation=OPERATIONS,
    dtype=DTYPES,
)
CHECKPOINTS = Table(3, "checkpoints", "step:I start_ns:q duration_s:f bytes:d")
MARKS = Table(4, "marks", "step:I name:H start_ns:q duration_s:f")  # `name` indexes the fact `span_names`
# Stack samples, summed within a step. `stack`, here and in COLLECTIVES, is the number of a `stack` note, or 0.
LINES = Table(
    5,
    "lines",
    "step:I stack:H phase:B in_model:B device:B samples:I seconds:f watched_s:f cpu_s:f queued_s:f",
    phase=PHASES,
    device=DEVICE_STATES,
)
# Counters of a GPU's allocator, at the end of some steps and at exit.
GPU_MEMORY = Table(
    9,
    "gpu_memory",
    """step:I time_ns:q at_exit:B
    allocated_bytes:d peak_allocated_bytes:d reserved_bytes:d peak_reserved_bytes:d retries:d""",
)
# A sample of the batches of tokens. A row stands for so many `batches`. `trimmed` is up to the batch's longest row.
PADDING = Table(16, "padding", "step:I batches:I positions:f trimmed:f tokens:f")
# What a rank did in a sampled step, in order, unless the job is plain data-parallel. `number` is a collective's.
ACTIONS = Table(
    20,
    "actions",
    "step:I start_ns:q duration_s:f kind:B phase:B number:h task:B stage:h microbatch:h",
    kind=ACTION_KINDS,
    phase=PHASES,
    task=TASKS,
)

# System samples. A `device` field says which core, GPU or process a row is about.
HOST = Table(
    10,
    "host",
    """time_ns:q cpu_percent:f iowait_percent:f memory_used_bytes:f memory_limit_bytes:f
    disk_read_bytes_s:f lustre_read_bytes_s:f nfs_read_bytes_s:f
    network_rx_bytes_s:f network_tx_bytes_s:f rdma_rx_bytes_s:f rdma_tx_bytes_s:f
    shm_used_bytes:f shm_total_bytes:f quota_cores:f throttled_percent:f monitor_cores:f""",
)
CORES = Table(11, "cores", "time_ns:q device:H core_percent:B core_iowait_percent:B")
TRAINERS = Table(
    12,
    "trainers",
    """time_ns:q device:I trainer_cores:f loader_cores:f trainer_rss_bytes:f loader_rss_bytes:f read_bytes_s:f
    trainer_anonymous_bytes:f loader_anonymous_bytes:f loader_private_bytes:f open_files:f open_files_limit:f
    loader_kernel_cores:f""",
)
GPUS = Table(
    13,
    "gpus",
    """time_ns:q device:H gpu_percent:f gpu_memory_activity_percent:f gpu_memory_used_bytes:f
    gpu_memory_total_bytes:f gpu_clock_mhz:f gpu_power_w:f gpu_temperature_c:f gpu_throttle_reasons:f""",
)

TRAINER_TABLES = (STEPS, COLLECTIVES, CHECKPOINTS, MARKS, LINES, GPU_MEMORY, PADDING, ACTIONS)
MONITOR_TABLES = (HOST, CORES, TRAINERS, GPUS)
