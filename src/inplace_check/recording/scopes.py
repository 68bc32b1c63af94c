"""How the user's variables spell a tensor. Looks things up, and never calls the user's code."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from inplace_check.recording import memory, pins
from inplace_check.recording.events import Sighting
from inplace_check.recording.places import user_frames
from inplace_check.sources import registry, syntax
from inplace_check.sources.text import Span

_OBJECT_LIMIT = 20_000
_ITEM_LIMIT = 200
_DEPTH_LIMIT = 8
_SHELL_NAMES = frozenset({"In", "Out", "exit", "quit", "get_ipython"})


def named_values(scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The variables and what they lead to, shortest names first."""
    level = [(name, value) for name, value in scope.items() if name[0] not in "_." and name not in _SHELL_NAMES]
    seen: set[int] = set()
    for _ in range(_DEPTH_LIMIT):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen and len(seen) < _OBJECT_LIMIT:
                seen.add(id(value))
                yield name, value
                deeper += _parts(name, value)
        level = deeper


def note_names(names: MutableMapping[Any, str], frame: FrameType) -> None:
    """Add the name of each module, optimizer and leaf tensor, preferring the outermost frame's."""
    for scope in reversed(user_frames(frame)):
        for name, value in itertools.chain(named_values(scope.f_locals), named_values(scope.f_globals)):
            is_leaf = issubclass(type(value), Tensor) and pins.node_of(value) is None
            if is_leaf or issubclass(type(value), torch.nn.Module | torch.optim.Optimizer):
                names.setdefault(value, name)


def _parts(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _ITEM_LIMIT)
        return [(f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    if issubclass(kind, tuple | list):
        return [(f"{name}[{index}]", item) for index, item in enumerate(itertools.islice(value, _ITEM_LIMIT))]
    if issubclass(kind, Tensor | ModuleType | type | FunctionType | torch.optim.Optimizer):
        return ()
    return [
        (f"{name}[{key}]" if key.isdigit() else f"{name}.{key}", item)
        for key, item in _attributes(value).items()
        if isinstance(key, str) and key[:1] != "_"
    ]


def _is_module(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if _is_module(value):
        return {**own.get("_modules", {}), **own.get("_parameters", {}), **own.get("_buffers", {}), **own}
    return own


def look_up(node: ast.AST, frame: FrameType) -> Any:
    """The value of a name, attribute or container item, or None."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value=inner, attr=attribute):
            owner = look_up(inner, frame)
            if isinstance(owner, Tensor):
                return owner.grad if attribute == "grad" and (owner.retains_grad or not pins.node_of(owner)) else None
            return _attributes(owner).get(attribute)
        case ast.Subscript(value=inner, slice=index):
            owner, key = look_up(inner, frame), look_up(index, frame)
            if isinstance(owner, dict) and isinstance(key, str | int):
                return dict.get(owner, key)
            if type(owner) in (list, tuple) and isinstance(key, int) and -len(owner) <= key < len(owner):
                return owner[key]
    return None


def sight(tensor: Tensor, frames: list[FrameType], *, name_base: bool) -> Sighting:
    """The expressions in the running statements that hold `tensor`'s memory, and a name for all of that memory."""
    key = memory.memory_key(tensor)

    def shares_memory(value: Any) -> bool:
        return isinstance(value, Tensor) and memory.memory_key(value) == key

    aliases = [
        (span, value)
        for frame in frames
        for node, span in _paths_at(frame.f_code, frame.f_lasti)
        if shares_memory(value := look_up(node, frame))
    ]
    base_name = None
    if name_base:
        whole = memory.geometry_of(memory.base_of(tensor))
        variables = (item for frame in frames for item in frame.f_locals.items() if item[0][0] not in "_.")
        named = itertools.chain(((span.text, value) for span, value in aliases), variables)
        base_name = next(
            (name for name, value in named if shares_memory(value) and memory.geometry_of(value) == whole), None
        )
    return Sighting(tuple(span for span, _ in aliases), base_name)


def _paths_at(code: CodeType, lasti: int) -> list[tuple[ast.expr, Span]]:
    span = registry.span_of(code, lasti)
    return _paths_in_statement(span) if span else []


@functools.lru_cache(maxsize=1024)
def _paths_in_statement(span: Span) -> list[tuple[ast.expr, Span]]:
    statement = syntax.statement_at(span)
    nodes = filter(syntax.is_path, _expressions_of(statement)) if statement else ()
    return [(node, span.source.span_of(node, span.function)) for node in nodes]


def _expressions_of(statement: ast.stmt) -> Iterator[ast.expr]:
    """Those that the statement reads or updates, without the bodies of a compound one."""
    rebound = statement.targets if isinstance(statement, ast.Assign) else []
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt):
            for node in ast.walk(child):
                is_rebound = isinstance(getattr(node, "ctx", None), ast.Store) and bool(rebound)
                if isinstance(node, ast.expr) and not is_rebound:
                    yield node


def first_alias(sighting: Sighting, frames: list[FrameType], default: Tensor) -> Tensor:
    """The tensor that the innermost running statement names first."""
    node = syntax.node_at(sighting.aliases[0]) if sighting.aliases else None
    value = look_up(node, frames[0]) if node else None
    if isinstance(value, Tensor) and memory.memory_key(value) == memory.memory_key(default):
        return value
    return default
