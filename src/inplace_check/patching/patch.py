"""Applies a candidate to live objects. Replays and Apply share it, so what was verified is what is applied."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

import torch

from inplace_check.facts import Candidate, Setting
from inplace_check.patching import stale
from inplace_check.patching.changes import Change, changes_of
from inplace_check.patching.functions import Swap, is_file, new_defaults, new_statements, swaps_for
from inplace_check.patching.scripts import rescripted
from inplace_check.replay.compiling import compile_in, compiled
from inplace_check.replay.overrides import Overrides
from inplace_check.replay.reachable import Reachable
from inplace_check.sources.text import Source

_ABSENT = object()


class Patch:
    """`rerun` holds the edited cells whose edit takes effect only when they are run again."""

    def __init__(self, rerun: tuple[Source, ...], undo: contextlib.ExitStack) -> None:
        self.rerun = rerun
        self._undo = undo

    def revert(self) -> None:
        """Puts the live code and settings back. Cleared graphs and gradients stay cleared."""
        self._undo.close()


def apply(candidate: Candidate, namespace: dict[str, Any], born_after: int) -> Patch:
    """Changes live objects only, and all or none of them. It writes no file and no cell."""
    objects = Reachable(namespace)
    rerun = tuple(
        source
        for source in candidate.sources
        if source.origin.kind == "cell" and needs_running(source, candidate.settings, objects)
    )
    with contextlib.ExitStack() as undo:
        # From now on the edited text is what the user has, and the start of any later edit.
        edits = [(source.original, replace(source, edited_from=None)) for source in candidate.sources]
        scripts = rescripted(_patch(edits, candidate.settings, objects, undo), objects)
        objects.substitute({id(old): new for old, new in scripts})
        if scripts:
            undo.callback(lambda: Reachable(namespace).substitute({id(new): old for old, new in scripts}))
        stale.clear(objects, born_after)
        return Patch(rerun, undo.pop_all())


@contextlib.contextmanager
def patched(candidate: Candidate, objects: Reachable, *, rescript: bool) -> Iterator[None]:
    """For a replay, whose sandbox puts back what is rebound here."""
    with contextlib.ExitStack() as undo:
        swaps = _patch([(source.original, source) for source in candidate.sources], candidate.settings, objects, undo)
        if rescript:
            objects.substitute({id(old): new for old, new in rescripted(swaps, objects)})
        _import_edited(candidate, undo)
        yield


def needs_running(source: Source, settings: tuple[Setting, ...], objects: Reachable) -> bool:
    """Whether part of the edit reaches no live object until the text runs from its top."""
    changes = changes_of(source, settings)
    swaps = [swap for swap in swaps_for(source.original, source, objects) if swap.is_edited]
    scripted = {getattr(module, "original_name", None) for module in objects.of_type(torch.jit.ScriptModule)}
    return any(change.is_top_level or _builds_at_top_level(change) for change in changes) or any(
        not swap.is_possible or swap.new.co_qualname.partition(".")[0] in scripted for swap in swaps
    )


def _builds_at_top_level(change: Change) -> bool:
    assert change.source.tree is not None
    statements = [node for node in change.source.tree.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]
    nodes = (node for statement in statements for node in ast.walk(statement))
    return any(isinstance(node, ast.Name) and node.id == change.builds for node in nodes)


def _patch(
    edits: list[tuple[Source, Source]], settings: tuple[Setting, ...], objects: Reachable, undo: contextlib.ExitStack
) -> list[Swap]:
    done = []
    for original, edited in edits:
        for table in _globals_of(original, objects):
            _define(edited, new_statements(original, edited), table, undo)
        for swap in swaps_for(original, edited, objects):
            if swap.is_possible:
                defaults, keyword_defaults = new_defaults(swap, original, edited)
                _set(swap.function, "__code__", swap.new, undo)
                _set(swap.function, "__defaults__", defaults, undo)
                _set(swap.function, "__kwdefaults__", keyword_defaults, undo)
                done.append(swap)
    for setting in settings:
        _set(setting.target, setting.attribute, setting.value, undo)
    return done


def _set(target: Any, attribute: str, value: Any, undo: contextlib.ExitStack) -> None:
    before = getattr(target, attribute, _ABSENT)
    setattr(target, attribute, value)
    if before is _ABSENT:
        undo.callback(delattr, target, attribute)
    else:
        undo.callback(setattr, target, attribute, before)


def _globals_of(source: Source, objects: Reachable) -> list[dict[str, Any]]:
    if source.origin.kind == "cell":
        return [objects.namespace]
    return [vars(module) for module in objects.modules.values() if is_file(source, module.__file__)]


def _define(source: Source, statements: ast.Module, table: dict[str, Any], undo: contextlib.ExitStack) -> None:
    if statements.body:
        defined: dict[str, Any] = {}
        exec(compile_in(source, statements), table, defined)
        for name in defined.keys() - table.keys():
            table[name] = defined[name]
            undo.callback(table.pop, name, None)


def _import_edited(candidate: Candidate, undo: contextlib.ExitStack) -> None:
    """A file that the replay imports or reloads must give its edited text, which is not on disk."""

    def get_code(original: Any, loader: SourceFileLoader, name: str) -> CodeType | None:
        edited = next((source for source in candidate.sources if is_file(source, loader.path)), None)
        return compiled(edited) if edited else original(loader, name)

    if any(source.origin.kind == "file" for source in candidate.sources):
        overrides = Overrides(undo)
        overrides.replace(SourceFileLoader, "get_code", get_code)
        overrides.active = True
