"""The live recorder: a function mode that sees writes, and saved-tensor hooks that see saves and their uses."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from inplace_check.recording import detours, memory, operations, refusals, stacks, writes
from inplace_check.recording.compiled import aside_in_compiled_code
from inplace_check.recording.errors import stale_save_error
from inplace_check.recording.events import BackwardPass, History, Refusal, Save, Write
from inplace_check.recording.graphs import Node, current_node, saves_of
from inplace_check.recording.hooks import UserHooks
from inplace_check.recording.ledger import Ledger, WriteLog, next_tick
from inplace_check.recording.operations import Kind, kinds, writes_by_keyword
from inplace_check.recording.passes import Passes, Running
from inplace_check.recording.places import Place, capture
from inplace_check.recording.stacks import unobserved
from inplace_check.recording.stale import Cause

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_READS, _WRITES = Kind.READS, Kind.WRITES

# Graphs outlive cells, so all live recorders share one ledger.
_ledger = Ledger()


def unpack(save: Save) -> Tensor:
    """Runs whenever backward reads a save, even long after the recording has ended."""
    tensor = save.tensor
    with unobserved():
        if tensor._version != save.version:
            recorder = detours.recorder_here()
            if recorder is None:
                raise stale_save_error(save)
            return recorder.use_changed(save, tensor, "version")
        if save.before is not None and (recorder := detours.recorder_here()):
            return recorder.check_content(save)
    return tensor


class Recorder(TorchFunctionMode):
    """Watches the current thread while it is entered, and stops where PyTorch stops."""

    def __init__(self) -> None:
        self.history = History()
        self.ledger = _ledger
        self.passes = Passes(self)
        self.hooks: stacks.Hooks = (self.pack, unpack)
        self.thread = threading.get_ident()
        self.is_attached = False
        # The operation in progress, as (function, arguments), and the saves that it has made if it writes.
        self._call: tuple[Any, Any] | None = None
        self._saved_by_write: list[Save] | None = None
        self._exit = contextlib.ExitStack()

    @property
    def recorder(self) -> Self:
        """Lets `detours.recorder_here` treat our hooks and the user's wrapped ones alike."""
        return self

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if outer := detours.attached_in_this_thread():
                outer.detach()
                stack.callback(outer.attach)
            stack.enter_context(aside_in_compiled_code(self))
            self.attach()
            stack.callback(self.detach)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def attach(self) -> None:
        self.is_attached = True
        detours.attach(self)
        if stacks.hooks_are_enabled():
            stacks.put_hooks([self.hooks, *(self.around_hooks(*hooks) for hooks in stacks.take_hooks())])
        stacks.push_mode(self)

    def detach(self) -> None:
        if self.is_attached:
            self.is_attached = False
            stacks.remove_mode(self)
            others = [hooks for hooks in stacks.take_hooks() if hooks != self.hooks]
            stacks.put_hooks([getattr(getattr(hooks[0], "__self__", None), "theirs", hooks) for hooks in others])
            detours.detach(self)

    def around_hooks(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> stacks.Hooks:
        wrapped = UserHooks(self, pack, unpack)
        return wrapped.pack, wrapped.unpack

    def note_bug(self, bug: Exception) -> None:
        self.history.bug = self.history.bug or bug

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """For our own work: no mode or subclass sees it, and a bug in it never reaches the user's code."""
        try:
            with unobserved():
                yield
        except Exception as bug:
            self.note_bug(bug)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = kinds[func]
        if kind is _WRITES or (kwargs and writes_by_keyword(kwargs)):
            return self.run_write(func, args, kwargs or {})
        self._call = (func, args)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except RuntimeError as error:
            return self.refused(error, func, args, kwargs or {})
        finally:
            self._call = None
        if kind is not _READS and result is not None:
            self._note_exposure(kind, args[0], result)
        return result

    def pack(self, tensor: Tensor) -> Save:
        save = Save()
        try:
            if self._call is not None and type(tensor) in _PLAIN_TYPES:
                self.note_save(save, tensor, sys._getframe(1))
            else:
                with unobserved():
                    self.note_save(save, tensor, sys._getframe(1))
        except Exception as bug:
            self.note_bug(bug)
            with unobserved():
                save.tensor, save.version = tensor.detach(), tensor._version
        return save

    def note_save(self, save: Save, tensor: Tensor, frame: FrameType) -> None:
        save.tensor = tensor
        save.version = tensor._version
        save.tick = next_tick()
        save.place = capture(frame)
        is_input = False
        if (call := self._call) is not None:
            save.function, args = call
            for position, argument in enumerate(args):
                if argument is tensor:
                    save.position = position
                    is_input = self._saved_by_write is None
                    break
            if self._saved_by_write is not None:
                self._saved_by_write.append(save)
        if not is_input and not tensor.is_leaf:
            _hold_without_cycle(save, tensor)
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:
            self.ledger.add(tensor._cdata, save)
            return
        self.ledger.add(storage._cdata, save)
        if call is not None and save.position is None and (tensor.is_leaf or save.base is not None):
            save.position = operations.position_of(storage._cdata, call[1])
        if not storage.resizable() and memory.numpy_may_write(tensor):
            self.take_snapshot(save, tensor)

    def take_snapshot(self, save: Save, tensor: Tensor | None) -> None:
        if save.before is None and tensor is not None and memory.has_values(tensor):
            save.before = memory.Snapshot(tensor, keep_values=False)

    def run_write(self, func: Any, args: Any, kwargs: Any) -> Any:
        targets: list[writes.Target] = []
        try:
            with unobserved():
                targets = [self._aim(func, *target) for target in operations.targets_of(func, args, kwargs)]
        except Exception as bug:
            self.note_bug(bug)
        tick = next_tick()
        self._call = (func, args)
        saves = self._saved_by_write = []
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            return self.refused(error, func, args, kwargs)
        finally:
            self._call = self._saved_by_write = None
        try:
            with unobserved():
                for target in targets:
                    self._note_write(target, tick, func, args, kwargs, saves)
        except Exception as bug:
            self.note_bug(bug)
        return result

    def _aim(self, func: Any, position: Any, tensor: Tensor) -> writes.Target:
        key = memory.memory_key(tensor)
        log = self.open_log(key, tensor, may_go_uncounted=not tensor.requires_grad or operations.skips_versions(func))
        if log is not None and operations.name_of(func) == "data=":
            for save in log.live_saves():
                # Plain autograd holds an input itself, and so follows it to its new memory.
                if save.original is not None and save.original() is tensor and save.function is None:
                    save.tensor, save.original = tensor, None
        return writes.target_of(position, tensor, key, log)

    def open_log(self, key: int, tensor: Tensor, *, may_go_uncounted: bool) -> WriteLog | None:
        """Just before `tensor`'s memory changes, note what its saves look like."""
        log, fresh = self.ledger.open_log(key)
        for save in fresh:
            if save.hooks is None:
                save.geometry = save.geometry or memory.geometry_of(save.tensor)
                save.missed_a_write = save.tensor._version != save.version
            if (may_go_uncounted or save.hooks is not None) and not save.missed_a_write:
                self.take_snapshot(save, writes.saved_tensor(save, tensor))
        return log

    def _note_write(
        self, target: writes.Target, tick: int, func: Any, args: Any, kwargs: Any, saves: list[Save]
    ) -> None:
        if not (saves or target.key in self.ledger.logs) or not writes.did_write(target, func):
            return
        base = target.tensor._base
        for save in saves:
            if base is not None and base.grad_fn is not None:
                save.hidden_in = base.grad_fn._sequence_nr()
            if save.hooks is None and save.tensor._version != save.version:
                # One operation saved this and then overwrote it.
                save.tick = tick - 0.5
                self.ledger.put_in_log(target.key, save)
            elif save.position == target.position:
                save.is_result = True
        if (log := self.ledger.logs.get(target.key)) is not None:
            self.log_write(log, writes.describe(target, tick, func, args, kwargs, len(log.writes)), target.tensor)

    def log_write(self, log: WriteLog, write: Write, tensor: Tensor) -> None:
        log.add(write)

    def _note_exposure(self, kind: Kind, tensor: Tensor, result: Any) -> None:
        try:
            with unobserved():
                if kind is Kind.GIVES_GRAD:
                    self.passes.read_grads[memory.memory_key(result)] = weakref.ref(result)
                else:
                    self.open_log(memory.memory_key(tensor), tensor, may_go_uncounted=True)
        except Exception as bug:
            self.note_bug(bug)

    def refused(self, error: RuntimeError, func: Any, args: Any, kwargs: Any) -> Any:
        self.note_refusal(error, func, args, kwargs)
        raise error

    def note_refusal(self, error: RuntimeError, func: Any, args: Any, kwargs: Any) -> Refusal | None:
        with self.bookkeeping():
            return refusals.note(self.history, error, func, args, kwargs)
        return None

    def run_backward(self, run: Callable[..., Any], roots: Any, args: Any, kwargs: Any) -> Any:
        self._call = None
        with self.passes.running(roots, keeps_graph=bool(args[1])), stacks.with_mode(self):
            return run(roots, *args, **kwargs)

    def note_unwatched_failure(self, error: RuntimeError, frame: FrameType) -> None:
        self.history.backward_passes += 1
        self.passes.note_failure(BackwardPass(0, next_tick(), 0, capture(frame), False), error)

    def check_content(self, save: Save) -> Tensor:
        tensor = save.tensor
        try:
            # In training, batch norm saves its running statistics but never reads them back.
            in_training = getattr(current_node(), "_saved_training", False)
            is_statistic = in_training and tensor.dim() == 1 and not tensor.requires_grad
            if save.before and not is_statistic and memory.has_values(tensor) and not save.before.matches(tensor):
                return self.use_changed(save, tensor, "content")
        except Exception as bug:
            self.note_bug(bug)
        return tensor

    def use_changed(self, save: Save, tensor: Tensor, cause: Cause) -> Tensor:
        """Backward is reading a save that has changed. Do as PyTorch does: raise, or go on with the wrong values."""
        try:
            self.passes.note_stale(save, tensor, cause, current_node(), blamed=cause == "version")
            if cause == "version":
                self.passes.note_unreached(save)
        except Exception as bug:
            self.note_bug(bug)
        if cause == "version":
            raise stale_save_error(save)
        return tensor

    def place_of(self, node: Node) -> Place | None:
        return next((save.place for save in saves_of(node) if hasattr(save, "place")), None)

    def crossings_to(self, running: Running, node: Node, boundary: int) -> tuple[Any, ...]:
        return ()


def _hold_without_cycle(save: Save, tensor: Tensor) -> None:
    """A node that held its own result would keep itself alive, so what may be a result is held detached."""
    producer: Node = tensor.grad_fn
    if (base := tensor._base) is not None:
        save.base = weakref.ref(base)
    elif save.function is None and _is_dressed(tensor) and not isinstance(producer, BackwardCFunction):
        return
    save.original = weakref.ref(tensor)
    save.producer = producer._sequence_nr()
    save.producer_name = producer.name()
    save.output_nr = tensor.output_nr
    if save.hooks is None:
        save.tensor = tensor.detach()


def _is_dressed(tensor: Tensor) -> bool:
    """It has a class or attributes of its own, with which a custom Function expects to get its inputs back."""
    return type(tensor) is not Tensor or bool(vars(tensor))
