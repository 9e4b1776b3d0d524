"""What a profiler's trace shows inside the compute of one rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

KIND_LABELS = {
    "other": "other",
    "matrix": "matrix products",
    "attention": "attention",
    "convolution": "convolutions",
    "recurrent": "recurrent layers",
    "elementwise": "element-wise",
    "reduction": "norms, softmax and sums",
    "copy": "copies",
    "optimizer": "optimizer",
    "compiled": "compiled kernels",
    "transfer": "transfers",  # a GPU's copies that are no kernels
}
KINDS = tuple(KIND_LABELS)
ARITHMETIC_KINDS = ("matrix", "attention", "convolution", "recurrent")
PHASES = ("other", "forward", "backward", "optimizer")

Shapes = tuple[tuple[int, ...], ...]
_SHOWN_SHAPES = 3


def shapes_text(shapes: Shapes) -> str:
    """As `256x64 64x3072`."""
    return " ".join("x".join(map(str, shape)) for shape in shapes[:_SHOWN_SHAPES])


@dataclass(frozen=True)
class Synchronisation:
    """The host's waits for the GPU at one place. Figures are for a step."""

    operator: str
    module: str
    location: str | None  # only a trace with stacks has it
    calls: float
    idle_s: float  # of the GPU, until the next kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorProfile:
    """One trace file. `columns` has a row for each operator with the same inputs, module and phase:

    name, shapes, dtype, kind, phase, module: text, and "" or () where unknown
    in_steps:     it ran within `steps`. The figures below are sums over all of those, or over the rest of the file.
    calls, time_s: its own time without its children's; on a GPU, that of the kernels that it launched
    least_s:      that time if every call were as quick as the quickest with the same inputs
    flops:        0 for a kind that is not counted, and NaN for arithmetic that could not be
    bytes:        the least that it reads and writes, or NaN
    recomputed:   by activation checkpointing
    on_scores:    it makes or uses the score matrix of attention that is not fused
    fusable_s, fusable_calls: what fusing a chain of element-wise operators into its longest would remove
    """

    columns: Mapping[str, Any]
    steps: tuple[int, ...]
    backwards: int  # passes, in all of those steps
    on_gpu: bool
    lacks_kernels: bool  # the profiler lost many of their records
    has_shapes: bool
    is_compiled: bool
    optimizer: str | None = None  # its class
    synchronisations: tuple[Synchronisation, ...] = ()
    has_patterns: bool = True  # its reader looks for element-wise chains and for synchronisations
    is_capture: bool = False  # the recorder took it, so `steps` are the recording's numbers
    rank: int = 0
    source: str = ""
    start_ns: int = 0
