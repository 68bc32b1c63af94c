"""Run the forward pass again after the step.

A graph describes the weights as they were. After a step, only a new forward pass gives gradients for the new ones.
A forward pass that stood before the training loop moves into it, and `retain_graph=True` is no longer needed.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import torch

from inplace_check.rewrites import flow, layout, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice
from inplace_check.rewrites.staleness import Crossing


def propose(fault: Fault) -> Iterator[Change]:
    crossings = staleness.crossings(fault)
    splices: list[Splice] = []
    for crossing in crossings:
        again = _to_repeat(crossing, fault)
        if crossing.is_state or not again or any(_gathers_rounds(statement, crossing) for statement in again):
            return
        splices += _repeat(again, crossing)
    if not crossings:
        return
    first = crossings[0]
    names = " and ".join(f"`{name}`" for name in first.stale_names[:3])
    is_data = first.kind == "invariant" and staleness.has_fresh_path(first, fault)
    is_only_freed = first.kind == "order" and not any(conflict.writes for conflict in fault.conflicts)
    yield Change(
        "Run the forward pass in every step" if first.kind == "invariant" else "Run the forward pass again",
        f"The graph behind {names} belongs to the step before; each backward pass needs one made from the current "
        "weights.",
        splices,
        Rank.LAST if is_data or is_only_freed else Rank.GOOD if first.kind == "order" else Rank.BEST,
        predicts=f"The later losses use {names} as computed from the updated weights, not the old ones, which is what "
        "training needs.",
    )


def _to_repeat(crossing: Crossing, fault: Fault) -> list[ast.stmt]:
    stepped = training.stepped_parameters(fault)
    origins = [*crossing.spoiled, *(s for s in crossing.old if _is_outdated(s, crossing, stepped, fault))]
    again = flow.downstream(origins, crossing.old)
    # `x = f(x)` cannot run twice, unless what made the first `x` does too.
    while overwritten := _taken(again) & set().union(*map(flow.set_in, again)):
        makers, _ = flow.feeding(overwritten, crossing.old[: crossing.old.index(again[0])][::-1])
        more = [s for s in crossing.old if s not in again and flow.set_in(s) & overwritten] if makers else []
        if not more:
            return []
        again = flow.downstream([*again, more[-1]], crossing.old)
    return [] if any(flow.backward_calls(s) or flow.is_head(s) or _builds_model(s, fault) for s in again) else again


def _gathers_rounds(statement: ast.stmt, crossing: Crossing) -> bool:
    """It adds up the rounds of an inner loop. Repeated after that loop, it would hold only the last."""
    if all(syntax.is_within(crossing.backward, loop) for loop in syntax.loops_round(statement)):
        return False
    fresh = {
        name
        for other in flow.preceding(statement)
        if syntax.are_siblings(other, statement)
        for name in flow.rebound_in(other)
    }
    return bool((flow.set_in(statement) & flow.variables_in(statement)) - fresh)


def _builds_model(statement: ast.stmt, fault: Fault) -> bool:
    """Running it again would lose the trained weights."""
    targets = flow.stores(statement) if isinstance(statement, ast.Assign) else ()
    return any(isinstance(fault.live.value(target), torch.nn.Module) for target in targets)


def _taken(statements: Sequence[ast.stmt]) -> set[str]:
    """What the statements need from before them."""
    return flow.feeding(set().union(*map(flow.set_in, statements)), statements[::-1])[1]


def _is_outdated(statement: ast.stmt, crossing: Crossing, stepped: set[int], fault: Fault) -> bool:
    """Made from the old weights, although it may have saved none of them."""
    targets = [fault.live.value(target) for target in flow.stores(statement)]
    tensors = [value for value in targets if isinstance(value, torch.Tensor)]
    has_graph = any(not tensor.is_leaf for tensor in tensors)
    if _builds_model(statement, fault) or (tensors and not has_graph):
        return False
    used = set().union(*map(fault.live.parameters_used, _operands(statement)))
    return bool(used & stepped) or (has_graph and crossing.kind == "invariant")


def _operands(statement: ast.stmt) -> list[ast.expr]:
    """The variables and layers through which a gradient may flow."""
    found = (node for node in flow.differentiable(statement) if isinstance(node, ast.expr) and syntax.is_variable(node))
    return [node for node in found if not isinstance(syntax.parent(node), ast.Attribute | ast.Subscript)]


def _repeat(again: list[ast.stmt], crossing: Crossing) -> list[Splice]:
    made = set().union(*map(flow.set_in, again))
    backward = syntax.statement_of(crossing.backward)
    place = next((statement for statement in crossing.new if flow.variables_in(statement) & made), backward)
    if flow.is_head(place):
        raise layout.Unfit("The loop runs over the old values.")
    code = "\n".join(map(layout.code_of, again))
    if crossing.kind == "carried" and syntax.start(place) <= syntax.start(crossing.boundary):
        splices = layout.insert_after(crossing.boundary, code)
    else:
        splices = layout.insert_before(place, code)
    splices += [splice for statement in _unused(again, place, crossing) for splice in layout.remove(statement)]
    return splices + (training.without_retain_graph(crossing.backward) if crossing.kind != "order" else [])


def _unused(again: list[ast.stmt], place: ast.stmt, crossing: Crossing) -> list[ast.stmt]:
    """The originals that nothing reads before their repetition."""
    past = flow.preceding(place)
    tests = [outer.test for outer in syntax.enclosing(place)[1:] if isinstance(outer, ast.If | ast.While)]
    needed = set().union(*map(flow.variables_in, tests))
    unused = []
    for statement in past if crossing.kind != "carried" else ():
        is_local = syntax.scope_of(statement) is syntax.scope_of(place)
        if statement in again and is_local and not flow.set_in(statement) & needed:
            unused.append(statement)
        else:
            needed |= flow.variables_in(statement)
    return [s for s in unused if len(syntax.block_of(s)) == 1 or not set(syntax.block_of(s)) <= set(unused)]


_MODEL = """
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    opt, x = torch.optim.SGD(net.parameters(), 0.1), torch.randn(5, 3)
"""

RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The loss was built once, before the loop.",
            setup=_MODEL,
            before="""
                y = net(x)
                loss = y.square().mean()
                for step in range(3):
                    opt.zero_grad()
                    loss.backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                for step in range(3):
                    opt.zero_grad()
                    y = net(x)
                    loss = y.square().mean()
                    loss.backward()
                    opt.step()
            """,
            safety="changes-behavior",
        ),
        Example(
            "One optimizer steps twice on one forward pass.",
            setup=_MODEL,
            before="""
                y = net(x)
                y.square().mean().backward(retain_graph=True)
                opt.step()
                opt.zero_grad()
                y.abs().mean().backward()
                opt.step()
            """,
            after="""
                y = net(x)
                y.square().mean().backward(retain_graph=True)
                opt.step()
                opt.zero_grad()
                y = net(x)
                y.abs().mean().backward()
                opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
