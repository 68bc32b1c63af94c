"""Call `backward()` before `step()`.

A step that stands before its own backward pass uses the previous round's gradients, and changes the weights that
backward is about to read.
"""

from __future__ import annotations

from collections.abc import Iterator

from inplace_check.rewrites import flow, layout, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule


def propose(fault: Fault) -> Iterator[Change]:
    orders = training.orders(fault)
    if len(orders) != 1 or not any(write.optimizer for write in fault.conflict.writes):
        return
    (order,) = orders
    block = syntax.block_of(order.spoiler)
    is_first = not any(flow.backward_calls(statement) for statement in block[: block.index(order.victim)])
    is_step = syntax.callee(getattr(order.spoiler, "value", None)) == "step"
    if is_first and is_step and not fault.conflict.earlier_backwards:
        yield Change(
            "Run the backward pass before the step",
            "The step needs this round's gradients, and backward needs the weights from before the step.",
            [*layout.remove(order.spoiler), *layout.insert_after(order.victim, layout.code_of(order.spoiler))],
            predicts="Each step now uses the gradients of its own round, instead of those of the round before.",
        )


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The two lines are the wrong way round.",
            setup="""
                net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
                opt, x = torch.optim.SGD(net.parameters(), 0.1), torch.randn(5, 3)
            """,
            before="""
                for step in range(3):
                    loss = net(x).square().mean()
                    opt.step()
                    opt.zero_grad()
                    loss.backward()
            """,
            after="""
                for step in range(3):
                    loss = net(x).square().mean()
                    opt.zero_grad()
                    loss.backward()
                    opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
