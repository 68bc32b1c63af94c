"""Stand-ins for objects that could not be put back once a replay had used them."""

from __future__ import annotations

import contextlib
import csv
import functools
import inspect
import io
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from inplace_check.recording import internals
from inplace_check.replay.inspection import collector_paused, is_machinery
from inplace_check.replay.leftovers import is_leftover
from inplace_check.replay.reachable import Reachable
from inplace_check.replay.tensors import has_history
from inplace_check.sources.registry import is_users

CSV_WRITER = type(csv.writer(io.StringIO()))


def tensor_stand_ins(objects: Reachable, born_after: int) -> dict[int, torch.Tensor]:
    """A write changes a tensor's history for good, so the replay gets other tensors for those that have one.

    Views are taken again too, because a view cannot be detached from a history that it gains.
    """
    stand_ins: dict[int, torch.Tensor] = {}
    with internals.unwatched(), torch.enable_grad(), collector_paused():
        tensors = objects.of_type(torch.Tensor)
        for tensor in sorted(tensors, key=lambda tensor: internals.base_of(tensor) is not None):
            stand_in = _tensor_stand_in(tensor, stand_ins, born_after)
            if stand_in is not tensor:
                stand_in = stand_in if type(stand_in) is type(tensor) else stand_in.as_subclass(type(tensor))
                vars(stand_in).update(vars(tensor))
                stand_ins[id(tensor)] = stand_in
    return stand_ins


def _tensor_stand_in(tensor: torch.Tensor, stand_ins: dict[int, torch.Tensor], born_after: int) -> torch.Tensor:
    base = internals.base_of(tensor)
    is_leaf = not has_history(tensor)
    can_gain_history = tensor.is_floating_point() or tensor.is_complex()
    if is_leaf and (base is None or tensor.requires_grad or not can_gain_history):
        return tensor
    if base is not None:
        new_base = stand_ins.get(id(base), base)
        if _is_plain_view(tensor, new_base) and new_base.stride() == base.stride():
            return internals.same_view_of(new_base, tensor)
    if is_leaf or is_leftover(tensor, born_after):
        return tensor.detach()
    twin = tensor.clone()
    if tensor.retains_grad:
        twin.retain_grad()
    return twin


def _is_plain_view(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    is_strided = all(part.layout == torch.strided and not part.is_nested for part in (tensor, base))
    return is_strided and tensor.dtype == base.dtype and not (tensor.is_conj() or tensor.is_neg())


class ObjectStandIns:
    """Copies of iterators and caches, and objects that call `refuse` in place of those that have no copy."""

    def __init__(self, objects: Reachable, known: dict[int, Any], refuse: Callable[[str], NoReturn]) -> None:
        self.found = dict(known)
        self._refuse = refuse
        for kind, values in objects.by_type():
            if self._maker(kind):
                for value in values:
                    self._of(value)

    def _of(self, value: Any) -> Any:
        if id(value) not in self.found and (make := self._maker(type(value))):
            self.found[id(value)] = value
            self.found[id(value)] = make(value)
        if id(value) not in self.found and type(value) is tuple:
            return tuple(map(self._of, value))
        return self.found.get(id(value), value)

    def _maker(self, kind: type) -> Callable[[Any], Any] | None:
        if kind is types.GeneratorType:
            return self._restarted
        if issubclass(kind, internals.WorkerIterator):
            return internals.restart_without_workers
        if kind is CSV_WRITER:
            return lambda writer: csv.writer(io.StringIO(), writer.dialect)
        if kind.__name__ == "_lru_cache_wrapper":
            return _empty_cache
        if issubclass(kind, io.IOBase) or is_machinery(kind):
            return None
        if isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType):
            return self._copied
        if kind.__module__.partition(".")[0] == "pandas" and hasattr(kind, "_mgr"):
            return lambda table: table.copy(deep=False)
        return None

    def _copied(self, iterator: Any) -> Any:
        """Built-in iterators describe themselves for pickling, and that gives a copy at the same position."""
        with contextlib.suppress(TypeError, AttributeError):
            make, arguments, *state = iterator.__reduce__()
            twin = make(*self._of(arguments))
            if state and state[0] is not None:
                twin.__setstate__(_unshared(self._of(state[0])))
            return twin
        return self._refusing()

    def _restarted(self, generator: types.GeneratorType[Any, Any, Any]) -> Any:
        """A generator has no copy. The replay gets a new one, called with what its parameters hold now."""
        frame, code = generator.gi_frame, generator.gi_code
        if frame is None:
            return generator
        variables: dict[str | None, Any] = {name: self._of(value) for name, value in frame.f_locals.items()}
        names = inspect.getargs(code)
        needed = {*names.args, *code.co_freevars, names.varargs, names.varkw} - {None}
        if not needed <= variables.keys():
            return self._refusing()
        closure = tuple(types.CellType(variables[name]) for name in code.co_freevars)
        function = types.FunctionType(code, frame.f_globals, closure=closure)
        positional = [variables[name] for name in names.args[: code.co_argcount]]
        keywords = {name: variables[name] for name in names.args[code.co_argcount :]}
        return function(*positional, *variables.get(names.varargs, ()), **keywords, **variables.get(names.varkw, {}))

    def _refusing(self) -> Refusing:
        return Refusing(self._refuse, "read from an iterator that cannot be rewound")


class Refusing:
    """Stands in for something that could not be put back after any use."""

    def __init__(self, refuse: Callable[[str], NoReturn], action: str) -> None:
        self._refuse = functools.partial(refuse, action)

    def __iter__(self) -> Refusing:
        return self

    def __getattr__(self, *_: Any) -> NoReturn:
        self._refuse()

    __next__ = __enter__ = __exit__ = __getattr__


def _unshared(state: Any) -> Any:
    if type(state) is tuple:
        return tuple(map(_unshared, state))
    return list(state) if type(state) is list else state


def _empty_cache(cached: Any) -> Any:
    code = getattr(cached.__wrapped__, "__code__", None)
    if code is None or not is_users(code.co_filename):
        return cached
    return functools.lru_cache(**cached.cache_parameters())(cached.__wrapped__)


class NoInput(io.TextIOBase):
    """The live run has used up what was piped in, and a terminal would wait."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self.buffer = self

    def read(self, *_: Any) -> NoReturn:
        self._refuse("read its standard input")

    readline = read
