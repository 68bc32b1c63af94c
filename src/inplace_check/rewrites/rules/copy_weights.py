"""Call the layer with a copy of its weights.

Where a layer's own weights are overwritten between two of its forward passes, no line of the user's shows them, and the
write cannot wait. `torch.func.functional_call` runs the layer on copies, through which gradients still reach it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from inplace_check.rewrites import building, syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice, replace
from inplace_check.rewrites.writes import editable_frame


def propose(fault: Fault) -> Iterator[Change]:
    splices: list[Splice] = []
    for save in fault.conflict.saves:
        call = editable_frame(save.call)
        if save.role != "internal" or not isinstance(call, ast.Call) or not isinstance(save.call.module, nn.Module):
            return
        if call.keywords or syntax.callee(call) == "functional_call":
            return
        is_weight = save.is_parameter or any(True for _ in save.call.module.buffers())
        if not is_weight or not isinstance(fault.live.value(call.func), nn.Module | None):
            return
        torch, imports = fault.torch_for(syntax.statement_of(call))
        layer, kind = building.atom(call.func), "parameters" if save.is_parameter else "buffers"
        copies = f"{{name: value.clone() for name, value in {layer}.named_{kind}()}}"
        arguments = ", ".join(map(syntax.text, call.args)) + "," * (len(call.args) == 1)
        splices += [*imports, *replace(call, f"{torch}.func.functional_call({layer}, {copies}, ({arguments}))")]
    if splices:
        yield Change(
            "Call the layer with a copy of its weights",
            "Backward then keeps the copies, which the later write cannot reach; gradients still arrive at the layer.",
            splices,
            Rank.FALLBACK,
        )


RULE = Rule(
    Family.OVERWRITE,
    propose=propose,
    examples=(
        Example(
            "Other weights are loaded for a second forward pass.",
            setup="""
                net, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), torch.randn(5, 3)
                other = {name: 0.5 * value for name, value in net.state_dict().items()}
            """,
            before="""
                first = net(x)
                net.load_state_dict(other)
                (first - net(x)).square().sum().backward()
            """,
            after="""
                first = torch.func.functional_call(net, {name: value.clone() for name, value in net.named_parameters()}, (x,))
                net.load_state_dict(other)
                (first - net(x)).square().sum().backward()
            """,  # noqa: E501
        ),
    ),
)
