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
from inplace_check.rewrites.writes import Write, is_inplace_name, parse_write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.LEAF_WRITE or not is_update(write, fault):
        return
    refused = [w for other in fault.conflicts if other.code is Code.LEAF_WRITE for w in other.writes]
    parsed = [found for writing in refused if (found := parse_write(writing, Code.LEAF_WRITE, fault.live))]
    updates = {_with_its_loop(other.statement) for other in parsed if is_update(other, fault)}
    own = _with_its_loop(write.statement)
    block = syntax.block_of(own)
    first = last = block.index(own)
    updates |= {statement for statement in block if _goes_on_with(write, statement)}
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
        Rank.GOOD if _is_part_of_forward(write) else Rank.BEST,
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
    if not is_trained and not write.is_for_others:
        return False
    if write.facts.updates_parameter and _ends_the_step(write, base):
        return True
    others = (node for node in flow.differentiable(_written(write)) if isinstance(node, ast.Name | ast.Attribute))
    whole = (node for node in others if fault.live.value(syntax.parent(node)) is None)
    values = (fault.live.value(node) for node in whole if syntax.spelling(node) != syntax.spelling(base))
    return not any(tensor.requires_grad for value in values for tensor in live.tensors_of(value))


def _ends_the_step(write: Write, base: ast.expr) -> bool:
    """As a soft update does: what it mixes in needs gradients, but no loss of this step reads the result."""
    if isinstance(base, ast.Name) and any(base.id in flow.set_in(loop.target) for loop in _for_loops(write)):
        return not variables.is_read_after(write.statement, base.id) or _follows_backward(write)
    return _follows_backward(write)


def _for_loops(write: Write) -> list[ast.For]:
    return [loop for loop in syntax.loops_round(write.node) if isinstance(loop, ast.For)]


def _follows_backward(write: Write) -> bool:
    calls = flow.gradient_calls(syntax.enclosing(write.node)[-1])
    own = [call for call in calls if syntax.scope_of(call) is syntax.scope_of(write.node)]
    return bool(own) and all(syntax.start(call) < syntax.start(write.node) for call in own)


def _is_part_of_forward(write: Write) -> bool:
    """Arithmetic on a weight inside a layer, such as masking or normalising, is usually meant to be differentiated."""
    is_arithmetic = write.facts.call.operation.strip("_") in ("add", "sub", "mul", "div")
    in_forward = getattr(syntax.scope_of(write.node), "name", "") == "forward"
    return write.computes_from_parameter or (is_arithmetic and in_forward)


def _goes_on_with(write: Write, statement: ast.stmt) -> bool:
    """A further write to the same tensor, such as a clamp after the step."""
    call = getattr(statement, "value", None)
    is_method = isinstance(statement, ast.Expr) and is_inplace_name(syntax.callee(call))
    target = statement.target if isinstance(statement, ast.AugAssign) else syntax.receiver(call) if is_method else None
    return bool(target and write.target and flow.path_of(target) == flow.path_of(write.target))


def _written(write: Write) -> ast.AST:
    return getattr(write.statement, "value", write.statement)


def _with_its_loop(statement: ast.stmt) -> ast.stmt:
    """`for p in parameters: p -= ...` goes under `no_grad` as a whole."""
    above = syntax.parent(statement)
    if not isinstance(above, ast.For) or above.body != [statement]:
        return statement
    return above if flow.set_in(above.target) & flow.variables_in(statement) else statement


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
