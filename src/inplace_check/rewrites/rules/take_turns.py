"""Give each optimizer in a loop its own gradients, and step them all afterwards.

Where a loop goes over agents or losses that share one forward pass, each turn's step spoils the graph for the next.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, flow, layout, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule


def propose(fault: Fault) -> Iterator[Change]:
    for repeat in staleness.rounds(fault):
        loop, backward = repeat.loop, repeat.backward
        if not isinstance(loop, ast.For) or not isinstance(backward, ast.Call) or syntax.callee(backward) != "backward":
            continue
        optimizer = training.optimizer_stepped(repeat.step, fault.live)
        owner = training.owner_of(syntax.statement_of(backward), fault)
        turn = flow.set_in(loop.target)
        if not optimizer or not owner or repeat.step not in loop.body or not flow.variables_in(optimizer) & turn:
            continue
        if flow.variables_in(repeat.step) & (flow.rebound_in(loop) - turn):
            continue
        head = f"for {syntax.text(loop.target)} in {building.value(loop.iter)}:\n{layout.indent_step(loop)}"
        yield Change(
            "Step after the last backward pass",
            "All gradients are then taken at the weights that the forward pass used, and `inputs=` gives each "
            "optimizer only the gradients of its own loss.",
            [
                *building.add_keyword(backward, "inputs", owner.inputs),
                *layout.remove(repeat.step),
                *layout.insert_after(loop, head + layout.code_of(repeat.step)),
            ],
            predicts="Each loss now adds to `.grad` only where its own optimizer reads it.",
        )
        return


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "Two agents are judged by their joint action.",
            setup="""
                agents = [nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)) for _ in range(2)]
                opts, x = [torch.optim.SGD(agent.parameters(), 0.1) for agent in agents], torch.randn(3)
            """,
            before="""
                joint = agents[0](x) * agents[1](x)
                for goal, opt in enumerate(opts):
                    opt.zero_grad()
                    (joint - goal).square().backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                joint = agents[0](x) * agents[1](x)
                for goal, opt in enumerate(opts):
                    opt.zero_grad()
                    (joint - goal).square().backward(retain_graph=True, inputs=opt.param_groups[0]["params"])
                for goal, opt in enumerate(opts):
                    opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
