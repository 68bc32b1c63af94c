"""Replace attributes of other modules for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """If the user replaces the attribute meanwhile, theirs stays."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
