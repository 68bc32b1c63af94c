"""Code that may rely on a write: it reads the same memory afterwards, under a name that a new tensor would not reach.

A replay that runs the whole cell shows whether it does. One that ends early may never get to that code.
"""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterator

from inplace_check.rewrites import flow, syntax, variables
from inplace_check.rewrites.writes import Write

# Reading these tells nothing about a tensor's values.
_METADATA = frozenset({"shape", "size", "dim", "ndim", "dtype", "device", "numel", "grad"})


def onlooker_of(write: Write, *, is_rebound: bool) -> str | None:
    """In words. With `is_rebound`, the written variable itself is given the new tensor."""
    written = write.holder or (write.target and variables.base_of(write.target))
    if write.facts.updates_parameter and write.facts.tracked:
        return f"the next step starts from `{write.name}`"
    if not isinstance(written, ast.Name):
        return None
    names = {each.id for each in (*variables.lineage(written), *_views_of(written)) if isinstance(each, ast.Name)}
    reads = [(name, write.node) for name in sorted(names - {written.id})]
    reads += [] if is_rebound else [(written.id, write.node)]
    reads += _passed_by_callers(write, written) if variables.is_argument(written) else []
    for name, node in reads:
        if use := _read_after(node, name):
            return f"line {use.lineno} of {syntax.source_of(use).origin.label} reads `{name}` after the write"
    return None


def _views_of(name: ast.Name) -> Iterator[ast.expr]:
    """The variables that were made views of this one, since it last got a tensor."""
    binding, uses = variables.last_binding(name), variables.occurrences(syntax.scope_of(name), name.id)
    first = bisect.bisect_right(uses, syntax.start(binding), key=syntax.start) if binding else 0
    for use in uses[first : bisect.bisect_left(uses, syntax.start(name), key=syntax.start)]:
        statement = syntax.statement_of(use)
        for target in flow.stores(statement) if isinstance(statement, ast.Assign) else ():
            if variables.base_of(variables.assigned_value(target) or vars(statement)["value"]) is use:
                yield target


def _passed_by_callers(write: Write, written: ast.Name) -> list[tuple[str, ast.AST]]:
    """The variable behind the argument, at the call that the replay met and at each other call by name."""
    function, frames = syntax.scope_of(written), syntax.frames_of(write.facts.call)
    parameter = syntax.spelling([written, *variables.lineage(written)][-1])
    position = syntax.parameters(function).index(parameter) - isinstance(syntax.parent(function), ast.ClassDef)
    named = (call for top in dict.fromkeys(map(syntax.module_of, frames)) for call in syntax.find(top, ast.Call))
    calls = [*frames[1:2], *(call for call in named if syntax.callee(call) == getattr(function, "name", None))]
    found: list[tuple[str, ast.AST]] = []
    for call in calls:
        if isinstance(call, ast.Call) and position >= 0:
            keyword = syntax.keyword(call, parameter)
            given = [keyword.value] if keyword else call.args[position : position + 1]
            found += [(base.id, call) for base in map(variables.base_of, given) if isinstance(base, ast.Name)]
    return found


def _read_after(node: ast.AST, name: str) -> ast.Name | None:
    """The first read of the variable's values after the node, unless it is given another tensor first."""
    uses = variables.occurrences(syntax.scope_of(node), name)
    own = syntax.statement_of(node)
    rebinding: ast.stmt | None = own if isinstance(own, ast.Assign) and name in flow.rebound_in(own) else None
    for index in range(bisect.bisect_left(uses, syntax.end(node), key=syntax.start), len(uses)):
        use = uses[index]
        if rebinding is not None and not syntax.is_within(use, rebinding):
            return None
        if isinstance(use.ctx, ast.Store) and not isinstance(syntax.parent(use), ast.AugAssign):
            rebinding = syntax.statement_of(use)
        elif getattr(syntax.parent(use), "attr", None) not in _METADATA and syntax.scope_of(use) is syntax.scope_of(
            node
        ):
            return use
    return None
