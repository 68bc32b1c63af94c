"""Which statements a loss is made by. A variable here is a name or a dotted path, such as `self.h`."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

import torch

from inplace_check.rewrites import syntax, variables
from inplace_check.rewrites.live import Live

_GRADIENT_FREE = {
    *("detach", "item", "numpy", "tolist", "sample", "multinomial", "argmax", "argmin", "argsort", "size", "numel"),
    *("len", "int", "range", "print", "zeros_like", "ones_like", "rand_like", "randn_like", "zero_grad"),
}
_GROWING = ("append", "extend", "insert")


def path_of(node: ast.AST | None) -> str | None:
    """`self.h` for `self.h` and for `self.h[0]`."""
    if isinstance(node, ast.Subscript):
        return path_of(node.value)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
        owner = path_of(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


@syntax.remembered
def variables_in(node: ast.AST) -> set[str]:
    """Every variable that the code reads."""
    return _reads(syntax.walk(node))


def gradient_inputs(node: ast.AST) -> set[str]:
    """The variables to which a gradient may flow from the code."""
    return _reads(differentiable(node))


def _reads(nodes: Iterable[ast.AST]) -> set[str]:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    read = (n for n in named if isinstance(n.ctx, ast.Load) or isinstance(syntax.parent(n), ast.AugAssign))
    return {path for node in read if (path := path_of(node))}


def differentiable(node: ast.AST) -> Iterator[ast.AST]:
    """Walks the code, but not into `x.detach()`, `x > 0`, `no_grad` blocks and the like."""
    is_cut = (
        syntax.callee(node) in _GRADIENT_FREE
        or isinstance(node, ast.Compare)
        or (isinstance(node, ast.Attribute) and node.attr in ("data", "shape", "grad", "device", "dtype"))
        or (isinstance(node, ast.stmt) and variables.gradient_switch(node))
    )
    if not is_cut:
        yield node
        for child in syntax.children(node):
            yield from differentiable(child)


def stores(statement: ast.AST) -> Iterator[ast.expr]:
    for node in syntax.walk(statement):
        is_store = isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_store and isinstance(node, ast.expr) and not syntax.is_deferred(node):
            yield node


@syntax.remembered
def rebound_in(statement: ast.AST) -> set[str]:
    """The variables that are given another object."""
    whole = (node for node in stores(statement) if not isinstance(node, ast.Subscript))
    return {path for node in whole if not isinstance(syntax.parent(node), ast.AugAssign) and (path := path_of(node))}


@syntax.remembered
def grown_in(statement: ast.AST) -> set[str]:
    calls = (call for call in syntax.find(statement, ast.Call) if syntax.callee(call) in _GROWING)
    return {path for call in calls if (path := path_of(syntax.receiver(call)))}


@syntax.remembered
def set_in(statement: ast.AST) -> set[str]:
    """The variables that are assigned, assigned into, or appended to."""
    if isinstance(statement, syntax.Function | ast.ClassDef):
        return set()
    return {path for node in stores(statement) if (path := path_of(node))} | grown_in(statement)


def _effect(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """What the statement surely replaces, and what it takes from earlier statements."""
    if isinstance(statement, ast.With | ast.For):
        replaced = rebound_in(statement.target) if isinstance(statement, ast.For) else set()
        needed = gradient_inputs(statement.iter) if isinstance(statement, ast.For) else set()
        for inner in statement.body:
            gone, taken = _effect(inner)
            needed |= taken - replaced
            replaced |= gone
        return replaced, set() if variables.gradient_switch(statement) else needed
    replaced = rebound_in(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()
    return replaced, set() if variables.without_gradients(statement) else gradient_inputs(statement)


def feeding(wanted: set[str], earlier: Iterable[ast.stmt]) -> tuple[list[ast.stmt], set[str]]:
    """Of statements given latest first: those that make the wanted variables, in order, and what is still wanted."""
    found = []
    for statement in earlier:
        if set_in(statement) & wanted:
            replaced, needed = _effect(statement)
            wanted = (wanted - replaced) | needed
            found.append(statement)
    return found[::-1], wanted


def downstream(origins: Iterable[ast.stmt], statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The origins, and those of the statements whose results depend on theirs."""
    origins, found = set(origins), []
    tainted: set[str] = set()
    for statement in statements:
        replaced, needed = _effect(statement)
        if statement in origins or needed & tainted:
            tainted |= set_in(statement)
            found.append(statement)
        else:
            tainted -= replaced
    return found


@syntax.remembered
def backward_calls(node: ast.AST) -> list[ast.Call]:
    return [call for call in syntax.find(node, ast.Call) if syntax.callee(call) == "backward"]


@syntax.remembered
def gradient_calls(node: ast.AST) -> list[ast.Call]:
    return [call for call in syntax.find(node, ast.Call) if syntax.callee(call) in ("backward", "grad")]


def unrolled(block: Sequence[ast.stmt], *, wholly: bool = False) -> list[ast.stmt]:
    """A block's statements. One that trains, such as an inner loop, stands as those inside it; `wholly`, all do."""
    found: list[ast.stmt] = []
    for statement in block:
        inner = [child for child in syntax.children(statement) if isinstance(child, ast.stmt)]
        is_block = inner and not isinstance(statement, syntax.Function | ast.ClassDef)
        if is_block and (wholly or backward_calls(statement)):
            found += [*_head(statement), *unrolled(inner, wholly=wholly)]
        else:
            found.append(statement)
    return found


def _head(loop: ast.AST) -> list[ast.stmt]:
    """The head of a `for` loop, as an assignment inside it."""
    if isinstance(loop, ast.For) and "_head" not in vars(loop):
        head = vars(loop)["_head"] = ast.copy_location(ast.Assign([loop.target], loop.iter), loop)
        vars(head)["_parent"] = loop
    return [vars(loop)["_head"]] if isinstance(loop, ast.For) else []


def is_head(statement: ast.stmt) -> bool:
    return statement in _head(syntax.parent(statement) or statement)


def preceding(statement: ast.stmt, *, wholly: bool = False) -> list[ast.stmt]:
    """What comes before a statement in its source, latest first, out to the enclosing functions and the top."""
    found: list[ast.stmt] = []
    hidden: set[str] = set()
    for outer in (statement, *syntax.ancestors(statement)):
        if isinstance(outer, syntax.Function) and outer is not statement:
            hidden |= {*syntax.parameters(outer), *(name for inner in outer.body for name in rebound_in(inner))}
        if isinstance(outer, ast.stmt):
            block = syntax.block_of(outer)
            earlier = [*_head(syntax.parent(outer) or outer), *unrolled(block[: block.index(outer)], wholly=wholly)]
            found += (other for other in earlier[::-1] if not (hidden and set_in(other) and set_in(other) <= hidden))
    return found


def following(statement: ast.stmt) -> list[ast.stmt]:
    """What comes after a statement in the same round of its loop, or in its function."""
    found = []
    for outer in syntax.enclosing(statement):
        if isinstance(outer, syntax.Loop) and outer is not statement:
            break
        block = syntax.block_of(outer)
        found += block[block.index(outer) + 1 :]
    return found


def is_trained(variable: ast.expr, live: Live) -> bool:
    """Whether the user wants this tensor's own gradient."""
    value = live.value(variable)
    is_parameter = isinstance(value, torch.nn.Parameter) or (value is not None and live.is_optimized(value))
    return is_parameter or is_differentiated(variable)


def is_differentiated(variable: ast.expr) -> bool:
    """Whether the variable's function reads its `.grad`, or hands it to `autograd.grad` or an optimizer."""
    return syntax.spelling(variable) in _differentiated_in(syntax.scope_of(variable))


@syntax.remembered
def _differentiated_in(scope: ast.AST) -> frozenset[str]:
    names = {syntax.spelling(node.value) for node in syntax.find(scope, ast.Attribute) if node.attr == "grad"}
    for call in syntax.find(scope, ast.Call):
        if syntax.callee(call) == "grad" or hasattr(torch.optim, syntax.callee(call)):
            names.update(*map(variables_in, call.args[1:] if syntax.callee(call) == "grad" else call.args))
    return frozenset(names)
