"""Times torch.compile's compilations, and notes why each recompilation was needed. Both sources are private API."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from sdp_core.recording.imports import when_imported
from sdp_core.recording.recorder import Recorder
from sdp_core.recording.timeline import COMPILATION

_MOST_NOTES = 200
_LONGEST_REASON = 160
_GRAPH_NUMBER = re.compile(r"^[\d/]+: ")
# A failed guard quotes the value that it expected and the user's source.
_QUOTED_VALUE = re.compile(r"(==|!=| is ) ?(?!None\b)[^=].*")


class CompileHooks:
    def __init__(self, recorder: Recorder) -> None:
        self.before_compiling: list[Callable[[], None]] = []
        self._recorder = recorder
        self._handler: Any = None
        self._phase_before: int | None = None
        self._noted: set[tuple[Any, ...]] = set()
        self._notes = 0
        self._on_start = recorder.patches.guarded(self._start)
        self._on_end = recorder.patches.guarded(self._end)
        recorder.patches.on_undo(when_imported("torch._dynamo", self._listen))
        recorder.patches.on_undo(self._stop_listening)
        # When torch gives up at its limit it calls no callback, so its records are also read now and then.
        recorder.on_audit.append(lambda _: self._note_new())
        recorder.before_close.append(self._note_new)

    def _listen(self, dynamo: Any) -> None:
        # Dynamo would trace into the hooks, warn about their clocks and bake their state into graphs.
        dynamo.trace_rules.add("sdp_core")
        self._handler = dynamo.callback_handler
        self._noted.update(self._records())  # they are older than the recording
        self._register()
        # torch._dynamo.reset() forgets all callbacks.
        self._recorder.patches.observe(type(self._handler), "clear", lambda _: True, lambda *_: self._register())

    def _register(self) -> None:
        if self._handler is not None and self._on_start not in self._handler.start_callbacks:
            self._handler.register_start_callback(self._on_start)
            self._handler.register_end_callback(self._on_end)

    def _stop_listening(self) -> None:
        if self._handler is not None and self._on_start in self._handler.start_callbacks:
            self._handler.remove_start_callback(self._on_start)
            self._handler.remove_end_callback(self._on_end)

    def _start(self, *_details: Any) -> None:
        recorder = self._recorder
        for callback in self.before_compiling:
            callback()
        # On a GPU, backward is compiled on autograd's own thread while the training thread sleeps.
        if recorder.thread == get_ident() or recorder.in_backward:
            self._phase_before = recorder.timeline.switch(COMPILATION)

    def _end(self, *_details: Any) -> None:
        recorder = self._recorder
        if self._phase_before is not None:
            recorder.timeline.switch(self._phase_before)
            self._phase_before = None
        # torch writes its record after this callback.
        if self._notes < _MOST_NOTES and self._note_new not in recorder.before_this_step_ends:
            recorder.before_this_step_ends.append(self._note_new)

    def _records(self) -> dict[tuple[Any, ...], dict[str, Any]]:
        """torch keeps only its latest."""
        records = [vars(record) for record in sys.modules["torch._dynamo.utils"].get_compilation_metrics()]
        return {(one.get("compile_id"), one.get("start_time_us", one.get("start_time"))): one for one in records}

    def _note_new(self) -> None:
        if self._handler is None or self._notes >= _MOST_NOTES:
            return
        for key, fields in self._records().items():
            if key in self._noted or fields.get("is_forward") is False or fields.get("is_runtime"):
                continue
            self._noted.add(key)
            self._notes += 1
            file = fields.get("co_filename")
            self._recorder.note(
                "compilation",
                step=self._recorder.step.number,
                function=fields.get("co_name"),
                location=file and f"{file}:{fields.get('co_firstlineno')}",
                reason=trimmed_reason(_failed_guard(fields)),
                gave_up="Limit" in f"{fields.get('fail_type')}{fields.get('fail_reason')}".title(),
            )


def _failed_guard(fields: dict[str, Any]) -> str:
    """Empty for a first compilation. Older releases of torch keep the reasons apart from their records."""
    if "recompile_reason" in fields:
        return fields["recompile_reason"] or ""
    if not fields.get("cache_size"):
        return ""
    function = fields["co_name"], fields["co_filename"], fields["co_firstlineno"]
    for code, failures in list(sys.modules["torch._dynamo.utils"].guard_failures.items()):
        if (code.co_name, code.co_filename, code.co_firstlineno) == function:
            # A recompilation adds one for each compiled version, beginning with the one last used.
            return str(failures[-fields["accumulated_cache_size"] :][0])
    return ""


def trimmed_reason(reason: str) -> str | None:
    first_line = reason.strip().partition("\n")[0].partition("#")[0].strip()
    return _QUOTED_VALUE.sub(r"\1 ...", _GRAPH_NUMBER.sub("", first_line))[:_LONGEST_REASON] or None
