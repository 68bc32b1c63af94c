"""A set of elements that is never spelt out all at once: it is asked about addresses, or walked in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inplace_check.diagnosis.regions.lattice import Axis, Booleans, Integers, Lattice

CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class Listed:
    """Row-major positions, sorted and distinct."""

    positions: Integers

    @property
    def count(self) -> int:
        return len(self.positions)

    def has(self, positions: Integers) -> Booleans:
        return np.searchsorted(self.positions, positions, "right") > np.searchsorted(self.positions, positions)

    def chunks(self) -> Iterator[Integers]:
        return (self.positions[start : start + CHUNK] for start in range(0, len(self.positions), CHUNK))


@dataclass(frozen=True, eq=False)
class Tested:
    """The row-major positions below `size` that pass a test. There are `count` of them."""

    size: int
    count: int
    has: Callable[[Integers], Booleans]

    def chunks(self) -> Iterator[Integers]:
        return (positions[self.has(positions)] for positions in _counting(self.size))


@dataclass(frozen=True)
class Region:
    """All of `lattice`, or only the `picks` among the positions of its first `picked_axes` axes."""

    lattice: Lattice
    picks: Listed | Tested | None = None
    picked_axes: int = 0

    @classmethod
    def whole(cls, lattice: Lattice) -> Region:
        return cls(lattice.compact())

    @classmethod
    def picked(cls, lattice: Lattice, axes: list[int], picks: Listed | Tested) -> Region:
        """`picks` are positions among `axes`, taken in that order."""
        outer = lattice.with_axes(lattice.axes[number] for number in axes)
        inner = lattice.with_axes(axis for number, axis in enumerate(lattice.axes) if number not in axes).compact()
        if picks.count == 0:
            return cls.nothing(lattice)
        if picks.count == outer.size:
            return cls.whole(lattice)
        if isinstance(picks, Tested) and picks.size <= CHUNK:
            picks = Listed(np.concatenate(list(picks.chunks())))
        if isinstance(picks, Listed) and picks.count == 1:
            return cls(inner._replace(start=int(outer.addresses(picks.positions)[0])))
        return cls(lattice.with_axes(outer.axes + inner.axes), picks, len(axes))

    @classmethod
    def nothing(cls, lattice: Lattice) -> Region:
        return cls(lattice.with_axes([Axis(lattice.itemsize, 0)]))

    @cached_property
    def outer(self) -> Lattice:
        return self.lattice.with_axes(self.lattice.axes[: self.picked_axes])

    @cached_property
    def inner(self) -> Lattice:
        """What follows each pick, from address 0."""
        return Lattice(0, self.lattice.axes[self.picked_axes :], self.lattice.itemsize)

    @property
    def most_elements(self) -> int:
        return self.picks.count * self.inner.size if self.picks else self.lattice.size

    @property
    def known_size(self) -> int | None:
        """The number of elements, where it needs no counting."""
        return self.most_elements if self.lattice.is_nested else None

    def walk(self, unit: int) -> Iterator[Integers]:
        """The address of each element, or of each `unit` bytes of a larger one. An address may come twice."""
        pieces = np.arange(0, self.lattice.itemsize, unit)
        for positions in self.picks.chunks() if self.picks else [np.zeros(1, np.int64)]:
            anchors = self.outer.addresses(positions)
            for numbers in _counting(len(anchors) * self.inner.size):
                anchor, position = np.divmod(numbers, self.inner.size)
                yield np.add.outer(anchors[anchor] + self.inner.addresses(position), pieces).ravel()

    def touches(self, addresses: Integers, itemsize: int) -> Booleans:
        """For each element of `itemsize` bytes at `addresses`, whether any part of it is in the region."""
        pieces = range(0, itemsize, self.lattice.itemsize)
        return np.logical_or.reduce([self._holds(addresses + piece) for piece in pieces])

    def shared_with(self, other: Region) -> Iterator[Integers]:
        """The addresses that both hold, in chunks that are never empty."""
        if self.lattice.meets(other.lattice) is False:
            return
        # Asking a lattice that is not nested means walking it, so such a one is walked just once, here.
        walked, asked = sorted((self, other), key=lambda region: (region.lattice.is_nested, region.most_elements))
        for addresses in walked.walk(asked.lattice.itemsize):
            if len(shared := addresses[asked._holds(addresses)]):
                yield shared

    def meets(self, other: Region) -> bool:
        if not (self.picks or other.picks) and (answer := self.lattice.meets(other.lattice)) is not None:
            return answer
        return next(self.shared_with(other), None) is not None

    def _holds(self, addresses: Integers) -> Booleans:
        itemsize = self.lattice.itemsize
        if not self.lattice.is_nested:
            starts, found = addresses - addresses % itemsize, np.zeros(addresses.shape, bool)
            for chunk in self.walk(itemsize):
                found |= np.isin(starts, chunk)
            return found
        index, inside = self.lattice.locate(addresses)
        if self.picks:
            shape = self.outer.shape
            positions = sum(index[axis][inside] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            inside[inside] = self.picks.has(np.asarray(positions))
        return inside


def distinct(positions: Integers) -> Integers:
    positions = np.sort(positions, axis=None)
    return positions[np.diff(positions, prepend=-1) > 0]


def _counting(stop: int) -> Iterator[Integers]:
    return (np.arange(start, min(start + CHUNK, stop), dtype=np.int64) for start in range(0, stop, CHUNK))
