"""Compute from the parameters where the result is used, not in `__init__`.

What `__init__` computes from a parameter is a value with a graph, made once. It does not follow the parameter.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import carriers, flow, layout, syntax, training, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule


def propose(fault: Fault) -> Iterator[Change]:
    for carrier in fault.conflict.carriers:
        use = next(iter(syntax.frames_of(carrier.used_at)), None)
        method = use and syntax.scope_of(use)
        owner = method and syntax.parent(method)
        if not carrier.name or not isinstance(method, syntax.Function) or not isinstance(owner, ast.ClassDef):
            continue
        name = f"{syntax.parameters(method)[0]}.{carriers.container_of(carrier.name).rpartition('.')[2]}"
        makers = _makers(name, owner)
        first_use = next((statement for statement in method.body if name in flow.variables_in(statement)), None)
        if makers and first_use:
            backwards = [training.backward_in(call) for call in fault.conflict.needed_at]
            yield Change(
                "Compute it in every forward pass",
                f"`__init__` computes `{name}` once, so its values and its graph belong to the initial weights.",
                layout.insert_before(first_use, "\n".join(map(layout.code_of, makers)))
                + [splice for backward in backwards for splice in training.without_retain_graph(backward)],
                predicts=f"`{name}` now follows the weights as they are trained; it used to keep its first values.",
            )
            return


def _makers(name: str, owner: ast.ClassDef) -> list[ast.stmt]:
    """The statements of `__init__` that derive the attribute, if no other method sets it and they can run there."""
    setters = [method for method in owner.body if isinstance(method, syntax.Function) and _sets(method, name)]
    if [method.name for method in setters] != ["__init__"]:
        return []
    derived = [statement for statement in setters[0].body if not _makes_state(statement)]
    makers, needed = flow.feeding({name}, reversed(derived))
    local = {path for path in needed if path.isidentifier() and variables.is_local(setters[0], path)}
    return makers if local <= {name.partition(".")[0]} else []


def _sets(method: syntax.Function, name: str) -> bool:
    return any(name in flow.set_in(statement) for statement in method.body)


def _makes_state(statement: ast.stmt) -> bool:
    """A parameter, a layer or a setting, which must not be made again."""
    is_built = any(syntax.callee(call)[:1].isupper() for call in syntax.find(statement, ast.Call))
    return is_built or not any("." in path and path in _attributes(statement) for path in flow.variables_in(statement))


def _attributes(statement: ast.stmt) -> set[str]:
    method = syntax.scope_of(statement)
    return {path for other in method.body if other is not statement for path in flow.set_in(other)}


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "A positive scale is derived from a free parameter.",
            before="""
                class Scale(nn.Module):
                    def __init__(self):
                        super().__init__()
                        self.root = nn.Parameter(torch.ones(3))
                        self.scale = self.root.square()

                    def forward(self, x):
                        return self.scale * x

                model = Scale()
                opt = torch.optim.SGD(model.parameters(), 0.1)
                for x in torch.randn(3, 3):
                    opt.zero_grad()
                    model(x).sum().backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                class Scale(nn.Module):
                    def __init__(self):
                        super().__init__()
                        self.root = nn.Parameter(torch.ones(3))
                        self.scale = self.root.square()

                    def forward(self, x):
                        self.scale = self.root.square()
                        return self.scale * x

                model = Scale()
                opt = torch.optim.SGD(model.parameters(), 0.1)
                for x in torch.randn(3, 3):
                    opt.zero_grad()
                    model(x).sum().backward()
                    opt.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
