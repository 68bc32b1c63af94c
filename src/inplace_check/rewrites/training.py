"""The training statements round a stale graph: the steps, the backward passes, and whose parameters each is for."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from inplace_check.facts import Call
from inplace_check.rewrites import building, flow, live, syntax, variables
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.rule import Fault
from inplace_check.rewrites.splices import Splice


@dataclass(frozen=True)
class Order:
    """Within one round, `spoiler` steps an optimizer or frees the graph, and then `victim` runs backward."""

    spoiler: ast.stmt
    victim: ast.stmt
    backward: ast.Call | None

    @property
    def between(self) -> list[ast.stmt]:
        block = syntax.block_of(self.spoiler)
        return block[syntax.position_of(self.spoiler) + 1 : syntax.position_of(self.victim)]


def spoilers(fault: Fault) -> list[Call]:
    return [write.call for write in fault.conflict.writes] or list(fault.conflict.earlier_backwards)


def backward_in(call: Call) -> ast.Call | None:
    frames = syntax.frames_of(call)[:1]
    return next((node for node in frames if isinstance(node, ast.Call) and syntax.callee(node) == "backward"), None)


def orders(fault: Fault) -> list[Order]:
    """Empty where the forward pass lies between the two, for then the graph is from an earlier round."""
    found = []
    for spoiler in spoilers(fault):
        for needed in fault.conflict.needed_at:
            pair = syntax.side_by_side(spoiler, needed)
            if pair and syntax.start(pair[0]) < syntax.start(pair[1]):
                order = Order(*pair, backward_in(needed))
                if not fault.saves_between(*pair):
                    found.append(order)
    return found


@dataclass(frozen=True)
class Owner:
    """Whom a backward pass is for. `inputs` spells the parameters; `parameters` is empty where they are unknown."""

    name: str
    inputs: str
    parameters: set[int]


def owner_of(backward: ast.stmt, fault: Fault) -> Owner | None:
    """Judges by the update that follows the backward pass, or else by the `zero_grad` before it."""
    for statement in _until_backward(flow.following(backward)):
        if owner := _updated_by(statement, fault):
            return owner
    for statement in _until_backward(flow.preceding(backward)):
        if syntax.callee(call := getattr(statement, "value", None)) == "zero_grad" and (held := syntax.receiver(call)):
            return _owner(held, fault.live)
    return None


def _until_backward(statements: Iterable[ast.stmt]) -> Iterable[ast.stmt]:
    for statement in statements:
        if flow.backward_calls(statement):
            return
        yield statement


def optimizer_stepped(statement: ast.stmt, live: Live) -> ast.expr | None:
    """`opt` in `opt.step()` and in `scaler.step(opt)`."""
    for call in syntax.find(statement, ast.Call):
        for held in (*call.args[:1], syntax.receiver(call)) if syntax.callee(call) == "step" else ():
            value = live.value(held)
            if isinstance(value, torch.optim.Optimizer) or (value is None and held and _acts_as_optimizer(held)):
                return held
    return None


def is_torch_function(call: ast.Call, live: Live) -> bool:
    """`torch.exp(x)`, `F.relu(x)` or `x.sum()`, as against a call of a model or of the user's own function."""
    is_method = syntax.receiver(call) is not None and not isinstance(live.value(call.func), torch.nn.Module)
    return is_method and any(hasattr(home, syntax.callee(call)) for home in (torch, torch.Tensor, torch.nn.functional))


def _acts_as_optimizer(held: ast.expr) -> bool:
    if hasattr(torch.optim, syntax.callee(variables.last_value(held))):
        return True
    calls = (call for call in syntax.find(syntax.scope_of(held), ast.Call) if syntax.callee(call) == "zero_grad")
    return any(syntax.spelling(syntax.receiver(call) or call) == syntax.spelling(held) for call in calls)


def _updated_by(statement: ast.stmt, fault: Fault) -> Owner | None:
    if held := optimizer_stepped(statement, fault.live):
        return _owner(held, fault.live)
    # An update by hand: another call of the function that made the write, or a loop over parameters.
    helpers = {syntax.callee(node) for call in spoilers(fault) for node in syntax.frames_of(call)[1:]} - {""}
    given = [call.args[0] for call in syntax.find(statement, ast.Call) if syntax.callee(call) in helpers and call.args]
    loops = [loop for loop in syntax.find(statement, ast.For) if any(".grad" in p for p in flow.variables_in(loop))]
    for held in (*given, *(loop.iter for loop in loops)):
        if syntax.callee(held) == "parameters" or isinstance(fault.live.value(held), torch.nn.Module):
            return _owner(syntax.receiver(held) or held, fault.live, is_module=True)
        if syntax.is_variable(held) or isinstance(held, ast.List | ast.Tuple):
            return Owner(syntax.spelling(held), syntax.spelling(held), fault.live.parameters_used(held))
    return None


def _owner(held: ast.expr, objects: Live, *, is_module: bool = False) -> Owner:
    name, value = syntax.spelling(held), objects.value(held)
    built_from = next(iter(getattr(variables.last_value(held), "args", [])), None)
    if value is None and syntax.callee(built_from) == "parameters" and (model := syntax.receiver(built_from)):
        return _owner(model, objects, is_module=True)
    parameters = live.parameters_of(value)
    has_frozen = len(parameters) < len(live.tensors_of(value))
    module = name if is_module or isinstance(value, torch.nn.Module) else None
    # A loop's variable names another optimizer in each round, though we see only the last.
    is_fixed = not any(flow.rebound_in(loop) & flow.variables_in(held) for loop in syntax.loops_round(held))
    for spelled, other in objects.names_in_reach(held) if parameters and is_fixed and not module else ():
        if issubclass(type(other), torch.nn.Module) and live.parameters_of(other) == parameters:
            module, has_frozen = spelled, len(parameters) < len(live.tensors_of(other))
            break
    condition = " if p.requires_grad" if has_frozen else ""
    if module:
        inputs = f"[p for p in {module}.parameters(){condition}]" if has_frozen else f"list({module}.parameters())"
    elif len(getattr(value, "param_groups", ())) == 1 and not has_frozen:
        inputs = f'{name}.param_groups[0]["params"]'
    else:
        inputs = f'[p for group in {name}.param_groups for p in group["params"]{condition}]'
    return Owner(module or name, inputs, parameters)


def stepped_parameters(fault: Fault) -> set[int]:
    """Empty where they are unknown."""
    found: set[int] = set()
    for write in (write for conflict in fault.conflicts for write in conflict.writes):
        found |= live.parameters_of(write.optimizer)
        for node in syntax.frames_of(write.call) if write.optimizer is None else ():
            found |= fault.live.parameters_used(node)
    return found


def is_zeroed_in(statements: Sequence[ast.stmt], owner: Owner, objects: Live) -> bool:
    """Whether one of the statements calls `zero_grad` on any of the owner's parameters."""
    calls = (c for s in statements for c in syntax.find(s, ast.Call) if syntax.callee(c) == "zero_grad")
    zeroed = [_owner(held, objects) for call in calls if (held := syntax.receiver(call))]
    return any(other.name == owner.name or other.parameters & owner.parameters for other in zeroed)


def without_retain_graph(backward: ast.AST | None) -> list[Splice]:
    """Drops `retain_graph=True`, unless a later backward pass of the same round uses part of the graph."""
    if not isinstance(backward, ast.Call) or not (flag := syntax.keyword(backward, "retain_graph")):
        return []
    if not syntax.is_constant(flag.value, True):
        return []
    own = set(makers(backward))
    later = [
        call for statement in flow.following(syntax.statement_of(backward)) for call in flow.gradient_calls(statement)
    ]
    is_needed = any(own & set(makers(call)) for call in later)
    return [] if is_needed else building.drop_argument(backward, flag)


def loss_inputs(backward: ast.AST) -> set[str]:
    """The variables that a backward call starts from."""
    if not isinstance(backward, ast.Call):
        return flow.gradient_inputs(backward)
    return set().union(*(flow.gradient_inputs(part) for part in (syntax.receiver(backward), *backward.args) if part))


def makers(backward: ast.Call) -> list[ast.stmt]:
    """The simple statements that make the loss."""
    return flow.feeding(loss_inputs(backward), flow.preceding(syntax.statement_of(backward), wholly=True))[0]
