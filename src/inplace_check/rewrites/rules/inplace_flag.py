"""Leave out `inplace=True` in a function call.

`F.relu(x, inplace=True)` saves a little memory by overwriting `x`. Without the flag it returns a new tensor.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from inplace_check.rewrites import building, syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule
from inplace_check.rewrites.splices import replace
from inplace_check.rewrites.writes import Write

SWITCH_OFF = "Switch off `inplace=True`"


def flag_in(call: ast.Call, function: Any) -> ast.keyword | ast.expr | None:
    """The argument for the `inplace` parameter of a function or class, by name or by position."""
    if given := syntax.keyword(call, "inplace"):
        return None if syntax.is_constant(given.value, False) else given
    is_python = inspect.isfunction(function) or inspect.isfunction(getattr(function, "__init__", None))
    names = list(inspect.signature(function).parameters) if is_python else []
    positional = dict(zip(names, call.args, strict=False)).get("inplace")
    return None if syntax.is_constant(positional, False) else positional


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    call = write.node
    if not isinstance(call, ast.Call) or not call.args:
        return
    function = getattr(fault.live.value(syntax.receiver(call)), "__dict__", {}).get(syntax.callee(call))
    if not (flag := flag_in(call, function or fault.live.value(call.func))):
        return
    splices, name = building.switch_off(call, flag), syntax.spelling(call.args[0])
    why = f"With that flag, `{syntax.callee(call)}` overwrites `{name}`; without it, it returns a new tensor."
    kept = f"`{name}` keeps its values now; it used to be overwritten."
    if not isinstance(syntax.parent(call), ast.Expr):
        yield Change(SWITCH_OFF, why, splices, leftovers=kept)
    elif write.holder is call.args[0] and not write.is_for_others:
        splices += replace(call, f"{syntax.text(call.args[0])} = {syntax.text(call)}")
        yield Change(SWITCH_OFF, why, splices, leftovers=write.spares_others, rebinds=write.rebinding)


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "Dropout overwrites the result of a softmax.",
            setup="w = torch.randn(4, 5, requires_grad=True)",
            before="""
                p = w.softmax(1)
                p = F.dropout(p, 0.2, inplace=True)
                p.square().sum().backward()
            """,
            after="""
                p = w.softmax(1)
                p = F.dropout(p, 0.2)
                p.square().sum().backward()
            """,
        ),
    ),
)
