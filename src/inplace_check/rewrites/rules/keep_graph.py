"""Keep the graph for a second backward pass in the same step.

This is what `retain_graph=True` is for. It is offered only where no step in between changes the weights of that graph.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, staleness, syntax, training, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.SECOND_BACKWARD:
        return
    frames = [node for call in fault.conflict.earlier_backwards for node in syntax.frames_of(call)[:1]]
    passes = [node for node in frames if isinstance(node, ast.Call) and syntax.callee(node) in ("backward", "grad")]
    is_one_round = training.orders(fault) or (passes and all(_trains_nothing(call, fault) for call in passes))
    is_fixed = not any(conflict.writes for conflict in fault.conflicts) and any(
        crossing.kind == "invariant" and staleness.is_untrained(crossing, fault)
        for crossing in staleness.crossings(fault)
    )
    if is_one_round or is_fixed:
        yield Change(
            "Keep the graph for the next backward pass",
            "A backward pass frees what the forward pass saved, unless `retain_graph=True` says that another follows.",
            [splice for call in passes for splice in building.add_keyword(call, "retain_graph", "True")],
            Rank.GOOD if is_one_round else Rank.LAST,
        )


def _trains_nothing(backward: ast.Call, fault: Fault) -> bool:
    """Repeated passes with no update between them, as for the rows of a Jacobian."""
    loops = syntax.loops_round(backward)
    if not loops or fault.saves_in(loops[0]):
        return syntax.is_deferred(backward)
    updates = (s for s in syntax.find(loops[0], ast.stmt) if variables.gradient_switch(s) or ".data" in syntax.text(s))
    return not training.optimizer_stepped(loops[0], fault.live) and not any(updates)


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "Two losses share one forward pass.",
            setup="w = torch.randn(3, requires_grad=True)",
            before="""
                h = w.tanh()
                h.sum().backward()
                h.square().sum().backward()
            """,
            after="""
                h = w.tanh()
                h.sum().backward(retain_graph=True)
                h.square().sum().backward()
            """,
        ),
    ),
)
