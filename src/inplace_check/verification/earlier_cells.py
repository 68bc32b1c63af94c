"""Which earlier cells a replay must start from, when the checked cell alone is not enough."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from inplace_check.facts import Conflict
from inplace_check.patching.changes import Change
from inplace_check.replay.runnable import Runnable
from inplace_check.sources import registry
from inplace_check.sources.text import Source
from inplace_check.verification.reference import calls_of

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


def cells_for_edits(not_run: Sequence[Change], runnable: Runnable) -> tuple[Source, ...]:
    """Cells with an edit to code that builds an object, which takes effect only when they run."""
    edited = [change.source.original for change in not_run if change.is_top_level or change.builds]
    built = {change.builds for change in not_run}
    builders = [cell for cell in registry.known_sources() if built & _names(cell, ast.Load)]
    # Running a class's cell makes a new class, so the cell that uses it must follow.
    return _in_order([*(cell for cell in edited if cell.origin.kind == "cell"), *builders[-1:]], runnable)


def cells_for_fresh_state(conflicts: Sequence[Conflict], runnable: Runnable) -> tuple[Source, ...]:
    """Cells that made what the code reads. The failed run may have changed it so that the fault is gone."""
    calls = [call for conflict in conflicts for call in calls_of(conflict)]
    sources = {*runnable.cells, *(span.source for call in calls for span in call.frames[-2:])}
    trees = [source.tree for source in sources if source.tree and source.origin.kind == "cell"]
    read = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    read -= {name for cell in runnable.cells for name in _names(cell, ast.Store)}
    makers = {name: cell for cell in registry.known_sources() for name in _names(cell, ast.Store) & read}
    return _in_order(list(makers.values()), runnable)


def _in_order(cells: Sequence[Source], runnable: Runnable) -> tuple[Source, ...]:
    replayed = {cell.origin.digest for cell in runnable.cells}
    places = {cell.origin.digest: index for index, cell in enumerate(registry.known_sources())}
    distinct = {cell.origin.digest: cell for cell in cells if cell.origin.digest not in replayed}
    return tuple(sorted(distinct.values(), key=lambda cell: places.get(cell.origin.digest, -1)))


def _names(cell: Source, use: type[ast.expr_context]) -> set[str]:
    nodes = _outside_definitions(cell.tree) if cell.tree else ()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _outside_definitions(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        pending.extend(child for child in ast.iter_child_nodes(node) if not isinstance(child, _DEFINITIONS))
