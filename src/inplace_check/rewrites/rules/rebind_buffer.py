"""Give the buffer's name a new tensor, instead of copying into the old one.

A state that `forward` updates with `copy_` is the very tensor that backward saved. A module's buffer stays registered
when it is assigned to.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import replace
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    holder, value = write.holder, _whole_new_value(write)
    if holder is None or value is None or write.is_for_others or write.facts.updates_parameter:
        return
    is_shared = syntax.is_variable(variables.base_of(value))
    is_untracked = variables.without_gradients(write.node) or ".data" in syntax.spelling(write.target or holder)
    methods = ["detach"] * bool(is_untracked and (is_shared or not variables.without_gradients(write.node)))
    methods += ["clone"] * (is_shared and (bool(is_untracked) or not isinstance(value, ast.Name)))
    new = building.called(value, *methods) if methods else building.value(value)
    yield Change(
        "Assign a new tensor instead of copying into the old one",
        f"`{write.name}` then names the new values, and backward keeps the tensor with the old ones.",
        replace(write.statement, f"{syntax.text(holder)} = {new}"),
        Rank.LAST if write.is_doubtful else Rank.BEST if len(fault.writes) == 1 else Rank.FALLBACK,
        leftovers=write.spares_others,
    )


def _whole_new_value(write: Write) -> ast.expr | None:
    """`v` in `x.copy_(v)`, `x.data.copy_(v)` and `x[:] = v`."""
    statement, target = write.statement, write.target
    if target is None or syntax.spelling(target).removeprefix(write.name) not in _WHOLE:
        return None
    if isinstance(statement, ast.Assign) and statement.targets == [target]:
        return None if syntax.is_number(statement.value) else statement.value
    call = write.node
    is_copy = isinstance(call, ast.Call) and syntax.callee(call) == "copy_" and syntax.receiver(call) is target
    is_statement = isinstance(syntax.parent(call), ast.Expr)
    return call.args[0] if is_copy and is_statement and isinstance(call, ast.Call) and call.args else None


_WHOLE = ("", ".data", "[:]", "[...]", ".data[:]", ".data[...]")

RULE = Rule(
    Family.OVERWRITE,
    rewrite=rewrite,
    examples=(
        Example(
            "A module stores its last state for the next call.",
            setup="x = torch.randn(3)",
            before="""
                class Cell(nn.Linear):
                    def forward(self, x):
                        h = torch.tanh(super().forward(self.h) + x)
                        with torch.no_grad():
                            self.h.copy_(h)
                        return h

                cell = Cell(3, 3)
                cell.register_buffer("h", torch.ones(3))
                cell(x).sum().backward()
            """,
            after="""
                class Cell(nn.Linear):
                    def forward(self, x):
                        h = torch.tanh(super().forward(self.h) + x)
                        with torch.no_grad():
                            self.h = h.detach().clone()
                        return h

                cell = Cell(3, 3)
                cell.register_buffer("h", torch.ones(3))
                cell(x).sum().backward()
            """,
        ),
    ),
)
