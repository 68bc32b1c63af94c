"""Copy where the value is read out of its buffer.

Where a variable holds a slice of a buffer, or a tensor made from a NumPy array, one copy at that source serves every
operation that uses the variable.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.copy_at_save import saved_expressions

_PARTS = ("chunk", "split", "unbind", "tensor_split")


def propose(fault: Fault) -> Iterator[Change]:
    saves = fault.conflict.saves
    places = [saved_expressions(save, fault) for save in saves if save.role != "result"]
    if not saves or len(places) < len(saves) or not all(places):
        return
    reads = [_source(node, fault) for found in places for node in found]
    if any(_is_read_out(node) for node in reads):
        yield Change(
            "Copy the value where it is read",
            f"`{syntax.spelling(reads[0])}` shares its memory with a tensor that is written later; a copy does not.",
            [splice for node in reads for splice in building.then_call(node, "clone")],
            Rank.GOOD,
        )


def _source(node: ast.expr, fault: Fault) -> ast.expr:
    """Follows a variable back to the slice or attribute that it was given."""
    base = node
    while (inner := variables.viewed(base)) is not None and not _is_read_out(base):
        base = inner
    if not isinstance(base, ast.Name) or any(write.name == base.id for write in fault.writes):
        return node
    values = [variables.assigned_value(binding) for binding in variables.bindings(syntax.scope_of(base), base.id)]
    shared = [value for value in values if value is not None and _is_shared(value)]
    if len(shared) != 1 or syntax.start(shared[0]) > syntax.start(node):
        return node
    return found if _is_read_out(found := _source(shared[0], fault)) else node


def _is_shared(value: ast.expr) -> bool:
    return syntax.callee(value) not in _PARTS and syntax.is_variable(variables.base_of(value))


def _is_read_out(node: ast.expr) -> bool:
    """A slice, a tensor made from an array, or an attribute that is given a local name."""
    if isinstance(node, ast.Attribute) and variables.viewed(node) is None:
        return isinstance(syntax.parent(node), ast.Assign | ast.Tuple)
    if syntax.callee(node) in ("from_numpy", "as_tensor"):
        return True
    is_key = isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", None), str)
    return isinstance(node, ast.Subscript) and not is_key


RULE = Rule(
    Family.OVERWRITE,
    propose=propose,
    examples=(
        Example(
            "A window on a buffer is used twice, while the buffer is being filled.",
            setup="w = torch.randn(2, requires_grad=True)",
            before="""
                y = torch.ones(6)
                for t in range(2, 6):
                    past = y[t - 2 : t]
                    y[t] = past @ w + 0.1 * past.norm()
                y.sum().backward()
            """,
            after="""
                y = torch.ones(6)
                for t in range(2, 6):
                    past = y[t - 2 : t].clone()
                    y[t] = past @ w + 0.1 * past.norm()
                y.sum().backward()
            """,
        ),
        Example(
            "A NumPy array is refilled for each batch. PyTorch raises nothing, and the gradients are wrong.",
            setup="""
                import numpy as np

                w, staging = torch.randn(3, requires_grad=True), np.zeros(3, dtype="float32")
            """,
            before="""
                loss = 0
                for step in range(3):
                    staging[:] = step
                    batch = torch.from_numpy(staging)
                    loss = loss + batch @ w
                loss.backward()
            """,
            after="""
                loss = 0
                for step in range(3):
                    staging[:] = step
                    batch = torch.from_numpy(staging).clone()
                    loss = loss + batch @ w
                loss.backward()
            """,
        ),
    ),
)
