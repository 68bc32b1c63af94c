"""Use `no_grad` instead of `inference_mode`.

Tensors made in inference mode can be neither changed nor saved for backward outside it. `no_grad` also builds no graph,
and its tensors are ordinary ones.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import replace


def propose(fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.INFERENCE_TENSOR:
        return
    made = syntax.frames_of(fault.conflict.created_at)
    switches = [switch for node in made for above in syntax.ancestors(node) for switch in _switches(above)]
    if not switches:
        used = [*fault.save_frames, *(node for write in fault.writes for node in syntax.frames_of(write.facts.call))]
        cells = dict.fromkeys(syntax.module_of(node) for node in used)
        switches = [switch for cell in cells for node in syntax.find(cell, ast.stmt) for switch in _switches(node)]
    yield Change(
        "Use `no_grad` instead of `inference_mode`",
        "`no_grad` builds no graph either, and the tensors made under it can be changed and trained on later.",
        [
            splice
            for switch in switches
            for splice in replace(switch, f"{syntax.text(syntax.receiver(switch) or switch)}.no_grad()")
        ],
        Rank.GOOD,
    )


def _switches(node: ast.AST) -> list[ast.expr]:
    used = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
    used += node.decorator_list if isinstance(node, syntax.Function) else []
    return [call for call in used if syntax.callee(call) == "inference_mode" and syntax.receiver(call)]


RULE = Rule(
    Family.REFUSAL,
    propose=propose,
    examples=(
        Example(
            "Features made in inference mode are changed later, for all who hold them.",
            setup="w = torch.randn(3, requires_grad=True)",
            before="""
                with torch.inference_mode():
                    features = [torch.ones(3), torch.zeros(3)]
                for feature in features:
                    feature[0] = 2
                (w + sum(features)).square().sum().backward()
            """,
            after="""
                with torch.no_grad():
                    features = [torch.ones(3), torch.zeros(3)]
                for feature in features:
                    feature[0] = 2
                (w + sum(features)).square().sum().backward()
            """,
        ),
    ),
)
