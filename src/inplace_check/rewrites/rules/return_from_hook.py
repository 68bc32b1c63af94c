"""Let a forward hook return a changed copy.

A hook that edits `output` in place also edits what the layer saved. What a forward hook returns replaces the output.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, layout, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    write = fault.writes[0] if fault.writes else None
    if write is None or write.holder is None or write.facts.in_backward:
        return
    hook, output = syntax.scope_of(write.node), [write.holder, *variables.lineage(write.holder)][-1]
    names = syntax.parameters(hook)[1 if isinstance(syntax.parent(hook), ast.ClassDef) else 0 :]
    if not isinstance(hook, syntax.Function) or names[2:3] != [syntax.spelling(output)]:
        return
    is_called_by_user = any(syntax.callee(node) == hook.name for node in syntax.frames_of(write.facts.call)[1:2])
    if is_called_by_user or any(statement.value for statement in syntax.find(hook, ast.Return)):
        return
    first = syntax.enclosing(output)[-1]
    splices = layout.insert_before(first, f"{names[2]} = {building.called(output, 'clone')}")
    yield Change(
        "Return a changed copy from the hook",
        "The layer's own result then stays as backward needs it, and the model goes on with what the hook returns.",
        splices + layout.insert_after(hook.body[-1], f"return {names[2]}"),
        Rank.GOOD,
    )


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    propose=propose,
    examples=(
        Example(
            "A hook switches one unit off.",
            setup="x = torch.randn(5, 3)",
            before="""
                def ablate(layer, inputs, output):
                    output[:, 0] = 0

                net = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 1))
                net[1].register_forward_hook(ablate)
                net(x).sum().backward()
            """,
            after="""
                def ablate(layer, inputs, output):
                    output = output.clone()
                    output[:, 0] = 0
                    return output

                net = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 1))
                net[1].register_forward_hook(ablate)
                net(x).sum().backward()
            """,
        ),
    ),
)
