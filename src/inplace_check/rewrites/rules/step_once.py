"""Add up the gradients of losses that were all computed first, and step once.

The losses all describe the weights from before the loop, so a step between them spoils the rest.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import flow, layout, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    for crossing in staleness.crossings(fault) if fault.conflict.writes else ():
        loop = crossing.boundary
        if not isinstance(loop, ast.For) or not flow.gradient_inputs(loop.iter) & set(crossing.stale_names):
            continue
        calls = [statement for statement in loop.body if isinstance(statement, ast.Expr)]
        steps = [statement for statement in calls if training.optimizer_stepped(statement, fault.live)]
        zeroings = [statement for statement in calls if syntax.callee(statement.value) == "zero_grad"]
        if not steps or any(flow.variables_in(statement) & flow.rebound_in(loop) for statement in steps + zeroings):
            continue
        splices = [splice for statement in steps + zeroings for splice in layout.remove(statement)]
        splices += layout.insert_after(loop, "\n".join(map(layout.code_of, steps)))
        if zeroings:
            splices += layout.insert_before(loop, "\n".join(map(layout.code_of, zeroings)))
        yield Change(
            "Step once, after all the backward passes",
            "These losses all come from the weights before the loop, so their gradients belong to one step.",
            splices,
            Rank.GOOD,
            predicts="There is now one step on the sum of the losses, instead of one for each.",
        )
        return


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "An episode's losses are collected, and then trained on one by one.",
            setup="""
                net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
                opt = torch.optim.SGD(net.parameters(), 0.1)
            """,
            before="""
                losses = [net(x).square().sum() for x in torch.randn(3, 3)]
                for loss in losses:
                    opt.zero_grad()
                    loss.backward()
                    opt.step()
            """,
            after="""
                losses = [net(x).square().sum() for x in torch.randn(3, 3)]
                opt.zero_grad()
                for loss in losses:
                    loss.backward()
                opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
