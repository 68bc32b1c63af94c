"""Read-only looks at the user's objects: which expression is which module, optimizer or tensor."""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from inplace_check.facts import Conflict
from inplace_check.rewrites import syntax, variables
from inplace_check.sources.text import Source

_SEARCH_DEPTH = 3
_SEARCH_WIDTH = 64


class Live:
    """`value` gives None for what cannot be told without running code."""

    def __init__(self, namespace: Mapping[str, Any], conflicts: Sequence[Conflict]) -> None:
        self._namespace = namespace
        self._conflicts = conflicts
        self._file_globals: dict[Source, Mapping[str, Any]] = {}

    def value(self, node: ast.AST | None, depth: int = 0) -> Any:
        if depth > 20:
            return None
        if isinstance(node, ast.Name):
            return self._named(node, depth + 1)
        if isinstance(node, ast.Attribute):
            return _attribute(self.value(node.value, depth + 1), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            return dict(_items(self.value(node.value, depth + 1))).get(node.slice.value)
        return None

    def spelled(self, code: str, near: ast.AST) -> Any:
        """The value of `code` as the function round `near` would see it."""
        node = ast.parse(code, mode="eval").body
        for part in syntax.walk(node):
            vars(ast.copy_location(part, near))["_parent"] = near
        return self.value(node)

    def _named(self, name: ast.Name, depth: int) -> Any:
        scope: ast.AST = syntax.scope_of(name)
        while not isinstance(scope, ast.Module):
            if name.id in syntax.parameters(scope):
                return self._argument(scope, name.id, depth)
            if variables.is_local(scope, name.id):
                return self.value(variables.last_value(name), depth)
            scope = syntax.scope_of(scope)
        return self._globals(name).get(name.id)

    def _globals(self, node: ast.AST) -> Mapping[str, Any]:
        source = syntax.source_of(node)
        if source.origin.kind == "cell":
            return self._namespace
        if source not in self._file_globals:
            spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
            found = (space for space in spaces if space.get("__file__") in (source.filename, source.origin.path))
            self._file_globals[source] = next(found, self._namespace)
        return self._file_globals[source]

    @cached_property
    def _callers(self) -> dict[ast.AST, ast.Call]:
        calls = [call for conflict in self._conflicts for call in conflict.needed_at]
        calls += [save.call for conflict in self._conflicts for save in conflict.saves]
        calls += [write.call for conflict in self._conflicts for write in conflict.writes]
        pairs = (pair for call in calls for pair in itertools.pairwise(syntax.frames_of(call)))
        return {syntax.scope_of(inner): outer for inner, outer in pairs if isinstance(outer, ast.Call)}

    def _argument(self, function: Any, name: str, depth: int) -> Any:
        call, names, owner = self._callers.get(function), syntax.parameters(function), syntax.parent(function)
        if call is None:
            return None
        if isinstance(owner, ast.ClassDef):
            is_named = syntax.callee(call) == function.name
            instance = self.value(syntax.receiver(call) if is_named else call.func, depth)
            if not any(kind.__name__ == owner.name for kind in type(instance).__mro__):
                return None
            if name == names.pop(0):
                return instance
        elif syntax.callee(call) != function.name:
            return None
        if given := syntax.keyword(call, name):
            return self.value(given.value, depth)
        return self.value(dict(zip(names, call.args, strict=False)).get(name), depth)

    def torch_name(self, near: ast.AST) -> str | None:
        """What the code round a node calls the `torch` package."""
        top, scope = syntax.module_of(near), syntax.scope_of(near)
        for statement in (*syntax.find(scope, ast.Import), *syntax.find(top, ast.Import)):
            for alias in statement.names if syntax.parent(statement) in (scope, top) else ():
                if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                    return alias.asname or "torch"
        if syntax.source_of(near).origin.kind != "cell":
            return None
        names = [name for name, value in self._namespace.items() if value is torch and not name.startswith("_")]
        return "torch" if "torch" in names else next(iter(names), None)

    def parameters_used(self, node: ast.AST) -> set[int]:
        """The identities of the trainable tensors in the modules and variables that the code names."""
        found: set[int] = set()
        for part in syntax.walk(node):
            if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and not _is_rebound(part):
                above = syntax.parent(part)
                is_path = isinstance(above, ast.Attribute | ast.Subscript) and self.value(above) is not None
                found |= set() if is_path else parameters_of(self.value(part))
        return found

    def names_in_reach(self, near: ast.AST) -> Iterator[tuple[str, Any]]:
        """Variables that the code round a node can use, and their attributes."""
        scope = syntax.scope_of(near)
        plain = (int, float, str, torch.Tensor)
        outer = [name for name, value in self._globals(near).items() if name[:1] != "_" and type(value) not in plain]
        names = [*syntax.parameters(scope), *outer] if isinstance(scope, syntax.Function) else outer
        values = [(name, self.spelled(name, near)) for name in names if name.isidentifier()]
        yield from values
        for name, value in values:
            yield from ((name + step, part) for step, part in _parts(value))

    def is_optimized(self, tensor: Any) -> bool:
        optimizers = (v for v in self._namespace.values() if issubclass(type(v), torch.optim.Optimizer))
        return any(id(tensor) in parameters_of(optimizer) for optimizer in optimizers)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module that the user's variables lead to."""
        found: dict[int, nn.Module] = {}
        level = [value for name, value in self._namespace.items() if not name.startswith("_")]
        for _ in range(_SEARCH_DEPTH):
            for value in level:
                if issubclass(type(value), nn.Module) and id(value) not in found:
                    found |= {id(module): module for module in value.modules()}
            level = [part for value in level if id(value) not in found for _, part in _parts(value)]
        return list(found.values())


def parameters_of(value: Any) -> set[int]:
    """The identities of the trainable tensors in a module, an optimizer, a list or a tensor."""
    return {id(tensor) for tensor in tensors_of(value) if tensor.requires_grad and tensor.is_leaf}


def tensors_of(value: Any) -> list[torch.Tensor]:
    if issubclass(type(value), nn.Module):
        return list(value.parameters())
    if issubclass(type(value), torch.optim.Optimizer):
        return [tensor for group in value.param_groups for tensor in group["params"]]
    return [part for part in (value if type(value) in (list, tuple) else [value]) if isinstance(part, torch.Tensor)]


def path_to(module: nn.Module, root: nn.Module) -> str | None:
    """`.features[2]`: how to get from one module to another inside it."""
    dotted = next((name for name, found in root.named_modules() if found is module), None)
    if dotted is None:
        return None
    steps = (f"[{step}]" if step.isdigit() else f".{step}" for step in dotted.split(".") if step)
    return "".join(steps) if all(map(str.isidentifier, f"_{dotted.replace('.', '._')}".split("."))) else None


def _is_rebound(variable: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(variable.ctx, ast.Store) and not isinstance(syntax.parent(variable), ast.AugAssign)


def _attribute(owner: Any, name: str) -> Any:
    if owner is None or isinstance(owner, torch.Tensor):
        return None
    if issubclass(type(owner), nn.Module):
        members = (*owner.named_children(), *owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        if name in (found := dict(members)):
            return found[name]
    value = inspect.getattr_static(owner, name, None)
    return None if hasattr(type(value), "__get__") else value


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    if type(container) in (list, tuple, nn.Sequential, nn.ModuleList):
        yield from itertools.islice(enumerate(container), _SEARCH_WIDTH)
    elif type(container) in (dict, nn.ModuleDict):
        yield from itertools.islice(container.items(), _SEARCH_WIDTH)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    yield from ((f"[{key!r}]", part) for key, part in _items(value) if isinstance(key, int | str))
    if issubclass(type(value), nn.Module):
        yield from ((f".{name}", child) for name, child in value.named_children() if name.isidentifier())
    elif not issubclass(type(value), type | type(sys) | torch.Tensor) and type(value).__dictoffset__:
        own = object.__getattribute__(value, "__dict__")
        yield from ((f".{name}", part) for name, part in own.items() if not str(name).startswith("_"))
