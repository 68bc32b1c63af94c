"""Detach what was computed before the loop and serves as data.

Old log-probabilities, advantages, targets and fixed features are numbers to train against. No gradient should flow into
them, but they still carry the graph that made them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_check.rewrites import building, carriers, flow, layout, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice


def propose(fault: Fault) -> Iterator[Change]:
    crossings = [crossing for crossing in staleness.crossings(fault) if crossing.kind == "invariant"]
    splices: list[Splice] = []
    names: list[str] = []
    for crossing in crossings:
        names += crossing.stale_names
        for name in crossing.stale_names:
            splices += _detach(name, crossing.last_maker(name), crossing.boundary, fault)
    is_data = bool(crossings) and all(staleness.has_fresh_path(crossing, fault) for crossing in crossings)
    for repeat in staleness.rounds(fault) if not crossings and not training.orders(fault) else ():
        names = [name for name in carriers.names_in(fault, repeat) if not carriers.is_renewed(name, repeat, fault)]
        if names and isinstance(repeat.loop, syntax.Loop):
            outermost = [loop for loop in syntax.loops_round(repeat.step) if not flow.set_in(loop) & set(names)]
            splices = layout.insert_before(outermost[-1], carriers.detaching(names, repeat.step, fault.live))
            break
    if splices:
        backwards = [training.backward_in(call) for call in fault.conflict.needed_at]
        listed = " and ".join(f"`{name}`" for name in list(dict.fromkeys(names))[:3])
        yield Change(
            "Detach what was computed before the loop",
            f"The loop uses {listed} as data, but backward goes on into the old graph behind it.",
            splices + [splice for backward in backwards for splice in training.without_retain_graph(backward)],
            Rank.BEST if is_data else Rank.FALLBACK if not crossings else Rank.LAST,
            predicts=f"No gradient flows through {listed} any more. Values from before the loop are normally meant as "
            "constants.",
        )


def _detach(name: str, maker: ast.stmt, loop: ast.stmt, fault: Fault) -> list[Splice]:
    is_beside = syntax.module_of(maker) is syntax.module_of(loop)
    if flow.is_head(maker):
        raise layout.Unfit("The value is a loop's variable.")
    is_whole = isinstance(maker, ast.Assign) and [syntax.spelling(target) for target in maker.targets] == [name]
    if is_beside and is_whole and isinstance(maker, ast.Assign) and not _is_container(maker.value, name, fault):
        return building.then_call(maker.value, "detach")
    if is_beside and isinstance(maker, ast.Assign) and (package := fault.live.torch_name(maker)):
        return layout.wrap([maker], f"with {package}.no_grad():")
    recorded = [c.name for c in fault.conflict.carriers if c.name and carriers.container_of(c.name) == name]
    first = next((outer for outer in reversed(syntax.enclosing(loop)) if not syntax.is_within(maker, outer)), loop)
    return layout.insert_before(first, carriers.detaching(recorded or [name], loop, fault.live))


def _is_container(value: ast.expr, name: str, fault: Fault) -> bool:
    is_indexed = any((carrier.name or "").startswith(f"{name}[") for carrier in fault.conflict.carriers)
    is_other = not isinstance(fault.live.spelled(name, value), torch.Tensor | None)
    return is_indexed or is_other or isinstance(value, ast.List | ast.ListComp | ast.Tuple)


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The policy is compared with its own earlier output, as in PPO.",
            setup="""
                policy = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
                opt, x = torch.optim.SGD(policy.parameters(), 0.1), torch.randn(5, 3)
            """,
            before="""
                old = policy(x)
                for epoch in range(3):
                    loss = (policy(x) - old).exp().mean()
                    opt.zero_grad()
                    loss.backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                old = policy(x).detach()
                for epoch in range(3):
                    loss = (policy(x) - old).exp().mean()
                    opt.zero_grad()
                    loss.backward()
                    opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
