"""The variables through which an old graph reaches a later step, and the code that detaches them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from inplace_check.rewrites import flow, syntax, variables
from inplace_check.rewrites.live import Live, path_to
from inplace_check.rewrites.rule import Fault
from inplace_check.rewrites.staleness import Round


def names_in(fault: Fault, repeat: Round) -> list[str]:
    """The carriers of all the cell's conflicts that the loop's function can spell, so that one edit serves them all."""
    found = (carrier for conflict in fault.conflicts for carrier in conflict.carriers if fault.conflict.carriers)
    return list(dict.fromkeys(c.name for c in found if c.name and _is_in_reach(c.name, c.scope, repeat.step)))


def _is_in_reach(name: str, known_in: str | None, near: ast.stmt) -> bool:
    scope = syntax.scope_of(near)
    if known_in == getattr(scope, "name", "<module>"):
        return True
    # A function in a cell can also set an attribute of a global.
    root, _, attribute = container_of(name).partition(".")
    is_global = known_in == "<module>" and syntax.source_of(near).origin.kind == "cell"
    return is_global and bool(attribute) and not variables.is_local(scope, root.partition("[")[0])


def container_of(name: str) -> str:
    """`model.state` for `model.state[0][1]`."""
    return _split(name)[0]


def _split(name: str) -> tuple[str, list[object]]:
    node, keys = ast.parse(name, mode="eval").body, []
    while isinstance(node, ast.Subscript):
        keys.append(getattr(node.slice, "value", None))
        node = node.value
    return ast.unparse(node), keys[::-1]


def is_renewed(name: str, repeat: Round, fault: Fault) -> bool:
    """Whether each round gives the variable a new value, as against one made before the loop."""
    if container_of(name) in flow.set_in(repeat.loop):
        return True
    made = (c.made_at for conflict in fault.conflicts for c in conflict.carriers if c.name == name)
    is_made_inside = any(syntax.is_within(node, repeat.loop) for call in made for node in syntax.frames_of(call))
    return is_made_inside and not name.isidentifier()


def other_states(known: Sequence[str], repeat: Round, live: Live) -> list[str]:
    """The same attribute in the model's other layers; with none known, any attribute of a layer that holds a graph."""
    wanted = {name.rpartition(".")[2] for name in known}
    names = {name.id: name for name in syntax.find(repeat.loop, ast.Name) if isinstance(name.ctx, ast.Load)}
    found = []
    for root, model in ((root, live.value(name)) for root, name in names.items()):
        for layer in model.modules() if isinstance(model, torch.nn.Module) else ():
            for attribute, value in (*vars(layer).items(), *layer.named_buffers(recurse=False)):
                is_state = isinstance(value, torch.Tensor) and not value.is_leaf and (not known or attribute in wanted)
                if is_state and (path := path_to(layer, model)) is not None:
                    found.append(f"{root}{path}.{attribute}")
    return found


def is_in_growing_list(name: str, repeat: Round, fault: Fault) -> bool:
    """Whether the loop, or a function of the forward pass, appends to the variable's container."""
    calls = [carrier.made_at for conflict in fault.conflicts for carrier in conflict.carriers]
    frames = [*fault.save_frames, *(node for call in calls for node in syntax.frames_of(call))]
    functions = {scope for node in frames if isinstance(scope := syntax.scope_of(node), syntax.Function)}
    grown = {path.rpartition(".")[2] for part in (repeat.loop, *functions) for path in flow.grown_in(part)}
    return container_of(name).rpartition(".")[2] in grown


def detaching(names: Sequence[str], near: ast.stmt, live: Live) -> str:
    """Statements that detach the variables, and all the other items of any container that they are in."""
    plain = [name for name in names if name.isidentifier() and not _is_sequence(live.spelled(name, near))]
    lines = [f"{', '.join(plain)} = {', '.join(f'{name}.detach()' for name in plain)}"] if plain else []
    for name in names:
        if name not in plain:
            container, keys = _split(name)
            if any(not isinstance(key, int) for key in keys):
                last = max(at for at, key in enumerate(keys) if not isinstance(key, int)) + 1
                container, keys = container + "".join(f"[{key!r}]" for key in keys[:last]), keys[last:]
            value = live.spelled(container, near)
            depth = len(keys) or int(_is_sequence(value))
            is_list = isinstance(value, list) or (value is None and _is_assigned_into(container, near))
            lines.append(f"{container} = {_detached(container, depth, is_list=is_list)}")
    return "\n".join(dict.fromkeys(lines))


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_assigned_into(container: str, near: ast.stmt) -> bool:
    stores = (node for node in syntax.find(syntax.module_of(near), ast.Subscript) if isinstance(node.ctx, ast.Store))
    return any((flow.path_of(node) or "").split(".")[-1] == container.split(".")[-1] for node in stores)


def _detached(code: str, depth: int, *, is_list: bool = False) -> str:
    if depth == 0:
        return f"{code}.detach()"
    item = "part" if depth == 1 else "layer" if depth == 2 else f"level_{depth}"
    items = f"{_detached(item, depth - 1)} for {item} in {code}"
    return f"[{items}]" if is_list else f"tuple({items})"
