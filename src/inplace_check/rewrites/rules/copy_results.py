"""Copy a result under its own name.

An operation with several results, such as an SVD, or one that works in place, has no single expression to which
`.clone()` could be added. The copy follows on the next line.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.facts import Saving
from inplace_check.rewrites import building, flow, layout, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.copy_at_save import COPY_FOR_BACKWARD
from inplace_check.rewrites.writes import editable_frame, is_inplace_name


def propose(fault: Fault) -> Iterator[Change]:
    results = [_results(save, fault) for save in fault.conflict.saves]
    if results and all(results):
        lines = {
            syntax.statement_of(found[0]): "\n".join(f"{syntax.text(r)} = {building.called(r, 'clone')}" for r in found)
            for found in results
        }
        yield Change(
            COPY_FOR_BACKWARD,
            "Backward keeps the result itself, and the later write then goes to a copy of it.",
            [splice for statement, code in lines.items() for splice in layout.insert_after(statement, code)],
            Rank.FALLBACK,
        )


def _results(save: Saving, fault: Fault) -> list[ast.expr]:
    node = editable_frame(save.call)
    if save.role != "result" or node is None:
        return []
    above = syntax.parent(node)
    found: list[ast.expr]
    if isinstance(node, ast.AugAssign):
        found = [node.target]
    elif isinstance(above, ast.Expr) and is_inplace_name(syntax.callee(node)) and (tensor := syntax.receiver(node)):
        found = [tensor]
    elif isinstance(above, ast.Assign) and isinstance(above.targets[0], ast.Tuple):
        found = [target for target in flow.stores(above.targets[0]) if syntax.spelling(target) != "_"]
    else:
        return []
    found = [result for result in found if isinstance(result, ast.Name | ast.Attribute)]
    holders = [write.holder for write in fault.writes if write.holder]
    written = {flow.path_of(node) for holder in holders for node in (holder, *variables.lineage(holder))}
    for frame in (frame for write in fault.conflict.writes for frame in syntax.frames_of(write.call)[1:]):
        written |= flow.variables_in(frame) if syntax.scope_of(frame) is syntax.scope_of(node) else set()
    found = [result for result in found if flow.path_of(result) in written] or found
    return found if all(map(variables.can_rebind, found)) else []


RULE = Rule(
    Family.OVERWRITE,
    propose=propose,
    examples=(
        Example(
            "A helper flips a sign in one factor of a decomposition.",
            setup="""
                a = torch.randn(3, 3, requires_grad=True)

                def flip_last(m):
                    m[-1] *= -1
            """,
            before="""
                q, r = torch.linalg.qr(a)
                flip_last(r)
                (q @ r).sum().backward()
            """,
            after="""
                q, r = torch.linalg.qr(a)
                r = r.clone()
                flip_last(r)
                (q @ r).sum().backward()
            """,
        ),
    ),
)
