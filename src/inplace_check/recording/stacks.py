"""PyTorch's per-thread stacks of function modes and saved-tensor hooks. The user's entries may sit above ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext

Hooks = tuple[Callable[..., Any], Callable[..., Any]]

_C: Any = torch._C
# Taken now, since recording replaces some of these names.
push_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
disable_hooks = _C._autograd._saved_tensors_hooks_disable
enable_hooks = _C._autograd._saved_tensors_hooks_enable
hooks_are_enabled = _C._autograd._saved_tensors_hooks_is_enabled
sequence_nr: Callable[[], int] = _C._autograd._get_sequence_nr
unobserved = _C.DisableTorchFunction


def top_hooks() -> Hooks | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def take_hooks() -> list[Hooks]:
    """Empty the stack, and return it from the bottom up."""
    taken = []
    while (hooks := top_hooks()) is not None:
        taken.append(hooks)
        pop_hooks()
    return taken[::-1]


def put_hooks(stack: list[Hooks]) -> None:
    for hooks in stack:
        push_hooks(*hooks)


@contextlib.contextmanager
def no_hooks() -> Iterator[None]:
    stack = take_hooks()
    try:
        yield
    finally:
        put_hooks(stack)


def modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def push_mode(mode: Any) -> None:
    """Beneath the user's modes, each of which pops whatever is on top as it ends; but above the default device."""
    if not _C._len_torch_function_stack():
        _C._push_on_torch_function_stack(mode)
        return
    stack = modes()
    stack.insert(int(bool(stack) and isinstance(stack[0], DeviceContext)), mode)
    _set_modes(stack)


def remove_mode(mode: Any) -> bool:
    """Take the mode out from wherever it is. Tells whether it was there."""
    if _C._len_torch_function_stack() == 1 and _C._get_function_stack_at(0) is mode:
        _C._pop_torch_function_stack()
        return True
    stack = modes()
    _set_modes([other for other in stack if other is not mode])
    return mode in stack


def _set_modes(stack: list[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in stack:
        _C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def with_mode(mode: Any) -> Iterator[None]:
    """PyTorch takes a mode off the stack while it handles a call, and so for all of `backward()`."""
    is_missing = mode not in modes()
    if is_missing:
        push_mode(mode)
    try:
        yield
    finally:
        if is_missing:
            remove_mode(mode)


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    was_there = remove_mode(mode)
    try:
        yield
    finally:
        if was_there:
            push_mode(mode)
