"""Says what Apply does beyond editing the text, and what it leaves to the user."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator, Sequence
from typing import Any

from inplace_check.facts import Candidate
from inplace_check.patching import stale
from inplace_check.patching.changes import changes_of
from inplace_check.patching.functions import swaps_for
from inplace_check.patching.patch import needs_running
from inplace_check.replay.compiling import compiled
from inplace_check.replay.reachable import Reachable
from inplace_check.sources.registry import known_sources
from inplace_check.sources.text import Source

_NAMES_SHOWN = 3


def describe(
    candidate: Candidate, namespace: dict[str, Any], born_after: int, checked: Source | None = None
) -> tuple[str, ...]:
    """`checked` is the cell that the user will run again anyway."""
    objects = Reachable(namespace)
    lines: list[str] = []
    for source in candidate.sources:
        if checked is None or source.original.origin.digest != checked.origin.digest:
            lines.extend(_about_source(source, candidate, objects))
    return (*lines, *_about_settings(candidate, objects), *_about_leftovers(objects, born_after, checked))


def listed(names: Sequence[str]) -> str:
    """Names as code in a phrase: `a`, `b`, `c` and 4 more."""
    unique = list(dict.fromkeys(names))
    parts = [f"`{name}`" for name in unique[:_NAMES_SHOWN]]
    if len(unique) > _NAMES_SHOWN:
        parts.append(f"{len(unique) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _about_source(source: Source, candidate: Candidate, objects: Reachable) -> Iterator[str]:
    label = source.origin.label
    swaps = [swap for swap in swaps_for(source.original, source, objects) if swap.is_edited and swap.is_possible]
    built = {change.builds for change in changes_of(source, candidate.settings)}
    if needs_running(source, candidate.settings, objects):
        if source.origin.kind == "file":
            yield f"Restart the kernel afterwards: this part of {label} runs only when it is imported."
        else:
            yield f"Run {label} again afterwards: the edit takes effect only then. What it builds starts afresh."
    elif instances := [
        objects.path(value) for kind, values in objects.by_type() if kind.__name__ in built for value in values
    ]:
        yield f"The old `__init__` built {listed(instances)}. Afterwards, run the cell that does so again."
    elif names := [swap.new.co_qualname.replace(".<locals>", "") for swap in swaps if swap.new.co_name != "__init__"]:
        yield f"Updates {listed(names)} in the running kernel. Weights are kept: don't run {label} again."


def _about_settings(candidate: Candidate, objects: Reachable) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for setting in candidate.settings:
        if setting.target in objects:
            groups.setdefault(f"{setting.attribute}={setting.value!r}", []).append(objects.path(setting.target))
    for assignment, names in groups.items():
        yield f"Sets `{assignment}` on {listed(names)}, so nothing has to be built again."


def _about_leftovers(objects: Reachable, born_after: int, checked: Source | None) -> Iterator[str]:
    # The next run binds the cell's own variables anew, so only the others are worth a word.
    rebound = _rebound_by(checked) if checked else set()
    graphs = [graph for graph in stale.stale_graphs(objects, born_after) if _root(objects.path(graph)) not in rebound]
    if names := _named(graphs, objects):
        yield f"Clears the old graph that the failed run left in {listed(names)}. No value changes."
    if names := _named([graph for graph in graphs if stale.was_overwritten_since(graph, born_after)], objects):
        cells = [cell for cell in known_sources() if cell is not checked and names[0] in _rebound_by(cell)]
        cell = cells[-1].origin.label if cells else "the cell that computed it"
        yield f"The failed run overwrote {listed(names)}. Run {cell} again first, or the gradients will stop there."
    if leaves := _named(stale.partial_gradients(objects, born_after), objects):
        yield f"Clears the `.grad` that the failed run left on {listed(leaves)}, which the next run would add to."


def _named(values: Sequence[Any], objects: Reachable) -> list[str]:
    paths = map(objects.path, values)
    return sorted((path for path in paths if path and not path.startswith("_")), key=lambda path: "[" in path)


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _rebound_by(cell: Source) -> set[str]:
    """The names that the cell sets before it reads them."""
    rebound, read = set(), set()
    for step in dis.get_instructions(compiled(cell)) if cell.tree else ():
        if step.opname == "LOAD_NAME":
            read.add(step.argval)
        elif step.opname == "STORE_NAME" and step.argval not in read:
            rebound.add(step.argval)
    return rebound
