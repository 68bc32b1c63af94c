"""Keeps a replay from touching the world: the usual effects are discarded, and any other stops it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import io
import os
import queue
import sys
import tempfile
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from inplace_check.recording import internals
from inplace_check.replay import effects
from inplace_check.replay.overrides import Overrides
from inplace_check.replay.reachable import Reachable
from inplace_check.replay.standins import CSV_WRITER, NoInput, Refusing
from inplace_check.replay.tensors import is_mapped

READ_BACK = "read back a file that it had saved"

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_HARMLESS_OWNERS = (io.StringIO, io.BytesIO, types.GeneratorType, types.CoroutineType)
_guards: list[Guard] = []


class Guard:
    """Installed for as long as `stack` is open, and in force inside `enforced`.

    `refuse` is called with what the code was about to do, and must raise.
    """

    def __init__(self, objects: Reachable, refuse: Callable[[str], NoReturn], stack: contextlib.ExitStack) -> None:
        self.overrides = Overrides(stack)
        self.on_save: Callable[[Any], None] = _discard
        self._refuse = refuse
        self._stack = stack
        self._unwritten: set[str] = set()
        self._locks_arrays = False
        self._scratch: weakref.WeakSet[Any] = weakref.WeakSet()
        tempfile.gettempdir()  # Its first call writes a probe file.
        _listen_to_audit_events()
        _guards.append(self)
        stack.callback(_guards.remove, self)
        self._replace_functions()
        self._silence_figures_and_bars()
        self._shield_handles(objects)

    @contextlib.contextmanager
    def enforced(self, active: bool = True) -> Iterator[None]:
        was, self.overrides.active = self.overrides.active, active
        try:
            yield
        finally:
            self.overrides.active = was

    def on_builtin_call(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, CSV_WRITER):
            write = next(part for part in gc.get_referents(owner) if inspect.isroutine(part))
            # One written in Python is watched like any other code.
            owner = write.__self__ if inspect.isbuiltin(write) else io.StringIO()
        if not self.overrides.active or isinstance(owner, _HARMLESS_OWNERS):
            return
        if not (isinstance(owner, io.IOBase) and self._is_scratch(owner)):
            self._refuse(effects.REFUSED_BUILTINS[function.__name__])

    def on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event != "open":
            self._refuse(effects.REFUSED_AUDIT_EVENTS[event])
        elif not isinstance(args[0], int):
            if args[2] & _WRITING_FLAGS and args[0] != os.devnull:
                self._refuse("write a file")
            if _absolute(args[0]) in self._unwritten:
                self._refuse(READ_BACK)

    def effect_behind(self, error: Exception) -> str | None:
        """What the code was about to do, if it failed only because of the guard."""
        if self._locks_arrays and isinstance(error, ValueError) and "read-only" in str(error):
            return "write to a memory-mapped file"
        path = error.filename if isinstance(error, FileNotFoundError) else None
        return READ_BACK if isinstance(path, str | os.PathLike) and _absolute(path) in self._unwritten else None

    def _replace_functions(self) -> None:
        replace = self.overrides.replace_named
        for name in effects.DISCARDED:
            replace(name, _discard)
        for name, action in effects.REFUSED.items():
            replace(name, functools.partial(self._refuse_call, action))
        for name in effects.OPENERS:
            replace(name, self._open)
        for name, position in effects.MAKERS.items():
            replace(name, functools.partial(self._make, position))
        for name, parameters in effects.SAVERS.items():
            replace(name, functools.partial(self._save, parameters))
        replace("numpy:empty", lambda _, *args, **kwargs: np.zeros(*args, **kwargs))
        replace("torch.utils.data:DataLoader.__iter__", lambda _, loader: internals.iterate_without_workers(loader))
        replace("concurrent.futures.thread:ThreadPoolExecutor.submit", _submit_inline)
        self.overrides.set(sys, "stdin", NoInput(self._refuse))
        self.overrides.set(sys, "dont_write_bytecode", True)

    def _silence_figures_and_bars(self) -> None:
        if progress := sys.modules.get("tqdm.std"):
            self.overrides.replace(progress.tqdm, "__init__", _disabled_bar)
            self.overrides.set(progress.tqdm, "monitor_interval", 0)
        if helpers := sys.modules.get("matplotlib._pylab_helpers"):
            self.overrides.set(helpers.Gcf, "figs", type(helpers.Gcf.figs)())
        else:
            self._stack.callback(_close_figures)

    def _shield_handles(self, objects: Reachable) -> None:
        consoles = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        for stream in {id(stream): stream for stream in consoles if hasattr(stream, "__dict__")}.values():
            self._silence(stream)
        for stream in objects.of_type(io.IOBase):
            with contextlib.suppress(ValueError, OSError):  # A closed or detached file.
                self._shield(stream)
        for waiting in objects.of_type(queue.Queue):
            for method in ("put", "get"):
                self.overrides.replace(waiting, method, functools.partial(self._refuse_call, "use a thread's queue"))
        for array in objects.of_type(np.memmap):
            if is_mapped(array) and array.flags.writeable:
                array.flags.writeable = False
                self._locks_arrays = True
                self._stack.callback(_unlock, array)

    def _shield(self, stream: Any) -> None:
        self.overrides.replace(stream, "close", _discard)
        if isinstance(stream, _HARMLESS_OWNERS):
            return
        if stream.writable():
            self._silence(stream)
            for method in ("seek", "truncate"):
                self.overrides.replace(stream, method, _discard)
        if stream.readable():
            try:
                self._stack.callback(_rewind, stream, stream.tell())
            except OSError:
                self.overrides.stand_ins[id(stream)] = Refusing(self._refuse, "read from a file that cannot be rewound")

    def _silence(self, stream: Any) -> None:
        self.overrides.replace(stream, "write", lambda _, data: len(data))
        for method in ("writelines", "flush"):
            if hasattr(stream, method):
                self.overrides.replace(stream, method, _discard)

    def _refuse_call(self, action: str, *_args: Any, **_kwargs: Any) -> NoReturn:
        self._refuse(action)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or kwargs.get("opener") or not set(mode) & set("wax"):
            return original(file, mode, *args, **kwargs)
        self._unwritten.add(_absolute(file))
        with self.enforced(False), tempfile.TemporaryFile() as scratch:
            stream = original(os.dup(scratch.fileno()), mode, *args, **kwargs)
        self._scratch.add(stream)
        return stream

    def _is_scratch(self, stream: Any) -> bool:
        return any(stream is own or stream is getattr(own, "buffer", None) for own in self._scratch)

    def _make(self, position: int, _original: Any, /, *args: Any, **_kwargs: Any) -> None:
        self._unwritten.update(map(_absolute, args[position : position + 1]))

    def _save(self, parameters: Iterable[tuple[int, str]], original: Any, /, *args: Any, **kwargs: Any) -> None:
        file, content = (args[at] if at < len(args) else kwargs[keyword] for at, keyword in parameters)
        self.on_save(content)
        if isinstance(file, io.BytesIO):
            with self.enforced(False):
                original(*args, **kwargs)
        elif isinstance(file, str | os.PathLike):
            self._unwritten.add(_absolute(file))


@functools.cache
def _listen_to_audit_events() -> None:
    """An audit hook cannot be removed, so one is added at the first replay, and it does nothing between replays."""

    def listen(event: str, args: tuple[Any, ...]) -> None:
        if _guards and (event == "open" or event in effects.REFUSED_AUDIT_EVENTS) and _guards[-1].overrides.in_force():
            _guards[-1].on_audit_event(event, args)

    sys.addaudithook(listen)


def saves_to_disk(frame: types.FrameType) -> bool:
    """`torch.save` opens its file in C++, unseen. This spots a call through a reference that was not replaced."""
    return frame.f_code is TORCH_SAVE and not isinstance(frame.f_locals["f"], io.BytesIO)


TORCH_SAVE = torch.serialization.save.__code__


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _discard(*_args: Any, **_kwargs: Any) -> None:
    return None


def _disabled_bar(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **{**kwargs, "disable": True})


def _submit_inline(_original: Any, _executor: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        future.set_result(job(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _rewind(stream: Any, position: int) -> None:
    with contextlib.suppress(OSError):  # Iterating over a text file disables `tell`.
        if stream.tell() == position:
            return
    stream.seek(position)


def _unlock(array: np.ndarray) -> None:
    if isinstance(array.base, np.ndarray):
        _unlock(array.base)
    array.flags.writeable = True


def _close_figures() -> None:
    if helpers := sys.modules.get("matplotlib._pylab_helpers"):
        helpers.Gcf.destroy_all()
