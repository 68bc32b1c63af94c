"""Store the new tensor back in its list or dict.

A loop that changes each item of a container in place cannot just rebind its loop variable, since the container would
keep the old tensor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice, replace
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    update, item = write.node, write.holder
    if not isinstance(update, ast.AugAssign) or item is not update.target or not isinstance(item, ast.Name):
        return
    binding = variables.last_binding(item)
    loop = syntax.statement_of(binding) if binding else None
    if not binding or not isinstance(loop, ast.For) or not write.is_for_others or variables.without_gradients(update):
        return
    if found := _slot(binding, loop, fault.live):
        slot, splices = found
        yield Change(
            "Store a new tensor in the container",
            f"`{slot} = ...` replaces the item, and leaves the old tensor as backward needs it.",
            splices + replace(update, f"{slot} = {building.combined(item.id, update)}"),
            Rank.GOOD,
        )


def _slot(binding: ast.Name, loop: ast.For, live: Live) -> tuple[str, list[Splice]] | None:
    """How to spell the loop variable's place, and the change to the loop's head that this takes."""
    pair = syntax.parent(binding)
    if isinstance(pair, ast.Tuple) and pair.elts[1:] == [binding] and isinstance(key := pair.elts[0], ast.Name):
        items = variables.iterated(pair, loop.target, loop.iter)
        if syntax.callee(items) == "items" and (container := syntax.receiver(items)):
            return f"{syntax.text(container)}[{key.id}]", []
    container = variables.iterated(binding, loop.target, loop.iter)
    if container is None or not syntax.is_variable(container) or not isinstance(live.value(container), list | None):
        return None
    if syntax.callee(loop.iter) == "enumerate" and isinstance(loop.target, ast.Tuple):
        return f"{syntax.text(container)}[{syntax.text(loop.target.elts[0])}]", []
    index = syntax.fresh_name(loop, "i", "k", "index")
    head = replace(loop.target, f"{index}, {building.atom(loop.target)}")
    return f"{syntax.text(container)}[{index}]", head + replace(loop.iter, f"enumerate({syntax.text(loop.iter)})")


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "An inner gradient step of meta-learning, through which the outer gradient must flow.",
            setup="start = torch.randn(3, requires_grad=True)",
            before="""
                fast = [start.clone()]
                grads = torch.autograd.grad(fast[0].sin().sum(), fast, create_graph=True)
                for weight, grad in zip(fast, grads):
                    weight -= 0.1 * grad
                fast[0].sum().backward()
            """,
            after="""
                fast = [start.clone()]
                grads = torch.autograd.grad(fast[0].sin().sum(), fast, create_graph=True)
                for i, (weight, grad) in enumerate(zip(fast, grads)):
                    fast[i] = weight - 0.1 * grad
                fast[0].sum().backward()
            """,
        ),
    ),
)
