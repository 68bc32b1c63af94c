"""Step after the last backward pass.

All gradients are then taken at the weights that the forward pass used. `backward(inputs=...)` keeps the later loss out
of the waiting optimizer's gradients; without it the move would run, and train on the sum of both losses.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_check.rewrites import building, flow, layout, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.restrict_backward import own_gradients
from inplace_check.rewrites.splices import Splice


def propose(fault: Fault) -> Iterator[Change]:
    orders = training.orders(fault)
    if not orders or not fault.conflict.writes or len({order.spoiler for order in orders}) > 1:
        return
    order = max(orders, key=lambda order: syntax.start(order.victim))
    earlier = next((s for s in flow.preceding(order.spoiler) if flow.backward_calls(s)), None)
    waiting = earlier and training.owner_of(earlier, fault)
    if not earlier or not waiting or flow.backward_calls(order.spoiler):
        return
    if training.is_zeroed_in(order.between, waiting, fault.live):
        return
    splices: list[Splice] = []
    owners = []
    for call in (call for statement in (*order.between, order.victim) for call in flow.backward_calls(statement)):
        owner = training.owner_of(syntax.statement_of(call), fault)
        if not owner or owner.name == waiting.name or owner.parameters & waiting.parameters:
            return
        splices += building.add_keyword(call, "inputs", owner.inputs)
        owners.append(owner)
    if not owners:
        return
    if not training.is_zeroed_in(_after(earlier, order.victim), owners[0], fault.live):
        splices += building.add_keyword(flow.backward_calls(earlier)[-1], "inputs", waiting.inputs)
    moved = [order.spoiler, *itertools.takewhile(lambda s: _is_scheduler_step(s, fault), order.between)]
    splices += [splice for statement in moved for splice in layout.remove(statement)]
    splices += layout.insert_after(order.victim, "\n".join(map(layout.code_of, moved)))
    yield Change(
        "Step after the last backward pass",
        "Both gradients are then taken at the weights that the forward pass used, and `inputs=` gives each network "
        "only the gradients of its own loss.",
        splices,
        Rank.BEST,
        predicts=own_gradients(owners[0]),
    )


def _after(first: ast.stmt, last: ast.stmt) -> list[ast.stmt]:
    return list(itertools.takewhile(lambda statement: statement is not first, flow.preceding(last)))


def _is_scheduler_step(statement: ast.stmt, fault: Fault) -> bool:
    is_step = syntax.callee(getattr(statement, "value", None)) == "step" and isinstance(statement, ast.Expr)
    return is_step and not training.optimizer_stepped(statement, fault.live)


GAN = """
    G, D = nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)
    real, noise = torch.randn(5, 3), torch.randn(5, 2)
"""

RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "A GAN's generator loss goes through the discriminator, which has just been updated.",
            setup=GAN,
            before="""
                score = D(G(noise))
                opt_d.zero_grad()
                (score - D(real)).mean().backward(retain_graph=True)
                opt_d.step()
                opt_g.zero_grad()
                (-score).mean().backward()
                opt_g.step()
            """,
            after="""
                score = D(G(noise))
                opt_d.zero_grad()
                (score - D(real)).mean().backward(retain_graph=True)
                opt_g.zero_grad()
                (-score).mean().backward(inputs=list(G.parameters()))
                opt_d.step()
                opt_g.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
