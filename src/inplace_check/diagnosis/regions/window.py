"""Which indices of a large tensor the picture shows: the write first, then what lies round it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from inplace_check.diagnosis.regions.footprint import Footprint, Indices

# By rank: the most rows and columns. A tensor with further axes shows several smaller planes.
_MOST_SHOWN = {1: (24,), 2: (12, 20), 3: (6, 8)}
_MOST_PLANES = 4
_MOST_NEEDED_PLANES = 8
_PLANES_OF_A_UNIFORM_AXIS = 2
_SHOWN_OF_A_UNIFORM_AXIS = 5
_WHOLE_UNIFORM_AXIS = 8
_ROOM_ROUND_A_WRITE = 4


def choose_window(
    shape: Sequence[int], write: Footprint | None, others: Sequence[Footprint], musts: Sequence[tuple[int, ...]]
) -> tuple[tuple[int, ...], ...]:
    """`musts` are elements to show, the most wanted first. Of `others`, the edges are shown where there is room."""
    parts = [write, *others] if write else list(others)
    wishes, limits, needs, varies = [], [], [], []
    grid = _MOST_SHOWN.get(min(len(shape), 3), ())
    planes = len(shape) - len(grid)
    for axis, size in enumerate(shape):
        written = write.axes[axis] if write else ()
        needed = [index[axis] for index in musts]
        limit = grid[axis - planes] if axis >= planes else _MOST_NEEDED_PLANES
        varies.append(any(len(part.axes[axis]) < size or not part.is_product for part in parts))
        is_short = len(written) < size and len(written) <= limit
        if axis >= planes and is_short:
            limit = max(limit, len(written) + _ROOM_ROUND_A_WRITE)
        elif axis >= planes and size > _WHOLE_UNIFORM_AXIS and not varies[-1]:
            limit = min(limit, _SHOWN_OF_A_UNIFORM_AXIS)
        if size <= limit + 2:
            limit = size  # A gap would take as much room as what it hides.
        order = _by_importance(size, needed, written if is_short else (), [part.axes[axis] for part in parts], limit)
        wishes.append(list(dict.fromkeys(index for index in order if 0 <= index < size)))
        limits.append(limit)
        needs.append(len({*needed, *(written if is_short else ())}))
    limits[:planes] = _share_planes(shape[:planes], needs[:planes], varies[:planes])
    return tuple(tuple(sorted(wanted[:limit])) for wanted, limit in zip(wishes, limits, strict=True))


def _by_importance(size: int, musts: list[int], written: Indices, parts: list[Indices], limit: int) -> Iterator[int]:
    yield from musts
    yield from written
    for indices in parts:
        yield from (indices[0], indices[-1])
    for indices in parts[:1]:
        yield from (indices[0] - 1, indices[-1] + 1)
    yield from (0, size - 1)
    centre = musts[0] if musts else 0
    for distance in range(1, limit + 1):
        yield from (centre + distance, centre - distance)


def _share_planes(shape: Sequence[int], needs: list[int], varies: list[bool]) -> list[int]:
    """How many indices each leading axis gets. Axes along which nothing changes get what the others leave."""
    counts = [1] * len(shape)

    def grow(axis: int, most_planes: int) -> None:
        if counts[axis] < shape[axis] and math.prod(counts) // counts[axis] * (counts[axis] + 1) <= most_planes:
            counts[axis] += 1

    for turn, axis in itertools.product(range(1, _MOST_NEEDED_PLANES), range(len(shape))):
        if turn < needs[axis]:
            grow(axis, _MOST_NEEDED_PLANES)
    for _, axis in itertools.product(range(_MOST_PLANES), range(len(shape))):
        if varies[axis]:
            grow(axis, _MOST_PLANES)
    for axis in reversed(range(len(shape))):
        grow(axis, _PLANES_OF_A_UNIFORM_AXIS)
    return counts
