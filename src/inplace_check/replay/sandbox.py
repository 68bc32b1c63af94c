"""A place to run the user's code, after which everything is as it was."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import FrameType
from typing import Any, NoReturn

import torch

from inplace_check.recording import internals
from inplace_check.replay import effects
from inplace_check.replay.budget import Budget
from inplace_check.replay.company import company
from inplace_check.replay.errors import OutOfTime, Stop, Unreplayable
from inplace_check.replay.guard import TORCH_SAVE, Guard, saves_to_disk
from inplace_check.replay.leftovers import clear_grad
from inplace_check.replay.process import process_state_kept
from inplace_check.replay.reachable import Reachable
from inplace_check.replay.snapshot import Snapshot
from inplace_check.replay.standins import ObjectStandIns, tensor_stand_ins
from inplace_check.replay.tensors import has_history
from inplace_check.replay.tracer import Tracer
from inplace_check.replay.vault import Vault
from inplace_check.sources.registry import is_users

INTERRUPTED = "interrupted"


@dataclass
class Stage:
    """One replay. `effect` is what the code was about to do when the guard stopped it."""

    tracer: Tracer
    guard: Guard
    effect: str | None = None

    def run(self, job: Callable[[], Any]) -> None:
        with self.guard.enforced():
            self.tracer.run(job)

    def import_module(self, execute: Callable[..., None], loader: SourceFileLoader, module: Any) -> None:
        """A library's first import can take seconds. It is neither traced nor timed, and never cut off."""
        if is_users(loader.path) or sys.gettrace() is None:
            return execute(loader, module)
        started = time.monotonic()
        try:
            with self.tracer.paused():
                return execute(loader, module)
        finally:
            self.tracer.deadline += time.monotonic() - started

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work in the middle of the replay."""
        with self.tracer.paused(), self.guard.enforced(False), internals.unwatched():
            yield


class Sandbox:
    """Takes one snapshot, and restores it after each replay."""

    def __init__(self, namespace: dict[str, Any], memory_bytes: int, deadline: float) -> None:
        if obstacle := company():
            raise Unreplayable(obstacle)

        def tick() -> None:
            if time.monotonic() > deadline:
                raise OutOfTime

        self.objects = Reachable(namespace, tick=tick)
        self._snapshot = Snapshot(self.objects, Vault(memory_bytes // 2, tick))
        self.storage_ids = self._snapshot.storage_ids
        self.memory_left = memory_bytes - memory_bytes // 2 + self._snapshot.vault.memory_left

    @contextlib.contextmanager
    def staged(self, born_after: int, deadline: float) -> Iterator[Stage]:
        """The state that the failed cell left, without its stale graphs and partial gradients."""
        tracer = Tracer(is_users, deadline)

        def refuse(action: str) -> NoReturn:
            if tracer.reason is None:
                stage.effect = action
            tracer.stop(action)

        def on_call(frame: FrameType) -> None:
            if frame.f_code is TORCH_SAVE and stage.guard.overrides.active and saves_to_disk(frame):
                refuse("write a file")

        with _interrupts_held(tracer), contextlib.ExitStack() as stack:
            stack.enter_context(process_state_kept())
            # On an accelerator, backward would otherwise run the user's hooks on a thread with no guard.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stage = Stage(tracer, Guard(self.objects, refuse, stack))
            tracer.builtins = frozenset(effects.REFUSED_BUILTINS)
            tracer.on_builtin, tracer.on_call = stage.guard.on_builtin_call, on_call
            stage.guard.overrides.replace(SourceFileLoader, "exec_module", stage.import_module)
            stack.callback(self._restore, stage.guard)
            self._clear_gradients()
            stand_ins = {**stage.guard.overrides.stand_ins, **tensor_stand_ins(self.objects, born_after)}
            self.objects.substitute(ObjectStandIns(self.objects, stand_ins, refuse).found)
            yield stage

    def _restore(self, guard: Guard) -> None:
        """Restoring drops the replay's objects, whose finalizers are the user's code too."""
        with guard.enforced():
            self._snapshot.restore()

    def _clear_gradients(self) -> None:
        with internals.unwatched():
            for tensor in self.objects.of_type(torch.Tensor):
                if not has_history(tensor):
                    clear_grad(tensor)


@contextlib.contextmanager
def preserved(namespace: dict[str, Any], extra_roots: Iterable[Any] = ()) -> Iterator[None]:
    """Puts state back after the block, and discards its output. Raises `Unreplayable` at any other effect."""

    def refuse(action: str) -> NoReturn:
        raise Stop(action)

    objects = Reachable(namespace, extra_roots)
    snapshot = Snapshot(objects, Vault(Budget().copy_bytes(), lambda: None))
    stack = contextlib.ExitStack()
    try:
        stack.callback(snapshot.restore)
        stack.enter_context(process_state_kept())
        guard = Guard(objects, refuse, stack)
        with guard.enforced():
            yield
    except Stop as stop:
        raise Unreplayable(f"The code was about to {stop}.") from None
    finally:
        with _interrupts_held(Tracer(is_users, math.inf)):
            stack.close()


@contextlib.contextmanager
def _interrupts_held(tracer: Tracer) -> Iterator[None]:
    """An interrupt stops the replayed code at once, but reaches our caller only after all is restored."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received = []

    def on_interrupt(*_: Any) -> None:
        received.append(True)
        tracer.deadline = -math.inf
        if tracer.is_running:
            tracer.stop(INTERRUPTED)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            raise KeyboardInterrupt
