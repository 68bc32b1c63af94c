"""Join the new slice to the rest with `torch.cat`, or stack the new columns.

This fits where the first or last part of a tensor is computed from itself, and where all its columns are.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, layout, syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import replace
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    statement, target = write.statement, write.target
    if not isinstance(target, ast.Subscript) or write.holder is not target.value or write.is_for_others:
        return
    name, dim = fault.live.torch_name(target), _axis(target)
    if name is None or dim is None or write.is_doubtful or syntax.loops_round(statement):
        return
    if len(fault.writes) == 1 and (parts := _with_rest(statement, target)):
        function, splices = "cat", []
    elif columns := _all_columns(statement, target, dim, fault):
        function, parts = "stack", [syntax.text(column.value) for column in columns]
        splices = [splice for column in columns[1:] for splice in layout.remove(column)]
    else:
        return
    splices += replace(statement, f"{syntax.text(target.value)} = {name}.{function}([{', '.join(parts)}], dim={dim})")
    yield Change(
        f"Build the tensor with `{name}.{function}`",
        f"Assigning to a part of `{write.name}` counts as overwriting all of it; `{function}` makes a new tensor.",
        splices,
        Rank.BEST if fault.saves_in(statement) else Rank.GOOD,
        leftovers=write.spares_others,
        rebinds=write.rebinding,
    )


def _axis(target: ast.Subscript) -> int | None:
    """The one axis that the index narrows, which must be the last one written."""
    *leading, _ = syntax.indices(target)
    if len(leading) == 1 and syntax.is_constant(leading[0], Ellipsis):
        return -1
    return len(leading) if all(syntax.spelling(index) == ":" for index in leading) else None


def _with_rest(statement: ast.stmt, target: ast.Subscript) -> list[str] | None:
    part = syntax.indices(target)[-1]
    if not isinstance(part, ast.Slice) or part.step or bool(part.lower) == bool(part.upper):
        return None
    if isinstance(statement, ast.AugAssign):
        new = building.combined(syntax.text(target), statement)
    elif isinstance(statement, ast.Assign) and statement.targets == [target]:
        # Only a value made from the slice itself is sure to have its shape.
        if syntax.spelling(target) not in map(syntax.spelling, syntax.find(statement.value, ast.Subscript)):
            return None
        new = syntax.text(statement.value)
    else:
        return None
    head = syntax.text(target)[: syntax.start(part) - syntax.start(target)]
    if part.lower:
        return [f"{head}:{syntax.text(part.lower)}]", new]
    return [new, f"{head}{syntax.text(part.upper or part)}:]"]


def _all_columns(first: ast.stmt, target: ast.Subscript, dim: int, fault: Fault) -> list[ast.Assign] | None:
    """The statements `x[:, 0] = ...`, `x[:, 1] = ...` and so on, if none reads a column that is already new."""
    shape, block = fault.conflict.shape, syntax.block_of(first)
    if not shape or dim >= len(shape) or shape[dim] > 4:
        return None
    head = syntax.spelling(target).removesuffix("0]")
    wanted = [f"{head}{column}]" for column in range(shape[dim])]
    columns = [found for found in block[block.index(first) :][: len(wanted)] if isinstance(found, ast.Assign)]
    if [syntax.spelling(column.targets[0]) for column in columns] != wanted:
        return None
    for number, column in enumerate(columns):
        uses = [use for use in syntax.walk(column.value) if syntax.spelling(use) == syntax.spelling(target.value)]
        if not uses or any(syntax.spelling(syntax.parent(use) or use) not in wanted[number:] for use in uses):
            return None
    return None if any("#" in layout.code_of(column) for column in columns[1:]) else columns


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "The last columns are scaled by another column of the same tensor.",
            setup="w = torch.randn(3, 5, requires_grad=True)",
            before="""
                rows = 2 * w
                rows[:, 2:] *= rows[:, 1:2]
                rows.sum().backward()
            """,
            after="""
                rows = 2 * w
                rows = torch.cat([rows[:, :2], rows[:, 2:] * rows[:, 1:2]], dim=1)
                rows.sum().backward()
            """,
        ),
        Example(
            "Each column gets its own activation.",
            setup="w = torch.randn(3, 2, requires_grad=True)",
            before="""
                out = 2 * w
                out[:, 0] = out[:, 0].sin()
                out[:, 1] = out[:, 1].cos()
                out.sum().backward()
            """,
            after="""
                out = 2 * w
                out = torch.stack([out[:, 0].sin(), out[:, 1].cos()], dim=1)
                out.sum().backward()
            """,
        ),
    ),
)
