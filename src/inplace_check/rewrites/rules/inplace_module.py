"""Build the layer without `inplace=True`.

The edit goes to the line that built the layer, and Apply switches the flag off on the layers that line has built, so
their model keeps its weights. Where an installed package built the layer, the flag is set before the model is called.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from inplace_check.facts import Setting
from inplace_check.rewrites import building, layout, live, syntax
from inplace_check.rewrites.constructors import Constructors, layer_kinds
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.inplace_flag import SWITCH_OFF
from inplace_check.rewrites.writes import Write


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    for kind in layer_kinds(write):
        name = kind.__name__
        why = f"With that flag, this `{name}` overwrites its input; without it, it computes the same into a new tensor."
        kept = f"The input of the `{name}` keeps its values now; it used to be overwritten."
        flags, layers = Constructors(kind, write, fault.live).closure()
        if flags:
            splices = [splice for call, flag in flags.items() for splice in building.switch_off(call, flag)]
            settings = tuple(Setting(m, "inplace", False, syntax.source_of(call).span_of(call)) for m, call in layers)
            yield Change(SWITCH_OFF, why, splices, settings=settings, leftovers=kept)
        if layer := write.facts.call.module:
            yield from _set_before_use(layer, write, fault, why, kept, Rank.LAST if flags else Rank.BEST)


def _set_before_use(layer: nn.Module, write: Write, fault: Fault, why: str, kept: str, rank: Rank) -> Iterator[Change]:
    for frame in reversed(syntax.frames_of(write.facts.call)):
        for name in syntax.find(frame, ast.Name):
            model = fault.live.value(name)
            if not isinstance(model, nn.Module) or (path := live.path_to(layer, model)) is None:
                continue
            first = syntax.statement_of(frame)
            for loop in syntax.loops_round(frame):
                if any(
                    other.id == name.id and isinstance(other.ctx, ast.Store) for other in syntax.find(loop, ast.Name)
                ):
                    break
                first = loop
            splices = layout.insert_before(first, f"{name.id}{path}.inplace = False")
            yield Change(SWITCH_OFF, why, splices, rank, leftovers=kept)
            return


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "The dropout overwrites what the ReLU saved. The ReLU's own flag is harmless, and stays.",
            before="""
                net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.2, inplace=True))
                net(torch.randn(3, 4)).sum().backward()
            """,
            after="""
                net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.2))
                net(torch.randn(3, 4)).sum().backward()
            """,
        ),
        Example(
            "No line of the user's built the layer with the flag.",
            setup="""
                net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU())
                vars(net[2]).update(inplace=True)  # as a model from a package might come
            """,
            before="net(torch.randn(3, 4)).sum().backward()",
            after="""
                net[2].inplace = False
                net(torch.randn(3, 4)).sum().backward()
            """,
        ),
    ),
)
