"""Give backward a copy of its own.

Copying just before the save always keeps values, whoever writes later, so this is the fallback. It costs one copy each
time the line runs. It is never offered where a graph outlives an optimizer step: there it would train on old weights.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_check.facts import Saving
from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import aliases_in, editable_frame

COPY_FOR_BACKWARD = "Give backward its own copy"
_FIELDS = ("values", "indices")
_SEVERAL = {
    *("max", "min", "median", "mode", "kthvalue", "sort", "topk", "cummax", "cummin", "std_mean", "var_mean"),
    *("svd", "eig", "eigh", "qr", "slogdet"),
}


def propose(fault: Fault) -> Iterator[Change]:
    places = [saved_expressions(save, fault) for save in fault.conflict.saves]
    if places and all(places):
        nodes = [node for found in places for node in found]
        splices = [splice for node in nodes for splice in building.then_call(node, "clone")]
        if fault.conflict.saves[0].role == "result":
            why = "Backward keeps the result itself, and the later write then goes to a copy of it."
        else:
            why = f"Backward then keeps a copy of `{syntax.spelling(nodes[0])}`, which the later write cannot reach."
        yield Change(COPY_FOR_BACKWARD, why, splices, Rank.FALLBACK)


def saved_expressions(save: Saving, fault: Fault) -> list[ast.expr]:
    """The expressions whose values backward keeps."""
    node = editable_frame(save.call)
    if node is None:
        return []
    if save.role == "result":
        # A write from within the same call, such as a hook's, comes before any copy of its result.
        is_too_late = any(node in syntax.frames_of(write.call)[1:] for write in fault.conflict.writes)
        return [] if is_too_late else _result(node)
    operand = syntax.locate(save.operand)
    if isinstance(operand, ast.expr) and _is_read(operand) and syntax.is_within(operand, syntax.statement_of(node)):
        twins = [other for other in _operands(node) if syntax.spelling(other) == syntax.spelling(operand)]
        return twins or [operand]
    if aliases := [alias for alias in aliases_in(save.call, node) if _is_read(alias) and alias is not node]:
        return [_with_views(alias, node) for alias in aliases]
    written = {syntax.spelling(variables.base_of(write.target)) for write in fault.writes if write.target}
    if named := [part for part in _operands(node) if written & _names_for(part)]:
        return named
    # An argument that is computed on the spot has no name for the replay to see.
    given = [part for part in _operands(node) if part is not syntax.receiver(node) and not syntax.is_number(part)]
    unnamed = [part for part in given if not syntax.is_variable(part) and syntax.is_variable(variables.base_of(part))]
    return [] if save.is_parameter else given if len(given) == 1 else unnamed


def _with_views(alias: ast.expr, operation: ast.AST) -> ast.expr:
    """All of `x[t].T`, so that only the part is copied, and as a tensor where `x` is an array."""
    for above in syntax.ancestors(alias):
        if above is operation:
            break
        if isinstance(above, ast.expr) and variables.viewed(above) is alias:
            alias = above
    return alias


def _operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        found = [syntax.receiver(node), *node.args, *(given.value for given in node.keywords)]
    elif isinstance(node, ast.Subscript):
        found = [*syntax.indices(node)]
    else:
        found = [child for child in syntax.children(node) if isinstance(child, ast.expr)]
    return [part for part in found if part is not None and _is_read(part)]


def _names_for(node: ast.expr) -> set[str]:
    base = variables.base_of(node)
    return set(map(syntax.spelling, [base, *variables.lineage(base)]))


def _is_read(node: ast.expr) -> bool:
    return not isinstance(node, ast.Starred | ast.Slice) and not isinstance(getattr(node, "ctx", None), ast.Store)


def _result(operation: ast.AST) -> list[ast.expr]:
    """The operation, or the one of its several results that is picked on the spot, as in `x.max(1).values`."""
    above = syntax.parent(operation)
    is_field = isinstance(above, ast.Attribute) and (above.attr in _FIELDS or not hasattr(torch.Tensor, above.attr))
    is_item = isinstance(above, ast.Subscript) and above.value is operation and syntax.callee(operation) in _SEVERAL
    if isinstance(above, ast.expr) and (is_field or is_item):
        return [above]
    is_unpacked = any(isinstance(target, ast.Tuple) for target in getattr(above, "targets", []))
    return (
        [operation] if isinstance(operation, ast.expr) and not isinstance(above, ast.Expr) and not is_unpacked else []
    )


RULE = Rule(
    Family.OVERWRITE,
    propose=propose,
    examples=(
        Example(
            "A queue is used, and refilled before the backward pass.",
            setup="w, queue = torch.randn(3, requires_grad=True), torch.randn(4, 3)",
            before="""
                def push(row):
                    queue[0] = row

                loss = (queue @ w).sum()
                push(w.detach())
                loss.backward()
            """,
            after="""
                def push(row):
                    queue[0] = row

                loss = (queue.clone() @ w).sum()
                push(w.detach())
                loss.backward()
            """,
        ),
    ),
)
