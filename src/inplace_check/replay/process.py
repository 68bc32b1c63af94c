"""State that belongs to the process or the thread, and to no variable."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from inplace_check.replay.inspection import users_modules

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


@contextlib.contextmanager
def process_state_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for read, write in _settings():
            stack.callback(write, read())
        stack.callback(_forget_users_modules, set(sys.modules))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _settings() -> Iterator[_Setting]:
    yield random.getstate, random.setstate
    yield np.random.get_state, np.random.set_state
    yield torch.get_rng_state, torch.set_rng_state
    for accelerator in (torch.cuda, torch.xpu):
        if accelerator.is_initialized():
            yield accelerator.get_rng_state_all, accelerator.set_rng_state_all
    if torch.backends.mps.is_available():
        yield torch.mps.get_rng_state, torch.mps.set_rng_state
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield _anomaly_mode, lambda mode: torch.set_anomaly_enabled(*mode)
    yield _autocast_modes, _set_autocast_modes
    yield _when_changed(torch.get_default_dtype, torch.set_default_dtype)
    yield _when_changed(torch.get_num_threads, torch.set_num_threads)
    yield _when_changed(os.getcwd, os.chdir)
    yield _when_changed(os.environ.copy, _set_environment)
    for name in ("stdout", "stderr"):
        yield _attribute(sys, name)


def _attribute(owner: Any, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _when_changed(read: Callable[[], Any], write: Callable[[Any], Any]) -> _Setting:
    return read, lambda value: read() == value or write(value)


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _autocast_modes() -> dict[str, tuple[bool, torch.dtype]]:
    devices = ("cpu", "cuda", "xpu", "mps")
    return {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices}


def _set_autocast_modes(modes: dict[str, tuple[bool, torch.dtype]]) -> None:
    for device, (enabled, dtype) in modes.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.clear_autocast_cache()


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _forget_users_modules(known: set[str]) -> None:
    """A module first imported by a replay had its effects discarded, so the user's own import must run it."""
    if sys.modules.keys() - known:
        for name in users_modules().keys() - known:
            del sys.modules[name]
