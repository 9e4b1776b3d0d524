"""Stacks, of other threads too, cut down to the lines that the user wrote, and the loops that they stand in."""

from __future__ import annotations

import enum
import functools
import gc
import linecache
import math
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_COMMANDS = sysconfig.get_path("scripts") + os.sep
_COLLECTS_IN_ALLOCATIONS = sys.version_info[:2] == (3, 11)
# Code that a program wrote. "<string>" is a dataclass's method, or the line with which multiprocessing spawns.
_GENERATED = ("<string>", "<eval_with_key>", os.sep + "torchinductor_", "__autograph_generated_file")
_collector_held = threading.Lock()
# A child that was forked meanwhile would have the lock held, and its collector off, for good.
os.register_at_fork(
    before=_collector_held.acquire, after_in_parent=_collector_held.release, after_in_child=_collector_held.release
)
_LOOP = re.compile(r"(for|while)\b")
_PAUSE_NAMES = {
    "validation": re.compile(r"(^|[_\W])(eval|evaluate|evaluation|val|valid|validate|validation)($|[_\W])", re.I),
    "checkpoint": re.compile(r"(^|[_\W])(save|checkpoint|ckpt|snapshot)($|[_\W])", re.I),
}


class Call(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def calls_of(frame: FrameType | None) -> list[Call]:
    """Outermost first, from the script or the notebook's cell inwards."""
    calls = []
    for found, line in traceback.walk_stack(frame) if frame is not None else ():
        calls.append(Call(found.f_code.co_filename, line or 0, found.f_code.co_name))
        if found.f_code.co_name == "<module>" and found.f_globals.get("__name__") == "__main__":
            break
    return calls[::-1]


class Block(NamedTuple):
    line: int
    text: str


@functools.lru_cache(maxsize=4096)
def blocks_around(file: str, line: int) -> tuple[Block, ...]:
    """The statements that a line stands in, itself included, out to its function.

    It goes by indentation, because parsing on a second thread can break a parse on the first in Python 3.11.
    """
    blocks = []
    lines = linecache.getlines(file)[:line]
    depth = math.inf
    for index in reversed(range(len(lines))):
        text = lines[index].lstrip()
        indent = len(lines[index]) - len(text)
        if not text or text[0] in "#)]}" or indent >= depth:
            continue
        depth = indent
        blocks.append(Block(index + 1, text))
        if not indent or text.startswith("def "):
            break
    return tuple(blocks)


def loops_around(calls: Iterable[Call]) -> set[tuple[str, int]]:
    """The file and first line of each loop that the calls stand in."""
    blocks = ((call.file, block) for call in calls for block in blocks_around(call.file, call.line))
    return {(file, block.line) for file, block in blocks if _LOOP.match(block.text)}


def pause_named(names: Iterable[str]) -> str | None:
    """The kind of pause that the name of a function or span gives away, such as `evaluate` or `save_model`."""
    return next((kind for name in names for kind, pattern in _PAUSE_NAMES.items() if pattern.search(name)), None)


def current_frames() -> dict[int, FrameType]:
    """Each other thread's innermost frame, safe to walk outwards from.

    Python 3.11 makes a frame's object when it is first asked for. If that starts a collection, the frame's thread can
    run on meanwhile, and the process is left with a freed frame or a deadlock (CPython issue 106883).
    """
    with _collector_held:
        hold = _COLLECTS_IN_ALLOCATIONS and gc.isenabled()
        if hold:
            gc.disable()
        try:
            frames = sys._current_frames()
            # This frame would close a cycle, which would keep the trainer's frames and tensors until a collection.
            del frames[threading.get_ident()]
            for frame in frames.values():
                outer = frame.f_back if hold else None
                while outer is not None:
                    outer = outer.f_back
            return frames
        finally:
            if hold:
                gc.enable()


class Origin(enum.Enum):
    USER = enum.auto()
    PACKAGE = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    RECORDER = enum.auto()


@functools.lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    if file.startswith(_OURS):
        return Origin.RECORDER
    if "-packages" + os.sep in file or any(sign in file for sign in _GENERATED):
        return Origin.PACKAGE
    if file.startswith(_COMMANDS) and not file.endswith(".py"):  # the stub that pip writes for a package's command
        return Origin.PACKAGE
    if file.startswith(_STANDARD_LIBRARY):
        return Origin.STANDARD_LIBRARY
    return Origin.USER


def user_location(frame: FrameType) -> str | None:
    """`file:line` of the user's innermost frame."""
    own = [call for call in calls_of(frame) if origin_of(call.file) is Origin.USER]
    return f"{own[-1].file}:{own[-1].line}" if own else None


def user_stack(calls: list[Call], most: int = 6) -> list[str]:
    """`file:line in function`, innermost first. Libraries' frames are given only if there are no others."""
    calls = [call for call in reversed(calls) if origin_of(call.file) is not Origin.RECORDER]
    own = [call for call in calls if origin_of(call.file) is Origin.USER]
    return [str(call) for call in (own or calls)[:most]]


def failure_stack(calls: list[Call], most: int = 8) -> list[str]:
    """Innermost first: where an exception was raised, and then the user's own frames."""
    calls = [call for call in reversed(calls) if origin_of(call.file) is not Origin.RECORDER]
    own = [call for call in calls[1:] if origin_of(call.file) is Origin.USER]
    return [str(call) for call in calls[:1] + own][:most]
