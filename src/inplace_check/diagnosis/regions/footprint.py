"""A region in the indices of the tensor that the user knows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inplace_check.diagnosis.regions.lattice import Axis, Integers, Lattice
from inplace_check.diagnosis.regions.region import CHUNK, Region, distinct

Indices = range | tuple[int, ...]

_MOST_EXAMPLES = 3


class Footprint(NamedTuple):
    """Some of a tensor's elements, at least one.

    `axes` holds the indices that occur on each axis; in a product, every combination of them is an element.
    A footprint that is not `complete` was read from the first elements of a large region, whose size may be unknown.
    """

    axes: tuple[Indices, ...]
    examples: tuple[tuple[int, ...], ...]
    size: int | None
    complete: bool = True

    @classmethod
    def product(cls, axes: Iterable[Indices]) -> Footprint:
        axes = tuple(axes)
        return cls(axes, (tuple(axis[0] for axis in axes),), math.prod(map(len, axes)))

    @property
    def is_product(self) -> bool:
        return self.complete and self.size == math.prod(map(len, self.axes))


def footprint(base: Lattice, region: Region) -> Footprint | None:
    """None where the region holds no element of `base`, which must be nested."""
    if region.most_elements == 0:
        return None
    if region.picks is None and (box := _box(base, region.lattice)):
        return box
    hull = _box(base, region.lattice.compact())
    is_counted = region.lattice.itemsize == base.itemsize and (hull or _is_one_run(base, region.lattice))
    return sampled(base, region.walk(base.itemsize), region.known_size if is_counted else None)


def shared_footprint(
    base: Lattice, saved: tuple[Region, Footprint], written: tuple[Region, Footprint]
) -> Footprint | None:
    (saved_region, saved_part), (written_region, written_part) = saved, written
    if min(saved_region.lattice.itemsize, written_region.lattice.itemsize) >= base.itemsize:
        if saved_part.size == base.size:
            return written_part
        if written_part.size == base.size:
            return saved_part
        if saved_part.is_product and written_part.is_product:
            axes = [_intersection(*pair) for pair in zip(saved_part.axes, written_part.axes, strict=True)]
            return Footprint.product(axes) if all(axes) else None
    return sampled(base, shared_addresses(base, saved_region, written_region))


def shared_addresses(base: Lattice, saved: Region, written: Region) -> Iterator[Integers]:
    """An address in each element of `base` that both regions hold."""
    pieces = np.arange(0, min(saved.lattice.itemsize, written.lattice.itemsize), base.itemsize)
    return (np.add.outer(chunk, pieces).ravel() for chunk in saved.shared_with(written))


def _box(base: Lattice, lattice: Lattice) -> Footprint | None:
    """The slices of `base` that make up exactly the compact `lattice`, if there are any."""
    first, last = base.index_of(lattice.start), base.index_of(lattice.last + lattice.itemsize - 1)
    if first is None or last is None or any(high < low for low, high in zip(first, last, strict=True)):
        return None
    wanted = lattice.as_bytes()
    ranges = [range(low, high + 1) for low, high in zip(first, last, strict=True)]
    if _sliced(base, ranges) != wanted:
        ranges = [_stepped(axis, indices, lattice) for axis, indices in zip(base.axes, ranges, strict=True)]
    return Footprint.product(map(_plain_range, ranges)) if _sliced(base, ranges) == wanted else None


def _stepped(axis: Axis, indices: range, lattice: Lattice) -> range:
    """The range with the least step that lands on the lattice's next element along this axis."""
    span = len(indices) - 1
    divisors = [step for step in range(1, math.isqrt(span) + 1) if span % step == 0]
    steps = divisors + [span // step for step in reversed(divisors)]
    step = next((step for step in steps if lattice.index_of(lattice.start + step * axis.stride) is not None), 1)
    return indices[::step]


def _sliced(base: Lattice, ranges: Sequence[range]) -> Lattice:
    pairs = list(zip(base.axes, ranges, strict=True))
    axes = (Axis(axis.stride * indices.step, len(indices)) for axis, indices in pairs)
    return base.with_axes(axes, sum(axis.stride * indices.start for axis, indices in pairs)).as_bytes()


def _is_one_run(base: Lattice, part: Lattice) -> bool:
    """Whether `base` has no holes, and `part` lies within it."""
    return (
        base.last - base.start == (base.size - 1) * base.itemsize and base.start <= part.start <= part.last <= base.last
    )


def sampled(base: Lattice, chunks: Iterable[Integers], known_size: int | None = None) -> Footprint | None:
    """The footprint of these addresses, or of the first of them if they are many."""
    weights = [math.prod(base.shape[axis + 1 :]) for axis in range(len(base.axes))]
    positions = np.zeros(0, np.int64)
    for addresses in _batched(chunks):
        index, inside = base.locate(addresses)
        found = sum((along * weight for along, weight in zip(index, weights, strict=True)), np.zeros_like(addresses))
        positions = distinct(np.concatenate([positions, found[inside]]))
        if len(positions) > CHUNK:
            break
    if not len(positions):
        return None
    index = [positions // weight % size for weight, size in zip(weights, base.shape, strict=True)]
    examples = tuple(tuple(int(along[row]) for along in index) for row in range(min(len(positions), _MOST_EXAMPLES)))
    axes = tuple(as_indices(distinct(along).tolist()) for along in index)
    complete = len(positions) <= CHUNK or len(positions) == known_size
    return Footprint(axes, examples, len(positions) if complete else known_size, complete)


def _batched(chunks: Iterable[Integers]) -> Iterator[Integers]:
    batch, length = [], 0
    for chunk in chunks:
        batch.append(chunk)
        length += len(chunk)
        if length >= CHUNK:
            yield np.concatenate(batch)
            batch, length = [], 0
    if batch:
        yield np.concatenate(batch)


def as_indices(values: Sequence[int]) -> Indices:
    """Sorted, distinct indices, as a range where they are evenly spaced."""
    if len(values) < 2:
        return range(values[0], values[0] + 1) if values else range(0)
    even = range(values[0], values[-1] + 1, values[1] - values[0])
    return even if len(even) == len(values) and list(even) == list(values) else tuple(values)


def _plain_range(indices: range) -> range:
    return indices if len(indices) > 1 else range(indices.start, indices.start + len(indices))


def _intersection(left: Indices, right: Indices) -> Indices:
    if isinstance(left, range) and isinstance(right, range):
        step, stop = math.lcm(left.step, right.step), min(left[-1], right[-1]) + 1
        coarse, fine = sorted((left, right), key=lambda indices: -indices.step)
        tried = coarse[max(0, -((coarse.start - fine.start) // coarse.step)) :][: step // coarse.step]
        return _plain_range(range(next((index for index in tried if index in fine), stop), stop, step))
    listed, other = (left, right) if isinstance(left, tuple) else (right, left)
    members = other if isinstance(other, range) else set(other)
    return as_indices([index for index in listed if index in members])
