"""Leave out a needless `requires_grad=True`.

A tensor that is only there to be filled needs no such flag: it joins the graph when a value with a gradient is written
into it. The flag makes it a leaf, which must not be written to.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, flow, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice, replace

_BLANK = {"zeros", "ones", "empty", "eye", "full"}


def propose(fault: Fault) -> Iterator[Change]:
    holder = fault.writes[0].holder if fault.writes else None
    if fault.conflict.code is not Code.LEAF_WRITE or holder is None or flow.is_trained(holder, fault.live):
        return
    for made in (variables.last_value(holder), *syntax.frames_of(fault.conflict.created_at)[:1]):
        if made is not None and (splices := _without_flag(made)) and _is_blank(made):
            yield Change(
                "Leave out `requires_grad=True`",
                f"`{fault.writes[0].name}` only collects results, and joins the graph when they are written to it.",
                splices,
                Rank.BEST,
                leftovers=f"`{fault.writes[0].name}` gets no `.grad` of its own, which nothing reads.",
            )
            return


def _without_flag(made: ast.AST) -> list[Splice]:
    for call in syntax.find(made, ast.Call):
        if flag := syntax.keyword(call, "requires_grad"):
            return building.drop_argument(call, flag)
        if syntax.callee(call) == "requires_grad_" and (tensor := syntax.receiver(call)):
            return replace(call, syntax.text(tensor))
    return []


def _is_blank(made: ast.AST) -> bool:
    """Filled with a constant, as against data whose gradient someone may want."""
    for call in syntax.find(made, ast.Call):
        if syntax.callee(call).removeprefix("new_").removesuffix("_like") in _BLANK:
            return True
        if syntax.callee(call) == "tensor" and call.args:
            return all(number.value in (0, 1) for number in syntax.find(call.args[0], ast.Constant))
    return False


RULE = Rule(
    Family.REFUSAL,
    propose=propose,
    examples=(
        Example(
            "Results are collected in a tensor of zeros.",
            setup="w = torch.randn(3, requires_grad=True)",
            before="""
                powers = torch.zeros(2, 3, requires_grad=True)
                for k in range(2):
                    powers[k] = w ** (k + 1)
                powers.sum().backward()
            """,
            after="""
                powers = torch.zeros(2, 3)
                for k in range(2):
                    powers[k] = w ** (k + 1)
                powers.sum().backward()
            """,
        ),
    ),
)
