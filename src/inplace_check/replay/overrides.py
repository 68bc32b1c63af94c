"""Replaces attributes for one thread and a short while."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from inplace_check.redirects import replaced


class Overrides:
    """Other threads, and code that keeps a replacement for later, get the original's behaviour."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.active = False
        self.stand_ins: dict[int, Any] = {}
        self._thread = threading.get_ident()
        self._stack = stack

    def in_force(self) -> bool:
        return self.active and threading.get_ident() == self._thread

    def replace_named(self, name: str, replacement: Callable[..., Any]) -> None:
        """`name` is `module:attribute`. The replacement gets the original as its first argument."""
        module, _, path = name.partition(":")
        *owners, attribute = path.split(".")
        owner: Any = sys.modules.get(module)
        for step in owners:
            owner = getattr(owner, step, None)
        if owner is not None and hasattr(owner, attribute):
            self.replace(owner, attribute, replacement)

    def replace(self, owner: Any, attribute: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def override(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if self.in_force() else original(*args, **kwargs)

        self.set(owner, attribute, override)
        if isinstance(owner, types.ModuleType):
            # For `from torch import save`.
            self.stand_ins[id(original)] = override

    def set(self, owner: Any, attribute: str, value: Any) -> None:
        self._stack.enter_context(replaced(owner, attribute, value, always_restore=True))
