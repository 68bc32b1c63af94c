"""Where a loss's history crosses from before a step to after it."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from inplace_check.rewrites import flow, syntax, training
from inplace_check.rewrites.rule import Family, Fault, family_of


@dataclass(frozen=True)
class Crossing:
    """`old` statements made part of the loss before `boundary`, and `new` ones the rest after it. Both are in order.

    The boundary is a step in the same round (`order`), the start of the loop (`invariant`), or the step of the
    round before (`carried`). `names` are the variables that cross it, and `spoiled` the statements that saved.
    `is_state`: what is carried is a memory of earlier rounds, and not just the next round's forward pass made early.
    """

    kind: Literal["order", "invariant", "carried"]
    backward: ast.AST
    boundary: ast.stmt
    old: Sequence[ast.stmt]
    new: Sequence[ast.stmt]
    names: set[str]
    spoiled: Sequence[ast.stmt]
    is_state: bool = False

    @property
    def stale(self) -> list[ast.stmt]:
        return flow.downstream(self.spoiled, self.old)

    @property
    def stale_names(self) -> list[str]:
        """Those of `names` that lead to a save, in the order in which they were made."""
        stale = set(self.stale)
        leading = (name for name in self.names if stale & set(flow.feeding({name}, self.old[::-1])[0][-1:]))
        return sorted(leading, key=lambda name: (self.old.index(self.last_maker(name)), name))

    def last_maker(self, name: str) -> ast.stmt:
        return next(statement for statement in reversed(self.old) if name in flow.set_in(statement))


@dataclass(frozen=True)
class Round:
    """The loop, or the function such as an optimizer's closure, in which a backward pass and a step repeat."""

    loop: syntax.Loop | syntax.Function
    backward: ast.AST
    step: ast.stmt

    @property
    def before_backward(self) -> list[ast.stmt]:
        """The round's statements that come before the backward pass, latest first."""
        return [s for s in flow.preceding(syntax.statement_of(self.backward)) if syntax.is_within(s, self.loop)]


def rounds(fault: Fault) -> Iterator[Round]:
    spoiling = [node for call in training.spoilers(fault) for node in syntax.frames_of(call)]
    for needed in fault.conflict.needed_at:
        for frame in syntax.frames_of(needed):
            scope = syntax.scope_of(frame)
            own = [node for node in spoiling if syntax.scope_of(node) is scope]
            inside = ((loop, node) for loop in syntax.loops_round(frame) for node in own)
            if found := next(((loop, node) for loop, node in inside if syntax.is_within(node, loop)), None):
                yield Round(found[0], frame, _last_step(found[1], found[0], fault))
            elif isinstance(scope, syntax.Function):
                yield Round(scope, frame, _last_step(own[0] if own else frame, scope, fault))


def _last_step(spoiler: ast.AST, loop: ast.stmt, fault: Fault) -> ast.stmt:
    """The whole update by hand, or the optimizer step that follows the backward pass which freed the graph."""
    outer = [statement for statement in syntax.enclosing(spoiler) if loop in syntax.ancestors(statement)]
    own = next((s for s in reversed(outer) if not flow.backward_calls(s) and not isinstance(s, ast.If)), outer[0])
    steps = [later for later in flow.following(own) if training.optimizer_stepped(later, fault.live)]
    return steps[-1] if steps and isinstance(steps[-1], ast.Expr) else own


def crossings(fault: Fault) -> list[Crossing]:
    """For each backward pass that fails, the first way in which it reaches the save."""
    found: dict[ast.AST, Crossing] = {}
    for order in training.orders(fault):
        frames = (node for call in fault.conflict.needed_at for node in syntax.frames_of(call))
        backward = next(node for node in frames if syntax.is_within(node, order.victim))
        past = _past(backward, fault)
        cut = next((at for at, statement in enumerate(past) if syntax.is_within(statement, order.spoiler)), None)
        if cut is not None and (crossing := _cross("order", backward, order.spoiler, past, cut, fault)):
            found.setdefault(backward, crossing)
    for repeat in rounds(fault):
        if repeat.backward not in found and (crossing := _carried(repeat, fault) or _invariant(repeat, fault)):
            found[repeat.backward] = crossing
    return list(found.values())


def _past(backward: ast.AST, fault: Fault) -> list[ast.stmt]:
    """Latest first, and on into the earlier cells in which the forward pass began."""
    own = syntax.module_of(backward)
    outermost = (syntax.frames_of(save.call)[-1:] for conflict in fault.conflicts for save in conflict.saves)
    cells = dict.fromkeys(syntax.module_of(node) for nodes in outermost for node in nodes)
    earlier = [statement for cell in cells if cell is not own for statement in flow.unrolled(cell.body)]
    return flow.preceding(syntax.statement_of(backward)) + earlier[::-1]


def _invariant(repeat: Round, fault: Fault) -> Crossing | None:
    past = _past(repeat.backward, fault)
    cut = sum(syntax.is_within(statement, repeat.loop) for statement in past)
    changing = flow.rebound_in(repeat.loop) | set(syntax.parameters(repeat.loop))
    return _cross("invariant", repeat.backward, repeat.loop, past, cut, fault, changing)


def _carried(repeat: Round, fault: Fault) -> Crossing | None:
    if isinstance(repeat.loop, syntax.Function):
        return None
    within = repeat.before_backward
    before = flow.unrolled(repeat.loop.body)[::-1]
    cut = next((at for at, statement in enumerate(before) if syntax.is_within(repeat.step, statement)), 0)
    crossing = _cross("carried", repeat.backward, before[cut], within + before, len(within) + cut, fault)
    if crossing is None:
        return None
    _, at_top = flow.feeding(training.loss_inputs(repeat.backward), within)
    carried = {name for name in at_top if any(map(fault.saves_in, flow.feeding({name}, before)[0]))}
    is_recurrent = bool(carried & flow.feeding(carried, before)[1])
    first_values, _ = flow.feeding(carried, flow.preceding(repeat.loop))
    is_made_early = any(_calls_saver(statement, crossing, fault) for statement in first_values)
    return dataclasses.replace(crossing, is_state=is_recurrent or not is_made_early)


def _cross(
    kind: Literal["order", "invariant", "carried"],
    backward: ast.AST,
    boundary: ast.stmt,
    past: list[ast.stmt],
    cut: int,
    fault: Fault,
    changing: frozenset[str] | set[str] = frozenset(),
) -> Crossing | None:
    new, names = flow.feeding(training.loss_inputs(backward), past[:cut])
    old, _ = flow.feeding(names - changing, past[cut:])
    if not any(map(fault.saves_in, old)):
        return None
    alike = [Fault(other, (), fault.live) for other in fault.conflicts if family_of(other) is Family.STALE_GRAPH]
    spoiled = [statement for statement in old if any(other.saves_in(statement) for other in (fault, *alike))]
    return Crossing(kind, backward, boundary, old, new, names - changing, spoiled)


def has_fresh_path(crossing: Crossing, fault: Fault) -> bool:
    """Whether the loss also calls anew what made an old value, as PPO calls its policy. Old values are then data."""
    if any(_calls_saver(part, crossing, fault) for part in (*crossing.new, crossing.backward)):
        return not any(flow.gradient_calls(statement) for statement in crossing.stale)
    return is_untrained(crossing, fault)


def is_untrained(crossing: Crossing, fault: Fault) -> bool:
    """Whether the old graph surely holds none of the parameters that this backward pass is for."""
    owner = training.owner_of(syntax.statement_of(crossing.backward), fault)
    used = set().union(*(fault.live.parameters_used(statement) for statement in crossing.old))
    return bool(owner and owner.parameters and used and not used & owner.parameters)


def _calls_saver(code: ast.AST, crossing: Crossing, fault: Fault) -> bool:
    """Whether the code calls a model or function that the old statements called, and that saved."""
    frames = (node for conflict in fault.conflicts for save in conflict.saves for node in syntax.frames_of(save.call))
    savers = {syntax.spelling(n.func) for n in frames if isinstance(n, ast.Call) and _is_in(n, crossing.spoiled)}
    calls = (node for node in flow.differentiable(code) if isinstance(node, ast.Call))
    return any(syntax.spelling(c.func) in savers and not training.is_torch_function(c, fault.live) for c in calls)


def _is_in(node: ast.AST, statements: Sequence[ast.stmt]) -> bool:
    return any(syntax.is_within(node, statement) for statement in statements)
