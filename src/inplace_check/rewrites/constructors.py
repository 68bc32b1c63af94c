"""Which line built a live `inplace=True` layer, and which other layers that line built."""

from __future__ import annotations

import ast
import contextlib
import inspect

from torch import nn

from inplace_check.rewrites import syntax
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.rules.inplace_flag import flag_in
from inplace_check.rewrites.writes import Write
from inplace_check.sources import registry
from inplace_check.sources.text import Source

Flags = dict[ast.Call, ast.keyword | ast.expr]


class Constructors:
    def __init__(self, layer: nn.Module, write: Write, live: Live) -> None:
        self._layer = layer
        self._live = live
        self._places = {id(child): (owner, name) for owner in live.modules for name, child in owner.named_children()}
        self._flags: Flags = {}
        running = [span.source for span in write.facts.call.frames]
        for source in self._sources(running):
            if type(layer).__name__ in source.text and (tree := syntax.tree_of(source)):
                calls = (call for call in syntax.find(tree, ast.Call) if syntax.callee(call) == type(layer).__name__)
                self._flags |= {call: flag for call in calls if (flag := flag_in(call, type(layer)))}

    def closure(self) -> tuple[Flags, list[tuple[nn.Module, ast.Call]]]:
        """The lines that may have built the layer, and all layers that these lines may have built.

        The edited notebook, run from the top, must give the same model as the live one with its flags switched off.
        So where a layer may come from either of two lines, both lines are edited or neither is.
        """
        alike = [m for m in self._live.modules if type(m) is type(self._layer) and vars(m).get("inplace")]
        layers = {id(layer): (layer, self._possible(layer)) for layer in (self._layer, *alike)}
        calls = dict.fromkeys(layers[id(self._layer)][1])
        while more := [c for _, own in layers.values() if calls.keys() & set(own) for c in own if c not in calls]:
            calls |= dict.fromkeys(more)
        built = [(layer, own[0]) for layer, own in layers.values() if own and own[0] in calls]
        return {call: self._flags[call] for call in calls}, built

    def _sources(self, running: list[Source]) -> list[Source]:
        """Cells, and the user's files that define a model or anything that a cell has imported."""
        found = [*registry.known_sources()]
        for value in (*map(type, self._live.modules), *self._live.definitions()):
            with contextlib.suppress(TypeError, OSError):
                if (path := inspect.getfile(value)).endswith(".py") and registry.is_users(path):
                    found.append(registry.file_source(path))
        latest = {source.original.text: source for source in (*found, *running)}
        return [source for source in latest.values() if source.editable]

    def _possible(self, layer: nn.Module) -> list[ast.Call]:
        owner, name = self._places.get(id(layer), (None, ""))
        classes = {kind.__name__ for above in self._owners(layer) for kind in type(above).__mro__}
        calls = [call for call in self._flags if _may_be(call, owner, name, classes)]
        for narrower in (
            [call for call in calls if _position(call) == name or _attribute(call) == name],
            [call for call in calls if _class_name(call) in classes],
        ):
            calls = [call for call in calls if call in narrower] or calls
        return calls

    def _owners(self, layer: nn.Module) -> list[nn.Module]:
        owners: list[nn.Module] = []
        while id(layer) in self._places and (layer := self._places[id(layer)][0]) not in owners:
            owners.append(layer)
        return owners


def _may_be(call: ast.Call, owner: nn.Module | None, name: str, classes: set[str]) -> bool:
    if owner is None:
        return True
    if _position(call) is not None:
        siblings = getattr(syntax.parent(call), "args", [])
        is_alike = isinstance(owner, nn.Sequential) and all(map(_may_build, siblings, owner))
        if _position(call) != name or not is_alike:
            return False
    elif _attribute(call) not in (None, name) and not name.isdigit():
        return False
    scope = syntax.scope_of(call)
    return _class_name(call) in (None, *classes) or getattr(scope, "name", "") != "__init__"


def _may_build(argument: ast.expr, layer: nn.Module) -> bool:
    name = syntax.callee(argument)
    return not hasattr(nn, name or "?") or name == type(layer).__name__


def _position(call: ast.Call) -> str | None:
    """Its index, where the call is a plain argument of `Sequential(...)`."""
    above = syntax.parent(call)
    if not isinstance(above, ast.Call) or syntax.callee(above) != "Sequential" or call not in above.args:
        return None
    earlier = above.args[: above.args.index(call)]
    return None if any(isinstance(argument, ast.Starred) for argument in earlier) else str(len(earlier))


def _attribute(call: ast.Call) -> str | None:
    targets = getattr(syntax.parent(call), "targets", [])
    return targets[0].attr if len(targets) == 1 and isinstance(targets[0], ast.Attribute) else None


def _class_name(call: ast.Call) -> str | None:
    return next((above.name for above in syntax.ancestors(call) if isinstance(above, ast.ClassDef)), None)
