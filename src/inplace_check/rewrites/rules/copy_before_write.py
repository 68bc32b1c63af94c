"""Copy once, and write to the copy.

This is the answer to a run of slice assignments, to a helper that changes its argument, and to a mask or index that
is used again. It also mends writes that PyTorch refuses, since a copy is neither a leaf nor a view.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, flow, layout, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    holder, code = write.holder, fault.conflict.code
    if holder is None or write.is_for_others or code in (Code.OVERLAPPING_OPERAND, Code.OUT_ARGUMENT):
        return
    if not write.facts.call.operation or fault.saves_in(write.statement):
        return
    place = earliest_place(write, fault)
    value = variables.last_value(holder)
    if code.is_refused_write and value is not None and _is_just_made(value, place):
        splices = building.then_call(value, "clone")
    else:
        splices = layout.insert_before(place, f"{syntax.text(holder)} = {building.called(holder, 'clone')}")
    is_argument = variables.is_argument(holder)
    is_repeated = any(fault.saves_in(loop) and not flow.backward_calls(loop) for loop in syntax.loops_round(place))
    is_doubtful = write.is_doubtful and variables.without_gradients(place) is variables.without_gradients(write.node)
    is_shared = not isinstance(holder, ast.Name)
    yield Change(
        "Copy the argument before changing it" if is_argument else "Write to a copy",
        f"The writes then go to a copy of `{write.name}`, and the original stays as it is.",
        splices,
        Rank.LAST if is_doubtful or ((is_repeated or is_shared) and not code.is_refused_write) else Rank.GOOD,
        leftovers=write.spares_others,
        rebinds=(place, write.name),
    )


def earliest_place(write: Write, fault: Fault) -> ast.stmt:
    """Where one copy serves every round of the loops round the write, and still gets gradients."""
    place = write.statement
    needs = flow.variables_in(write.holder or write.node)
    for outer in syntax.enclosing(place)[1:]:
        if fault.saves_in(outer) or needs & flow.rebound_in(outer) or flow.backward_calls(outer):
            break
        if isinstance(outer, syntax.Loop) or variables.gradient_switch(outer):
            place = outer
    return place


def _is_just_made(value: ast.expr, place: ast.stmt) -> bool:
    statement = syntax.statement_of(value)
    block = syntax.block_of(place)
    return statement in block[: block.index(place)] and not syntax.is_variable(value)


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "Several slices of a saved result are overwritten.",
            setup="w = torch.randn(4, 4, requires_grad=True)",
            before="""
                heat = w.sigmoid()
                for edge in (0, -1):
                    heat[edge] = 0
                    heat[:, edge] = 0
                heat.sum().backward()
            """,
            after="""
                heat = w.sigmoid()
                heat = heat.clone()
                for edge in (0, -1):
                    heat[edge] = 0
                    heat[:, edge] = 0
                heat.sum().backward()
            """,
        ),
        Example(
            "A helper changes its argument.",
            setup="w = torch.randn(3, 3, requires_grad=True)",
            before="""
                def off_diagonal(m):
                    m.fill_diagonal_(0)
                    return m.sum()

                off_diagonal(w.exp()).backward()
            """,
            after="""
                def off_diagonal(m):
                    m = m.clone()
                    m.fill_diagonal_(0)
                    return m.sum()

                off_diagonal(w.exp()).backward()
            """,
        ),
        Example(
            "The rows of an expanded tensor are one piece of memory, until it is copied.",
            setup="w = torch.randn(3, 2, requires_grad=True)",
            before="""
                frames = torch.eye(2).expand(3, 2, 2)
                frames[:, 0] = w
                frames.square().sum().backward()
            """,
            after="""
                frames = torch.eye(2).expand(3, 2, 2).clone()
                frames[:, 0] = w
                frames.square().sum().backward()
            """,
        ),
    ),
)
