"""Write to a copy of the leaf, under another name.

The leaf keeps its name and gets its `.grad`, and the rest of the computation goes on with the copy.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, flow, layout, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.copy_before_write import earliest_place
from inplace_check.rewrites.splices import replace


def propose(fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.LEAF_WRITE or not fault.writes or not fault.writes[0].target:
        return
    write = fault.writes[0]
    leaf = write.target and variables.base_of(write.target)
    if not isinstance(leaf, ast.Name | ast.Attribute) or syntax.is_deferred(leaf) or write.is_for_others:
        return
    place, name = earliest_place(write, fault), syntax.spelling(leaf)
    copy = syntax.fresh_name(leaf, name.rpartition(".")[2], f"{name.rpartition('.')[2]}_copy")
    uses = list(_uses(place, name))
    # An update is meant to last, and on a copy it would be lost.
    is_update = any(path.endswith(".grad") for path in flow.variables_in(write.statement)) or any(
        syntax.start(call) < syntax.start(place) for call in flow.gradient_calls(syntax.parent(place) or place)
    )
    is_used = any(not syntax.is_within(use, write.statement) for use in uses)
    if is_used and not is_update:
        is_trained = flow.is_trained(leaf, fault.live)
        kept = f"`{name}` keeps its values; the written ones are in `{copy}`."
        splices = layout.insert_before(place, f"{copy} = {building.called(leaf, 'clone')}")
        yield Change(
            "Write to a copy of the leaf",
            f"`{name}` must keep its values to get a gradient; `{copy}` may be written to, and passes its gradient on.",
            splices + [splice for use in uses for splice in replace(use, copy)],
            Rank.BEST if is_trained else Rank.FALLBACK,
            predicts=f"{kept} Its gradient now passes through the write." if is_trained else None,
            leftovers=None if is_trained else kept,
            rebinds=(place, name),
        )


def _uses(place: ast.stmt, name: str) -> Iterator[ast.expr]:
    """Up to the backward pass, but not where the leaf is meant for its gradient."""
    for statement in syntax.block_of(place)[syntax.position_of(place) :]:
        uses, is_last = _uses_in(statement)
        yield from (use for use in uses.get(name, ()) if not _means_leaf(use))
        if is_last or (name in uses and name in flow.rebound_in(statement)):
            return


@syntax.remembered
def _uses_in(statement: ast.stmt) -> tuple[dict[str, list[ast.expr]], bool]:
    """The variables that it names, and whether it runs backward."""
    uses: dict[str, list[ast.expr]] = {}
    for node in syntax.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute):
            uses.setdefault(syntax.spelling(node), []).append(node)
    return uses, bool(flow.backward_calls(statement))


def _means_leaf(use: ast.expr) -> bool:
    calls = (above for above in syntax.ancestors(use) if isinstance(above, ast.Call))
    is_asked_for = any(
        syntax.callee(call) in ("grad", "backward") and not syntax.is_within(use, (call.args or [call.func])[0])
        for call in calls
    )
    return is_asked_for or getattr(syntax.parent(use), "attr", "") in ("grad", "requires_grad_", "is_leaf")


RULE = Rule(
    Family.REFUSAL,
    propose=propose,
    examples=(
        Example(
            "One element of an input is replaced, and the input's gradient is wanted.",
            setup="x, w = torch.randn(3, requires_grad=True), torch.randn((), requires_grad=True)",
            before="""
                x[0] = 2 * w
                x.square().sum().backward()
                print(x.grad)
            """,
            after="""
                x_copy = x.clone()
                x_copy[0] = 2 * w
                x_copy.square().sum().backward()
                print(x.grad)
            """,
            safety="changes-behavior",
        ),
    ),
)
