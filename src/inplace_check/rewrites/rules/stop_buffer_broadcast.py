"""Switch off DDP's buffer broadcast.

`DistributedDataParallel` overwrites every buffer at the start of each forward pass, so a second forward pass spoils
the BatchNorm statistics that the first one saved. A fix for several processes is never replayed, so it is `unverified`.
The rule adds `broadcast_buffers=False` where the model is wrapped.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, syntax
from inplace_check.rewrites.rule import Change, Family, Fault, Rule


def propose(fault: Fault) -> Iterator[Change]:
    if fault.conflict.code is not Code.BUFFER_BROADCAST:
        return
    sources = dict.fromkeys(map(syntax.module_of, fault.save_frames))
    calls = [call for tree in sources for call in _wrappings(tree)]
    yield Change(
        "Switch off the buffer broadcast",
        "The second forward pass then leaves the statistics alone that the first one saved.",
        [splice for call in calls for splice in building.add_keyword(call, "broadcast_buffers", "False")],
        predicts="Each rank keeps its own running statistics, instead of taking those of rank 0.",
    )


def _wrappings(tree: ast.Module) -> list[ast.Call]:
    name = "DistributedDataParallel"
    names = {name, *(alias.asname for alias in syntax.find(tree, ast.alias) if alias.name == name)}
    return [call for call in syntax.find(tree, ast.Call) if syntax.callee(call) in names]


# The fault takes two processes, so it is tested with the command line, on the example of docs/codes/IP018.md.
RULE = Rule(Family.OVERWRITE, propose=propose, examples=())
