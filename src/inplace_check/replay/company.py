"""Other ranks would wait for ever on a replayed collective, and a replay could disturb another thread's work."""

from __future__ import annotations

import sys
import threading
import traceback

import torch

from inplace_check.sources.registry import is_users


def company() -> str | None:
    """A sentence on who else is at work, if anyone is."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "This process is one of a distributed job, and cannot be replayed alone."
    ours = (threading.get_ident(), threading.main_thread().ident)
    stacks = (traceback.walk_stack(frame) for thread, frame in sys._current_frames().items() if thread not in ours)
    codes = [frame.f_code for stack in stacks for frame, _ in stack]
    timed = (thread.function for thread in threading.enumerate() if isinstance(thread, threading.Timer))
    codes += [function.__code__ for function in timed if hasattr(function, "__code__")]
    name = next((code.co_name for code in codes if is_users(code.co_filename)), None)
    return name and f"Your function `{name}` is still running in another thread, and a replay could disturb it."
