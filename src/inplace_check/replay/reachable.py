"""Everything that the user's code can reach: from its namespace, its modules and the libraries' registries."""

from __future__ import annotations

import collections
import gc
import itertools
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from inplace_check.recording import internals
from inplace_check.replay import holders
from inplace_check.replay.holders import Holder, Kind
from inplace_check.replay.inspection import (
    attributes_of,
    collector_paused,
    grad_of,
    has_native_fields,
    is_opaque,
    tidy_path,
    users_modules,
)

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, types.CodeType, torch.Size})

_SHELL_NAMES = frozenset({"In", "Out", "_ih", "_oh", "_dh", "__builtins__"})
_REGISTRIES = ("pyro.poutine.runtime", "torch.nn.modules.module")


class Reachable:
    """A breadth-first walk. It holds every object that it finds, so their ids stay theirs."""

    def __init__(
        self, namespace: dict[str, Any], extra_roots: Iterable[Any] = (), tick: Callable[[], None] = lambda: None
    ) -> None:
        self.namespace = namespace
        self.modules = users_modules()
        self.holders: list[Holder] = []
        self._by_type: dict[type, list[Any]] = collections.defaultdict(list)
        self._parents: dict[int, tuple[Any, Any]] = {}
        self._attribute_tables: set[int] = set()
        self._queue: collections.deque[Any] = collections.deque()
        # These come last, so that a parameter's path goes through its model.
        self._optimizers: collections.deque[Any] = collections.deque()
        self._users_names = {namespace.get("__name__"), "__main__", *self.modules}
        with internals.unwatched(), collector_paused():
            for roots in (self._globals(), self._other_roots(extra_roots)):
                for root in roots:
                    self._find(root, None, None)
                while self._queue or self._optimizers:
                    self._visit((self._queue or self._optimizers).popleft())
                    tick()

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._parents

    def of_type(self, kinds: Any) -> list[Any]:
        return [value for kind, values in self._by_type.items() if issubclass(kind, kinds) for value in values]

    def by_type(self) -> Iterable[tuple[type, list[Any]]]:
        return self._by_type.items()

    def path(self, value: Any) -> str:
        """The shortest way in which the user could spell the value."""
        steps = []
        while (link := self._parents[id(value)])[0] is not None:
            parent, key = link
            if isinstance(key, str) and (id(parent) in self._attribute_tables or not isinstance(parent, dict)):
                steps.append(f".{key}")
            elif type(key) in (int, str):
                steps.append(f"[{key!r}]")
            value = parent
        return tidy_path("".join(reversed(steps)))

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Puts each replacement wherever the object with its id is held. Tuples on the way are built anew."""
        replacements = dict(replacements)
        pending, outdated = self.of_type(tuple) if replacements else [], []
        while stale := [value for value in pending if not replacements.keys().isdisjoint(map(id, value))]:
            stale_ids = set(map(id, stale))
            pending = [value for value in pending if id(value) not in stale_ids]
            replacements.update(dict.fromkeys(stale_ids, _PENDING))
            outdated += stale
        for value in outdated:
            _rebuilt(value, replacements)
        for holder in self.holders if replacements else ():
            holder.substitute(replacements)

    def _globals(self) -> Iterator[Any]:
        for table in (self.namespace, *map(vars, self.modules.values())):
            self._attribute_tables.add(id(table))
            self._parents.update((id(table[name]), (None, None)) for name in _SHELL_NAMES & table.keys())
            yield table

    def _other_roots(self, extra_roots: Iterable[Any]) -> Iterator[Any]:
        yield from extra_roots
        yield sys.path
        for name in _REGISTRIES:
            table = vars(sys.modules[name]) if name in sys.modules else {}
            yield from (value for key, value in table.items() if not key.startswith("__") and not callable(value))
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                yield logger.handlers

    def _find(self, value: Any, parent: Any, key: Any) -> None:
        if type(value) not in ATOMS and id(value) not in self._parents:
            self._parents[id(value)] = parent, key
            self._by_type[type(value)].append(value)
            (self._optimizers if issubclass(type(value), torch.optim.Optimizer) else self._queue).append(value)

    def _find_all(self, values: Iterable[Any], parent: Any) -> None:
        for value in values:
            self._find(value, parent, None)

    def _hold(self, target: Any, kind: Kind) -> None:
        holder = Holder(target, kind)
        self.holders.append(holder)
        if not ATOMS.issuperset(map(type, holder.values)):
            entries: Iterable[tuple[Any, Any]] = zip(holder.keys or itertools.count(), holder.values, strict=False)
            if target is self.namespace:
                # The shell's `_` and `_3` come last, so that paths use the user's own names.
                entries = sorted(entries, key=lambda entry: str(entry[0]).startswith("_"))
            for key, value in entries:
                self._find(value, target, key)
        if holder.keys and not ATOMS.issuperset(map(type, holder.keys)):
            self._find_all(holder.keys, target)

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        if kind is list or (kind is dict and not self._is_librarys_table(value)):
            self._hold(value, holders.SEQUENCE if kind is list else holders.DICT)
        elif issubclass(kind, type) and value.__module__ in self._users_names:
            self._hold(value, holders.CLASS)
            self._find_all(value.__bases__, value)
        elif issubclass(kind, internals.WorkerIterator):
            self._find_all(internals.sources_of_batches(value), value)
        elif kind is not dict and not is_opaque(kind):
            self._visit_contents(value, kind)
            if kind.__module__ in self._users_names:
                self._find(kind, value, None)
            if holders.slots_of(kind):
                self._hold(value, holders.SLOTS)
            if (attributes := attributes_of(value)) is not None:
                self._attribute_tables.add(id(attributes))
                self._find(attributes, value, None)

    def _is_librarys_table(self, value: Any) -> bool:
        """Imports made during a replay last, so the tables that record them are left alone."""
        is_globals = "__loader__" in value and id(value) not in self._attribute_tables
        return is_globals or value is sys.modules

    def _visit_contents(self, value: Any, kind: Any) -> None:
        if issubclass(kind, dict):
            self._hold(value, holders.DICT)
        elif issubclass(kind, list | collections.deque):
            self._hold(value, holders.SEQUENCE)
        elif issubclass(kind, set):
            self._hold(value, holders.SET)
        elif issubclass(kind, tuple):
            for index, item in enumerate(tuple.__iter__(value)):
                self._find(item, value, index)
        elif issubclass(kind, torch.Tensor):
            self._find(grad_of(value), value, "grad")
            self._find_all((internals.base_of(value), *internals.hook_tables(value)), value)
        elif issubclass(kind, np.ndarray):
            self._find(value.base, value, None)
            if value.dtype == object:
                self._hold(value, holders.OBJECT_ARRAY)
        elif kind is types.CellType:
            self._hold(value, holders.CELL)
        elif kind is types.FunctionType:
            self._hold(value, holders.FUNCTION)
            self._find_all(value.__closure__ or (), value)
        elif issubclass(kind, torch.jit.ScriptModule):
            self._find_all((*value.parameters(), *value.buffers()), value)
        elif has_native_fields(kind):
            self._find_all(gc.get_referents(value), value)


_PENDING = object()


def _rebuilt(value: Any, replacements: dict[int, Any]) -> Any:
    if replacements.get(id(value)) is _PENDING:
        items = [_rebuilt(item, replacements) for item in value]
        kind = type(value)
        replacements[id(value)] = kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    return replacements.get(id(value), value)
