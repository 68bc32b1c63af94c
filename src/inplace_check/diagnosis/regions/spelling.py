"""Footprints as the text that would select them: `b[1, 2:4]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from inplace_check.diagnosis.regions.footprint import Footprint, Indices, as_indices, sampled
from inplace_check.diagnosis.regions.lattice import Integers, Lattice
from inplace_check.diagnosis.regions.region import CHUNK

_MOST_LISTED = 6
_MOST_PARTS = 3


def spell(name: str, base: Lattice, parts: Iterable[Footprint], addresses: Iterable[Integers] = ()) -> str:
    """The union of the parts. Their `addresses` are read only if a few subscripts cannot name it."""
    shape = base.shape
    merged = _merged(list(dict.fromkeys(parts)), len(shape))
    if not merged:
        return f"no element of {name}"
    if any(part.size == base.size for part in merged):
        return name
    if len(merged) <= _MOST_PARTS and all(map(_is_subscript, merged)):
        return _joined([_subscript(name, shape, part.axes) for part in merged])
    union = sampled(base, addresses) if len(merged) > 1 else None
    return _spell_one(name, shape, union or merged[0])


def _merged(parts: list[Footprint], rank: int) -> list[Footprint]:
    """Products that differ along a single axis become one, an axis at a time."""
    if len(parts) < 2:
        return parts
    products = [part.axes for part in parts if part.is_product]
    for axis in reversed(range(rank)):
        groups: dict[tuple[Indices, ...], list[Indices]] = {}
        for axes in products:
            groups.setdefault(axes[:axis] + axes[axis + 1 :], []).append(axes[axis])
        products = [(*rest[:axis], run, *rest[axis:]) for rest, group in groups.items() for run in _union(group)]
    return [*map(Footprint.product, products), *(part for part in parts if not part.is_product)]


def _union(group: list[Indices]) -> list[Indices]:
    runs: list[Indices] = []
    for indices in sorted(group, key=lambda indices: indices[0]):
        if runs and _is_run(runs[-1]) and _is_run(indices) and indices[0] <= runs[-1][-1] + 1:
            runs[-1] = range(runs[-1][0], max(runs[-1][-1], indices[-1]) + 1)
        else:
            runs.append(indices)
    if len(runs) > 1 and sum(map(len, runs)) <= CHUNK:
        joined = as_indices(sorted(set().union(*runs)))
        if isinstance(joined, range) or len(runs) > _MOST_PARTS:
            return [joined]
    return runs


def _is_run(indices: Indices) -> bool:
    return isinstance(indices, range) and indices.step == 1


def _is_subscript(part: Footprint) -> bool:
    """Two lists in one subscript would be paired up, not combined."""
    lists = [axis for axis in part.axes if isinstance(axis, tuple)]
    return part.is_product and len(lists) <= 1 and all(len(axis) <= _MOST_LISTED for axis in lists)


def _spell_one(name: str, shape: Sequence[int], part: Footprint) -> str:
    if _is_subscript(part):
        return _subscript(name, shape, part.axes)
    if not part.complete:
        return f"{part.size:,} elements of {name}" if part.size else f"over {CHUNK:,} elements of {name}"
    if part.size == len(part.examples):
        return _joined([f"{name}[{', '.join(map(str, index))}]" for index in part.examples])
    hull = [axis if isinstance(axis, range) else range(axis[0], axis[-1] + 1) for axis in part.axes]
    is_narrow = 2 * math.prod(map(len, hull)) <= math.prod(shape)
    return f"{part.size:,} elements of {_subscript(name, shape, hull) if is_narrow else name}"


def _subscript(name: str, shape: Sequence[int], axes: Sequence[Indices]) -> str:
    scattered = [indices for indices in axes if not _is_run(indices)]
    if len(scattered) == 1 and len(scattered[0]) == 2:
        axes = [indices if _is_run(indices) else tuple(indices) for indices in axes]
    items = [_item(indices, size) for indices, size in zip(axes, shape, strict=True)]
    while items and items[-1] == ":":
        items.pop()
    if items[:3] == [":"] * 3 and len(items) == len(shape):
        items = ["...", *itertools.dropwhile(":".__eq__, items)]
    return f"{name}[{', '.join(items)}]" if items else name


def _item(indices: Indices, size: int) -> str:
    if len(indices) == size:
        return ":"
    if len(indices) == 1:
        return str(indices[0])
    if isinstance(indices, tuple):
        return str(list(indices))
    stop = indices[-1] + 1 if indices[-1] + indices.step < size else ""
    return f"{indices[0] or ''}:{stop}" + (f":{indices.step}" if indices.step > 1 else "")


def _joined(texts: Sequence[str]) -> str:
    return texts[0] if len(texts) == 1 else f"{', '.join(texts[:-1])} and {texts[-1]}"
