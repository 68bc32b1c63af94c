"""Detach the other network's output.

Where two losses share a value and each trains a network of its own, the value is a constant to the loss whose network
did not make it. The discriminator sees `fake.detach()`, and the actor `advantage.detach()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from inplace_check.rewrites import building, flow, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.delay_step import GAN

_PLUMBING = ("append", "zip", "enumerate", "reversed", "sum", "list")


def propose(fault: Fault) -> Iterator[Change]:
    for crossing in staleness.crossings(fault):
        earlier = [call for s in flow.preceding(syntax.statement_of(crossing.backward)) for call in _plain(s)]
        if crossing.kind != "order" or not earlier or not isinstance(crossing.backward, ast.Call):
            continue
        first, second = earlier[0], crossing.backward
        theirs = training.makers(first)
        shared = [statement for statement in training.makers(second) if statement in theirs]
        with_graph = [statement for statement in shared if _has_graph(statement, fault)]
        used = set().union(*map(fault.live.parameters_used, with_graph))
        for backward, other in ((second, first), (first, second)):
            owner, maker = (training.owner_of(syntax.statement_of(call), fault) for call in (backward, other))
            if not owner or not maker or owner.name == maker.name or used & owner.parameters:
                continue
            is_known = bool(used & maker.parameters and owner.parameters)
            is_sure = is_known and all(_is_in_sight(statement, fault) for statement in with_graph)
            if uses := _uses(backward, shared, fault):
                name = syntax.spelling(uses[0])
                is_near = all(syntax.module_of(use) is syntax.module_of(backward) for use in uses)
                flag = syntax.keyword(first, "retain_graph")
                splices = [splice for use in uses for splice in building.then_call(use, "detach")]
                yield Change(
                    "Detach the other network's output",
                    f"The loss that trains `{owner.name}` needs only the values of `{name}`, not the graph behind it.",
                    splices + (building.drop_argument(first, flag) if flag else []),
                    Rank.BEST if is_sure and is_near else Rank.GOOD if is_known else Rank.LAST,
                    predicts=f"The loss for `{owner.name}` no longer adds to the gradients of `{maker.name}`, which "
                    "has a loss of its own.",
                )
        return


def _plain(statement: ast.stmt) -> list[ast.Call]:
    return flow.backward_calls(statement) if isinstance(statement, ast.Expr) else []


def _is_in_sight(statement: ast.stmt, fault: Fault) -> bool:
    """Whether we know all the parameters that it uses. A function of the user's could use any."""
    calls = (node for node in flow.differentiable(statement) if isinstance(node, ast.Call))
    unknown = (call for call in calls if not isinstance(fault.live.value(call.func), nn.Module))
    return all(training.is_torch_function(call, fault.live) or syntax.callee(call) in _PLUMBING for call in unknown)


def _has_graph(statement: ast.stmt, fault: Fault) -> bool:
    values = [fault.live.value(target) for target in flow.stores(statement)]
    return not values or not all(value is not None and getattr(value, "is_leaf", True) is True for value in values)


def _uses(backward: ast.Call, shared: list[ast.stmt], fault: Fault) -> list[ast.expr]:
    """Where this loss's own statements take a shared value that leads to a save."""
    stale = flow.downstream([statement for statement in shared if fault.saves_in(statement)], shared)
    names: set[str] = set()
    found = []
    for part in (*training.makers(backward), backward):
        if part in shared:
            names = names | flow.set_in(part) if part in stale else names - flow.set_in(part)
            continue
        read = (node for node in flow.differentiable(part) if isinstance(node, ast.Name | ast.Attribute))
        found += [node for node in read if isinstance(node.ctx, ast.Load) and flow.path_of(node) in names]
        names -= flow.rebound_in(part)
    return list(found)


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The discriminator's backward pass frees the generator's graph.",
            setup=GAN,
            before="""
                fake = G(noise)
                opt_d.zero_grad()
                (D(fake) - D(real)).mean().backward()
                opt_d.step()
                opt_g.zero_grad()
                (-D(fake)).mean().backward()
                opt_g.step()
            """,
            after="""
                fake = G(noise)
                opt_d.zero_grad()
                (D(fake.detach()) - D(real)).mean().backward()
                opt_d.step()
                opt_g.zero_grad()
                (-D(fake)).mean().backward()
                opt_g.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
