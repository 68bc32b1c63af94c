"""Start each step's total, or list, afresh.

A sum of losses or a list of log-probabilities that is never emptied brings every earlier step's graph into the next
backward pass.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import carriers, flow, layout, staleness, syntax, training, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule
from inplace_check.rewrites.splices import Splice
from inplace_check.rewrites.staleness import Round


def propose(fault: Fault) -> Iterator[Change]:
    for repeat in staleness.rounds(fault):
        if not isinstance(repeat.loop, syntax.Loop):
            continue
        totals = _totals(repeat, fault)
        if not totals:
            continue
        listed = " and ".join(f"`{name}`" for name in totals)
        backwards = [training.backward_in(call) for call in fault.conflict.needed_at]
        yield Change(
            "Start afresh in every step",
            f"Nothing empties {listed}, so each backward pass also goes through the graphs of all earlier steps.",
            _reset(totals, repeat) + [s for backward in backwards for s in training.without_retain_graph(backward)],
            predicts="Each step's loss now holds only that step's terms. The earlier ones were trained on already.",
        )
        return


def _totals(repeat: Round, fault: Fault) -> dict[str, ast.stmt | None]:
    """What only grows in the loop and goes into the loss, each with the statement that made it empty."""
    within = repeat.before_backward
    _, carried = flow.feeding(training.loss_inputs(repeat.backward), within)
    held = {carriers.container_of(name) for name in carriers.names_in(fault, repeat)}
    lists = {name for name in held if carriers.is_in_growing_list(name, repeat, fault)} | flow.grown_in(repeat.loop)
    # A list that grows only after the backward pass is a memory of earlier steps, and is meant to be kept.
    lists -= set().union(*map(flow.grown_in, flow.following(syntax.statement_of(repeat.backward))))
    sums = {name for name in carried if _is_only_added_to(name, repeat.loop) and _start(name, repeat)}
    if not (lists | sums) & (carried | held):
        return {}
    # A list of rewards has no graph, but is zipped with one that has.
    before_backward = (*within, repeat.backward)
    used = {name for part in before_backward for name in _read_whole(part)}
    owners = {name.rpartition(".")[0] for name in lists & held} - {""}
    companions = {name for name in lists if name in used or name.rpartition(".")[0] in owners}
    names = ((lists | sums) & (carried | held) | companions) - _emptied_in(repeat.loop, sums)
    return {name: _start(name, repeat) for name in sorted(names)} if names & (carried | held) else {}


def _read_whole(node: ast.AST) -> set[str]:
    """What is read other than to append to it."""
    named = (part for part in syntax.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    read = (part for part in named if getattr(syntax.parent(part), "attr", None) not in ("append", "extend"))
    return {path for part in read if (path := flow.path_of(part))}


def _emptied_in(loop: ast.stmt, sums: set[str]) -> set[str]:
    cleared = (syntax.receiver(call) for call in syntax.find(loop, ast.Call) if syntax.callee(call) == "clear")
    deleted = (target for statement in syntax.find(loop, ast.Delete) for target in statement.targets)
    return {path for node in (*cleared, *deleted) if (path := flow.path_of(node))} | (flow.rebound_in(loop) - sums)


def _is_only_added_to(name: str, loop: ast.stmt) -> bool:
    updates = [s for s in syntax.find(loop, ast.stmt) if not hasattr(s, "body") and name in flow.set_in(s)]
    return bool(updates) and all(_adds_to(name, statement) for statement in updates)


def _adds_to(name: str, statement: ast.stmt) -> bool:
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add | ast.Sub) and name not in flow.variables_in(statement.value)
    value = getattr(statement, "value", None)
    terms: list[ast.expr] = []
    while isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub):
        terms.append(value.right)
        value = value.left
    is_first = bool(terms) and value is not None and syntax.spelling(value) == name
    return is_first and not any(name in flow.variables_in(term) for term in terms)


def _start(name: str, repeat: Round) -> ast.stmt | None:
    statement = next((s for s in flow.preceding(repeat.loop) if name in flow.set_in(s)), None)
    return statement if isinstance(statement, ast.Assign) and _is_empty(statement.value) else None


def _is_empty(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_empty, value.elts))
    if isinstance(value, ast.Call):
        sizes = [syntax.spelling(argument) for argument in value.args]
        is_scalar_zero = syntax.callee(value) == "zeros" and sizes in (["1"], ["()"], ["[]"])
        return is_scalar_zero or (syntax.callee(value) in ("tensor", "list") and all(map(_is_empty, value.args)))
    return isinstance(value, ast.Constant) and value.value == 0


def _reset(totals: dict[str, ast.stmt | None], repeat: Round) -> list[Splice]:
    starts = sorted({statement for statement in totals.values() if statement}, key=syntax.start)
    movable = [s for s in starts if flow.set_in(s) <= totals.keys() and repeat.step in repeat.loop.body]
    splices = [splice for statement in movable for splice in layout.remove(statement)]
    if movable:
        splices += layout.insert_before(repeat.loop.body[0], "\n".join(map(layout.code_of, movable)))
    lines = []
    for name, statement in totals.items():
        if statement not in movable:
            target = next((n for n in syntax.walk(statement) if flow.path_of(n) == name), None) if statement else None
            value = variables.assigned_value(target) if isinstance(target, ast.expr) else None
            lines.append(f"{name} = {syntax.text(value)}" if value else f"{name}.clear()")
    return splices + (layout.insert_after(repeat.step, "\n".join(lines)) if lines else [])


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The total is set to zero only once.",
            setup="""
                net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
                opt, data = torch.optim.SGD(net.parameters(), 0.1), torch.randn(2, 5, 3)
            """,
            before="""
                total = 0
                for epoch in range(3):
                    for x in data:
                        total += net(x).square().mean()
                    opt.zero_grad()
                    total.backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                for epoch in range(3):
                    total = 0
                    for x in data:
                        total += net(x).square().mean()
                    opt.zero_grad()
                    total.backward()
                    opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
