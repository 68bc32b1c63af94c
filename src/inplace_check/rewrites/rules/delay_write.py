"""Move the write after the backward pass.

Weights that are clipped, restored, averaged or loaded between forward and backward can usually wait until backward has
read them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeGuard

from inplace_check.rewrites import flow, layout, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule, family_of


def propose(fault: Fault) -> Iterator[Change]:
    writes = fault.conflict.writes
    if not writes or any(write.in_backward or write.optimizer for write in writes):
        return
    if not (orders := training.orders(fault)):
        return
    moved = sorted({order.spoiler for order in orders}, key=syntax.start)
    last = max((order.victim for order in orders), key=syntax.start)
    block = syntax.block_of(last)
    if any(statement not in block or fault.saves_in(statement) for statement in moved):
        return
    passed = (statement for statement in block[block.index(moved[0]) : block.index(last) + 1] if statement not in moved)
    if any(_depend(statement, other, fault) for statement in passed for other in moved):
        return
    is_weight = any(save.is_parameter or save.role == "internal" for save in fault.conflict.saves)
    is_unusual = family_of(fault.conflict) is Family.STALE_GRAPH or any(write.tracked for write in writes)
    splices = [splice for statement in moved for splice in layout.remove(statement)]
    yield Change(
        "Write after the backward pass",
        "Backward then reads the values that the forward pass used, and nothing has to be copied.",
        splices + layout.insert_after(last, "\n".join(map(layout.code_of, moved))),
        Rank.LAST if is_unusual else Rank.BEST if is_weight else Rank.FALLBACK,
    )


def _depend(statement: ast.stmt, write: ast.stmt, fault: Fault) -> bool:
    """Whether their order matters. A replay may not show it: the failed run has already made the write once."""
    read = flow.variables_in(statement)
    written = flow.set_in(write) | {found.name for found in fault.writes if syntax.is_within(found.node, write)}
    savers = {flow.path_of(node.func) for node in fault.save_frames if _is_model_call(node, fault)}
    uses = (call for call in syntax.find(statement, ast.Call) if syntax.callee(call) not in ("zero_grad", "backward"))
    return bool(
        read & written
        or flow.rebound_in(statement) & flow.variables_in(write)
        or any(flow.path_of(call.func) in savers - {None} for call in uses)
    )


def _is_model_call(node: ast.AST, fault: Fault) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and not training.is_torch_function(node, fault.live)


RULE = Rule(
    Family.OVERWRITE | Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "Weights are clipped through `.data`. PyTorch raises nothing, and the gradients are wrong.",
            setup="net, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), torch.randn(5, 3)",
            before="""
                loss = net(x).mean()
                for p in net.parameters():
                    p.data.clamp_(-0.1, 0.1)  # as in WGAN
                loss.backward()
            """,
            after="""
                loss = net(x).mean()
                loss.backward()
                for p in net.parameters():
                    p.data.clamp_(-0.1, 0.1)  # as in WGAN
            """,
        ),
    ),
)
