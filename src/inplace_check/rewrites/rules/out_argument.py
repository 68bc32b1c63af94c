"""Assign the result instead of passing `out=`.

Autograd cannot follow a result into an `out=` tensor, and `out=` overwrites what backward may have saved.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import replace
from inplace_check.rewrites.writes import Write

_TITLE = "Assign the result instead of using `out=`"
_WHY = "`out=` overwrites a tensor in a way that autograd cannot follow; an assignment is safe."


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    call = write.node
    if not isinstance(call, ast.Call) or not (out := syntax.keyword(call, "out")):
        return
    plain, target = building.without_argument(call, out), out.value
    if not isinstance(syntax.parent(call), ast.Expr):
        kept = f"`{syntax.spelling(target)}` keeps its values now; it used to receive the result too."
        yield Change(_TITLE, _WHY, replace(call, plain), leftovers=kept)
    elif write.holder is target and not write.is_for_others:
        splices = replace(call, f"{syntax.text(target)} = {plain}")
        rank = Rank.GOOD if write.is_doubtful else Rank.BEST
        yield Change(_TITLE, _WHY, splices, rank, leftovers=write.spares_others, rebinds=write.rebinding)
    elif isinstance(target, ast.Subscript | ast.Tuple):
        yield Change(_TITLE, _WHY, replace(call, f"{syntax.text(target)} = {plain}"))
    if fault.conflict.code.is_refused_write and not isinstance(target, ast.Tuple):
        yield Change(_TITLE, _WHY, replace(call, f"{building.atom(target)}.copy_({plain})"), Rank.GOOD)


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "A result that needs gradients is written to a preallocated tensor.",
            setup="w, x = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)",
            before="""
                y = torch.empty(3, 3)
                torch.mm(w, x, out=y)
                y.sum().backward()
            """,
            after="""
                y = torch.empty(3, 3)
                y = torch.mm(w, x)
                y.sum().backward()
            """,
        ),
    ),
)
