"""Looks at the user's objects without running their code."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import logging
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from inplace_check.sources.registry import is_users

# The shell and the process around the user's code. Other threads work on these objects, so they are never put back.
_MACHINERY = frozenset(
    "IPython ipykernel jupyter_client zmq comm tornado google debugpy pydevd inplace_check _pytest pluggy "  # noqa: SIM905
    "asyncio threading _thread queue _queue multiprocessing concurrent subprocess socket ssl selectors logging weakref "
    "_weakrefset importlib _frozen_importlib _frozen_importlib_external typing enum re wandb tensorboard".split()
)


_INERT = (types.ModuleType, type, types.FrameType, types.TracebackType, BaseException, torch.autograd.graph.Node)


def is_machinery(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _MACHINERY


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The instance dictionary, read without running the object's own attribute hooks."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def users_modules() -> dict[str, types.ModuleType]:
    loaded = dict(sys.modules)

    def is_theirs(name: str) -> bool | None:
        path = (attributes_of(loaded[name]) or {}).get("__file__")
        return is_users(path) if isinstance(path, str) else None

    # Most modules belong to a few installed packages, each of which is ruled out at once.
    others = {
        "inplace_check",
        "__main__",
        "__mp_main__",
        *(name for name in loaded if "." not in name and is_theirs(name) is False),
    }
    return {name: loaded[name] for name in loaded if name.partition(".")[0] not in others and is_theirs(name)}


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes many lasting objects, and the cycle collector would scan them all again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    # Asking whether a view is a leaf rebuilds its history, which PyTorch may refuse.
    with contextlib.suppress(RuntimeError):
        return tensor.grad if tensor.retains_grad or tensor.is_leaf else None
    return None


def tidy_path(path: str) -> str:
    """Spells a way through a module's internal tables as the user does: `net._modules['0']` is `net[0]`."""

    def spelled(match: re.Match[str]) -> str:
        return f"[{match[1]}]" if match[1].isdigit() else f".{match[1]}"

    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", spelled, path).removeprefix(".")


@functools.lru_cache(maxsize=1024)
def is_opaque(kind: type) -> bool:
    return issubclass(kind, (*_INERT, io.IOBase, logging.Handler, logging.Logger)) or is_machinery(kind)


@functools.lru_cache(maxsize=1024)
def has_native_fields(kind: type) -> bool:
    """Methods, partials, iterators and compiled classes refer to objects that no attribute table shows."""
    written_in_python = all("__module__" in vars(base) and "__dict__" in dir(base) for base in kind.__mro__[:-1])
    return not written_in_python or issubclass(kind, functools.partial) or hasattr(kind, "cache_info")
