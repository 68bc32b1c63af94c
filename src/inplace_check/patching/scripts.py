"""TorchScript compiles a function once, so an edit reaches it only by compiling it again."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch

from inplace_check.patching.functions import Swap
from inplace_check.recording import internals
from inplace_check.replay.reachable import Reachable


def rescripted(swaps: Sequence[Swap], objects: Reachable) -> list[tuple[Any, Any]]:
    """Each scripted function that was edited, or that calls an edited function, with its successor."""
    scripts = {internals.python_original(script): script for script in objects.of_type(torch.jit.ScriptFunction)}
    if not scripts:
        return []
    stale = [swap.function for swap in swaps if swap.is_edited]
    for function in stale:
        callers = (swap.function for swap in swaps if function.__name__ in swap.new.co_names)
        stale.extend(caller for caller in callers if caller not in stale)
    successors = []
    with contextlib.ExitStack() as rebound, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for function in sorted(stale, key=lambda function: (function in scripts, function.__code__.co_firstlineno)):
            old, new = scripts.get(function, function), _twin(function)
            if function in scripts:
                successors.append((old, new := torch.jit.script(new)))
            # Its callers look it up by name while they are compiled.
            if function.__globals__.get(function.__name__) is old:
                function.__globals__[function.__name__] = new
                rebound.callback(function.__globals__.__setitem__, function.__name__, old)
    return successors


def _twin(function: FunctionType) -> Any:
    """TorchScript remembers each function object that it has compiled, so it is given a new one."""
    twin = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__annotations__, twin.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    return twin
