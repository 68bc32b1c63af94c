"""Update a parameter under `torch.no_grad()`.

A gradient step, an initialisation or a clamp is not part of the function being differentiated. Under `no_grad` the
tensor stays the leaf whose `.grad` is filled; `w = w - lr * w.grad` would lose it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import flow, layout, live, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import Write, parse_write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.LEAF_WRITE or not is_update(write, fault):
        return
    refused = [w for other in fault.conflicts if other.code is Code.LEAF_WRITE for w in other.writes]
    parsed = [found for writing in refused if (found := parse_write(writing, Code.LEAF_WRITE, fault.live))]
    updates = {_with_its_loop(other.statement) for other in parsed if is_update(other, fault)}
    own = _with_its_loop(write.statement)
    block = syntax.block_of(own)
    first = last = block.index(own)
    while first > 0 and block[first - 1] in updates:
        first -= 1
    while last + 1 < len(block) and block[last + 1] in updates:
        last += 1
    torch, imports = fault.torch_for(block[first])
    yield Change(
        "Update under `torch.no_grad()`",
        "The update is not part of the function being differentiated, and the tensor must stay the leaf that gets a "
        "`.grad`.",
        [*imports, *layout.wrap(block[first : last + 1], f"with {torch}.no_grad():")],
        Rank.BEST,
        predicts="Autograd no longer records the update itself, as with an optimizer's step.",
    )


def is_update(write: Write, fault: Fault) -> bool:
    """Changes a tensor that is being trained, in a way through which no gradient is meant to flow."""
    if write.target is None or not isinstance(write.statement, ast.Expr | ast.AugAssign | ast.Assign):
        return False
    if any(path.endswith(".grad") for path in flow.variables_in(write.statement)):
        return True
    base = variables.base_of(write.target)
    is_trained = (write.facts.updates_parameter and write.holder is None) or flow.is_trained(base, fault.live)
    is_in_forward = any(
        getattr(syntax.scope_of(n), "name", "") == "forward" for n in syntax.frames_of(write.facts.call)
    )
    if not (is_trained or write.is_for_others) or (is_in_forward and not syntax.is_number(_written(write))):
        return False
    others = (node for node in flow.differentiable(_written(write)) if isinstance(node, ast.Name | ast.Attribute))
    values = (fault.live.value(node) for node in others if syntax.spelling(node) != syntax.spelling(base))
    return not any(tensor.requires_grad for value in values for tensor in live.tensors_of(value))


def _written(write: Write) -> ast.AST:
    return getattr(write.statement, "value", write.statement)


def _with_its_loop(statement: ast.stmt) -> ast.stmt:
    """`for p in parameters: p -= ...` goes under `no_grad` as a whole."""
    above = syntax.parent(statement)
    return above if isinstance(above, ast.For) and above.body == [statement] else statement


RULE = Rule(
    Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "Gradient descent by hand.",
            setup="w, b = torch.randn(3, requires_grad=True), torch.zeros(1, requires_grad=True)",
            before="""
                for step in range(3):
                    (w.sum() + b - 1).square().sum().backward()
                    w -= 0.1 * w.grad
                    b -= 0.1 * b.grad
                    w.grad = b.grad = None
            """,
            after="""
                for step in range(3):
                    (w.sum() + b - 1).square().sum().backward()
                    with torch.no_grad():
                        w -= 0.1 * w.grad
                        b -= 0.1 * b.grad
                    w.grad = b.grad = None
            """,
        ),
    ),
)
