"""A recorded write as it is spelled in the user's code, and what follows from giving its variable a new tensor."""

from __future__ import annotations

import ast
from dataclasses import dataclass

import torch

from inplace_check.codes import Code
from inplace_check.facts import Call, Writing
from inplace_check.rewrites import flow, syntax, variables
from inplace_check.rewrites.live import Live


@dataclass(frozen=True)
class Write:
    """In `self.h[t] += x`, `node` is the statement, `target` is `self.h[t]` and `holder` is `self.h`.

    `holder` is None unless the tensor is in a variable that this function may give another tensor.
    """

    facts: Writing
    node: ast.AST
    target: ast.expr | None
    holder: ast.expr | None

    @property
    def statement(self) -> ast.stmt:
        return syntax.statement_of(self.node)

    @property
    def name(self) -> str:
        return syntax.spelling(self.holder or (variables.base_of(self.target) if self.target else self.node))

    @property
    def rebinding(self) -> tuple[ast.stmt, str]:
        return self.statement, self.name

    @property
    def is_for_others(self) -> bool:
        """The write is there to be seen under another name, so a new tensor in its variable would undo it."""
        if not isinstance(self.holder, ast.Name):
            return False
        is_global = isinstance(syntax.scope_of(self.holder), ast.Module)
        binding = variables.last_binding(self.holder)
        is_loop_variable = binding is not None and isinstance(syntax.statement_of(binding), syntax.Loop)
        is_read = variables.is_read_after(self.statement, self.holder.id) or self._is_value_used
        return not is_read and (is_loop_variable or not is_global or bool(variables.lineage(self.holder)))

    @property
    def _is_value_used(self) -> bool:
        return isinstance(self.node, ast.Call) and not isinstance(self.statement, ast.Expr)

    @property
    def computes_from_parameter(self) -> bool:
        """As in `w = self.weight; w *= mask; return x @ w`, where `w` was taken for a tensor of its own."""
        if not self.facts.updates_parameter or not isinstance(self.holder, ast.Name) or self.is_for_others:
            return False
        scope = syntax.scope_of(self.holder)
        if not isinstance(scope, syntax.Function) or scope.name == "__init__" or variables.is_argument(self.holder):
            return False
        uses_gradients = any(path.endswith(".grad") for path in flow.variables_in(self.statement))
        return not uses_gradients and not any(flow.gradient_calls(statement) for statement in scope.body)

    @property
    def is_doubtful(self) -> bool:
        """A new tensor may cut the graph, or be missed by a tensor of which this one is a view."""
        if not isinstance(self.holder, ast.Name):
            return False
        bases = variables.lineage(self.holder) if variables.viewed(variables.origin_of(self.holder)) else []
        names = {base.id for base in bases if isinstance(base, ast.Name)} - {self.holder.id}
        is_base_read = any(variables.is_read_after(self.statement, name) for name in names)
        return is_base_read or variables.without_gradients(self.node) is not None

    @property
    def spares_others(self) -> str | None:
        """Says what else stops being overwritten when the variable gets a new tensor, if anything may."""
        if not isinstance(self.holder, ast.Name):
            return None
        if variables.is_argument(self.holder):
            function = getattr(syntax.scope_of(self.holder), "name", "")
            return f"The tensor that is passed to `{function}` keeps its values now; it used to be overwritten."
        if bases := variables.lineage(self.holder):
            return f"`{syntax.spelling(bases[-1])}` keeps its values now; it used to change along with `{self.name}`."
        return None

    def follows(self, rebinding: tuple[ast.stmt, str] | None) -> bool:
        """Whether this write goes to the fresh tensor that its variable was given there."""
        if rebinding is None or rebinding[1] != self.name:
            return False
        beside = (outer for outer in syntax.enclosing(self.node) if syntax.are_siblings(outer, rebinding[0]))
        if any(syntax.position_of(outer) >= syntax.position_of(rebinding[0]) for outer in beside):
            return True
        return not isinstance(self.holder, ast.Name) and syntax.scope_of(self.node) is not syntax.scope_of(rebinding[0])


def editable_frame(call: Call) -> ast.AST | None:
    """The innermost frame that we may edit."""
    return next((node for node in syntax.frames_of(call) if syntax.source_of(node).editable), None)


def aliases_in(call: Call, node: ast.AST) -> list[ast.expr]:
    """The outermost parts of the code that held the memory at fault, in the order of the text."""
    located = dict.fromkeys(syntax.locate(span) for span in call.aliases)
    found = [alias for alias in located if isinstance(alias, ast.expr) and syntax.is_within(alias, node)]
    return sorted((a for a in found if not any(b in syntax.ancestors(a) for b in found)), key=syntax.start)


def is_inplace_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def is_function(call: ast.Call, live: Live) -> bool:
    """`torch.relu_(x)`, as against the method `x.relu_()`."""
    owner = syntax.receiver(call)
    return owner is None or isinstance(live.value(owner), type(torch))


def parse_write(writing: Writing, code: Code, live: Live) -> Write | None:
    node = editable_frame(writing.call)
    if node is None:
        return None
    above = syntax.parent(node)
    if isinstance(above, ast.AugAssign) and node is above.target:
        node = above
    target = _target(node, live) or syntax.locate(writing.target)
    if target is None or not syntax.is_within(target, syntax.statement_of(node)):
        target = next((alias for alias in aliases_in(writing.call, node) if alias is not node), None)
    if not isinstance(target, ast.expr):
        return Write(writing, node, None, None)
    holder = _holder(target, writing, live)
    if holder is not None and code is Code.LEAF_WRITE:
        # A function's own name for a parameter is free to name something else.
        is_local = isinstance(holder, ast.Name) and variables.is_local(syntax.scope_of(holder), holder.id)
        if flow.is_differentiated(holder) if is_local else flow.is_trained(holder, live):
            holder = None
    return Write(writing, node, target, holder)


def _target(node: ast.AST, live: Live) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript):
        return node
    if not isinstance(node, ast.Call):
        return None
    if out := syntax.keyword(node, "out"):
        return out.value
    if not is_inplace_name(syntax.callee(node)):
        return node.args[0] if node.args and syntax.keyword(node, "inplace") else None
    if is_function(node, live):
        return next(iter(node.args), None)
    written = syntax.receiver(node)
    return (_target(written, live) if written and is_inplace_name(syntax.callee(written)) else None) or written


def _holder(target: ast.expr, writing: Writing, live: Live) -> ast.expr | None:
    holder = target
    while (inner := variables.viewed(holder)) is not None and not _is_container_item(holder, writing, live):
        holder = inner
    is_parameter = isinstance(live.value(holder), torch.nn.Parameter) or writing.updates_parameter
    if not variables.can_rebind(holder) or (is_parameter and not isinstance(holder, ast.Name)):
        return None
    return holder


def _is_container_item(node: ast.expr, writing: Writing, live: Live) -> bool:
    if not isinstance(node, ast.Subscript) or isinstance(node.slice, ast.Slice | ast.Tuple):
        return False
    if isinstance(node.ctx, ast.Store) and not isinstance(syntax.parent(node), ast.AugAssign):
        return False
    if (container := live.value(node.value)) is not None:
        return isinstance(container, list | dict)
    made = variables.last_value(node.value)
    if isinstance(made, ast.List | ast.ListComp | ast.Dict | ast.DictComp) or syntax.callee(made) in ("list", "dict"):
        return True
    if aliases := {alias.text for alias in writing.call.aliases}:
        return syntax.is_variable(node) and syntax.text(node) in aliases and syntax.text(node.value) not in aliases
    return isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
