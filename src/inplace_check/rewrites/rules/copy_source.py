"""Copy the source of a write that overlaps its destination.

PyTorch refuses to read and write the same elements in one operation, since the result would depend on their order.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.OVERLAPPING_OPERAND or write.target is None:
        return
    if isinstance(write.node, ast.Call):
        given = [argument for argument in write.node.args if argument is not write.target]
    else:
        value = variables.assigned_value(write.target) or getattr(write.statement, "value", None)
        given = [value] if value else []
    sources = [argument for argument in given if syntax.is_variable(variables.base_of(argument))]
    same = [argument for argument in sources if syntax.spelling(variables.base_of(argument)) == write.name]
    if sources := same or sources[-1:]:
        yield Change(
            "Copy the source first",
            f"`{syntax.spelling(sources[0])}` shares elements with what is being written; its copy does not.",
            [splice for source in sources for splice in building.then_call(source, "clone")],
            Rank.GOOD,
        )


RULE = Rule(
    Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "A tensor is shifted along itself.",
            setup="w = torch.randn(5, requires_grad=True)",
            before="""
                x = 2 * w
                x[1:] = x[:-1]
                x.square().sum().backward()
            """,
            after="""
                x = 2 * w
                x[1:] = x[:-1].clone()
                x.square().sum().backward()
            """,
        ),
    ),
)
