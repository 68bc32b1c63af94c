"""Replays cells in the kernel's own namespace. A script is one cell with an empty namespace."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch

from inplace_check.replay.compiling import compile_in
from inplace_check.replay.errors import Unreplayable
from inplace_check.sources.text import Source

LAST_EXPRESSION = "<last expression>"


@dataclass(frozen=True, eq=False)
class CellReplay:
    """`cells` ends with the checked one. `loss` is the expression on which to run a backward pass afterwards."""

    namespace: dict[str, Any]
    cells: Sequence[Source]
    born_after: int
    loss: str | None = None

    def preceded_by(self, cells: Sequence[Source]) -> CellReplay:
        return replace(self, cells=(*cells, *self.cells))

    def prepare(self, edited: Sequence[Source]) -> Callable[[], Any]:
        edits = {source.original.origin.digest: source for source in edited}
        parts = [part for cell in self.cells for part in _parts(edits.get(cell.origin.digest, cell))]
        # Made now, because a new loop opens a socket pair, which the guard may refuse.
        loop = asyncio.new_event_loop() if any(part.co_flags & inspect.CO_COROUTINE for part in parts) else None

        def job() -> Any:
            value: Any = None
            with contextlib.closing(loop) if loop else contextlib.nullcontext():
                for part in parts:
                    value = eval(part, self.namespace)
                    if loop and part.co_flags & inspect.CO_COROUTINE:
                        value = _awaited(loop, value)
            if self.loss is not None:
                loss = value if self.loss == LAST_EXPRESSION else eval(self.loss, self.namespace)
                loss.backward(torch.ones_like(loss), retain_graph=True)
            return value

        return job


def _parts(source: Source) -> list[CodeType]:
    """The statements, then the last expression, whose value is the cell's."""
    if source.tree is None:
        raise Unreplayable(f"{source.origin.label} cannot be read as Python, so it cannot be replayed.")
    statements = source.tree.body
    if not statements or not isinstance(last := statements[-1], ast.Expr):
        return [compile_in(source, source.tree)]
    return [compile_in(source, ast.Module(statements[:-1], [])), compile_in(source, ast.Expression(last.value), "eval")]


def _awaited(loop: asyncio.AbstractEventLoop, coroutine: Any) -> Any:
    """The kernel's loop is busy running this very cell, so it steps aside for one of our own."""
    kernels = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return loop.run_until_complete(coroutine)
    finally:
        asyncio._set_running_loop(kernels)
