"""Puts a named range around each module's forward, for as long as a capture lasts.

The hooks are global. Hooks on the modules themselves would break `torch.save(model)`, stay on a copy of the model, and
take a transformer layer off its fast path.
"""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from threading import get_ident
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from sdp_core.recording.patches import Patches
from sdp_core.trace.captures import MODULE_PREFIX

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPER_PARTS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class ModuleRanges:
    def __init__(self, patches: Patches, optimized: Collection[int], on_call: Callable[[], None]) -> None:
        """`optimized` holds the ids of the parameters that are trained."""
        self._names = _ModuleNames(optimized)
        self._on_call = on_call
        self._guarded_enter = patches.guarded(self._enter)
        self._open: dict[int, list[tuple[int, Any]]] = defaultdict(list)  # by thread: each module's id and range
        self._hooks = [
            register_module_forward_pre_hook(self._before_forward),
            register_module_forward_hook(patches.guarded(self._leave), always_call=True),
        ]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        ranges = self._open[get_ident()]
        while ranges:
            ranges.pop()[1].__exit__(None, None, None)

    def _before_forward(self, module: Module, _arguments: Any) -> None:
        self._on_call()  # unguarded, because after recording has failed nothing else would end the capture
        self._guarded_enter(module)

    def _enter(self, module: Module) -> None:
        if self._hooks and not isinstance(module, _WRAPPERS):
            opened = torch.profiler.record_function(MODULE_PREFIX + self._names.of(module)).__enter__()
            self._open[get_ident()].append((id(module), opened))

    def _leave(self, module: Module, _arguments: Any, _output: Any) -> None:
        ranges = self._open[get_ident()]
        if ranges and ranges[-1][0] == id(module):
            ranges.pop()[1].__exit__(None, None, None)


class _ModuleNames:
    """The parts of the main model have their paths in it, and those of others begin with their class."""

    def __init__(self, optimized: Collection[int]) -> None:
        self._optimized = optimized
        self._by_id: dict[int, str] = {}
        self._classes: Counter[str] = Counter()
        models = sorted(_outermost_modules(), key=self._trained_elements, reverse=True)
        for place, model in enumerate(models):
            self._add(model, is_main=place == 0)
        self._has_trained_model = any(map(self._trained_elements, models))

    def of(self, module: Module) -> str:
        # The search of the heap misses what `gc.freeze()` has set aside, so such a model is named when it is called.
        if id(module) not in self._by_id and self._has_unnamed_weights(module):
            is_trained = self._trained_elements(module) > 0
            self._add(module, is_main=is_trained and not self._has_trained_model)
            self._has_trained_model |= is_trained
        return self._by_id.get(id(module)) or type(module).__name__

    def _trained_elements(self, model: Module) -> int:
        return sum(parameter.numel() for parameter in model.parameters() if id(parameter) in self._optimized)

    def _has_unnamed_weights(self, module: Module) -> bool:
        """Not so what a forward makes for one call, such as a slice of a Sequential, whose id will be used again."""
        return any(part._parameters and id(part) not in self._by_id for part in module.modules())

    def _add(self, model: Module, is_main: bool) -> None:
        title = type(model).__name__
        self._classes[title] += 1
        if self._classes[title] > 1:
            title = f"{title}#{self._classes[title]}"
        for path, module in model.named_modules(prefix="" if is_main else title):
            parts = [part for part in path.split(".") if part not in _WRAPPER_PARTS]
            self._by_id.setdefault(id(module), ".".join(parts) or title)


def _outermost_modules() -> list[Module]:
    """No hook sees a model being built, and a loop may call its parts one by one, so the heap is searched."""
    modules = [found for found in gc.get_objects() if issubclass(type(found), Module) and "_modules" in vars(found)]
    modules = [module for module in modules if not isinstance(module, _WRAPPERS)]
    parts = {id(part) for module in modules for part in module._modules.values()}
    return [module for module in modules if id(module) not in parts]
