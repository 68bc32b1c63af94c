"""The recorders that are watching now.

A thread finds its recorder through its saved-tensor hooks. Autograd hands those on to its device threads, and any
other thread has none.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from inplace_check.recording import stacks

if TYPE_CHECKING:
    from inplace_check.recording.recorder import Recorder

recorders: list[Recorder] = []


def recorder_here() -> Recorder | None:
    hooks = stacks.top_hooks()
    owner = getattr(hooks[0], "__self__", None) if hooks else None
    recorder = getattr(owner, "recorder", None)
    return recorder if recorder in recorders else None


def attached_in_this_thread() -> Recorder | None:
    thread = threading.get_ident()
    for recorder in reversed(recorders):
        if recorder.thread == thread:
            return recorder
    return None
