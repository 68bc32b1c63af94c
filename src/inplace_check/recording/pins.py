"""Keep a deep graph from overflowing the stack when it is freed.

From PyTorch 2.13 on, a node that Python has seen is freed by recursion, and a chain of some ten thousand of them
crashes the process. So a healthy run never asks for a node, and where we must, a sample of them is pinned here. The
recursion stops at each pin, and the pins are let go one by one, newest first, once nothing else needs them.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import random
import sys
import threading
from collections.abc import Collection
from typing import Any

from torch import Tensor

_SAFE_DEPTH = 3000
# At random, so that no path through a regular graph can miss them all.
_SHARE = 1 / 50
_random = random.Random(0)
_pinned: dict[int, Any] = {}
_seen = 0
_releasing = threading.Lock()


def node_of(tensor: Tensor) -> Any:
    """`grad_fn`, or None for a view that PyTorch no longer lets anyone use."""
    global _seen
    try:
        node = tensor.grad_fn
    except RuntimeError:
        return None
    _seen += node is not None
    if node is not None and _seen > _SAFE_DEPTH:
        _sample((node,))
    return node


def pin_walked(nodes: Collection[Any]) -> None:
    release()
    if len(nodes) > _SAFE_DEPTH:
        _sample(nodes)


def _sample(nodes: Collection[Any]) -> None:
    _pinned.update((id(node), node) for node in nodes if _random.random() < _SHARE)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def release() -> None:
    global _seen
    # A collection can start at any point, and call this again.
    if not _releasing.acquire(blocking=False):
        return
    try:
        for key in sorted(_pinned, key=lambda key: -_pinned[key]._sequence_nr()):
            # Ours and the argument's. PyTorch holds one more for as long as the node has another owner.
            if sys.getrefcount(_pinned[key]) <= 2:
                del _pinned[key]
    finally:
        _releasing.release()
    if not _pinned and _after_collection in gc.callbacks:
        _seen = 0
        gc.callbacks.remove(_after_collection)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2:
        release()


# At shutdown the pins must outlast the user's variables.
atexit.register(ctypes.pythonapi.Py_IncRef, ctypes.py_object(_pinned))
