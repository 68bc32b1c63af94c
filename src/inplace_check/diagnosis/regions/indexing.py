"""The elements that a subscript, a mask or some index tensors select."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inplace_check.diagnosis.regions.lattice import Axis, Booleans, Lattice
from inplace_check.diagnosis.regions.region import Listed, Region, Tested, distinct

# Index tensors are combined in memory, at 8 bytes for each position.
MOST_INDICES = 1 << 24


class UnknownRegion(Exception):
    """What was recorded of a write does not tell which elements it touched."""


def as_array(value: Any) -> np.ndarray:
    """A mask or some indices. Anything else, such as an argument that was not kept, is an unknown region."""
    # `Tensor.numpy()` would mark the user's tensor as one that can no longer be resized.
    array = np.from_dlpack(value.detach().cpu()) if isinstance(value, torch.Tensor) else _from_sequence(value)
    if array.size and array.dtype.kind not in "biu":
        raise UnknownRegion
    return array


def subscripted(view: Lattice, subscript: Any) -> Region:
    """`view[subscript]`, by PyTorch's rules."""
    items = [_item(item) for item in (subscript if _is_tuple(subscript) else (subscript,))]
    if any(item is False for item in items):
        return Region.nothing(view)
    items = [item for item in items if item is not None and item is not True]
    spare = len(view.axes) - sum(map(_axes_taken, items))
    if not any(item is ... for item in items):
        items.append(...)

    remaining = iter(view.axes)
    axes: list[Axis] = []
    arrays: dict[int, np.ndarray] = {}
    shift = 0
    for item in items:
        if item is ...:
            axes += [next(remaining) for _ in range(spare)]
            spare = 0
        elif isinstance(item, np.ndarray):
            arrays[len(axes)] = item
            axes += [next(remaining) for _ in range(_axes_taken(item))]
        else:
            stride, size = next(remaining)
            chosen = range(size)[item]
            if isinstance(chosen, range):
                axes.append(Axis(stride * chosen.step, len(chosen)))
            shift += stride * (chosen.start if isinstance(chosen, range) else chosen)
    return _advanced(view.with_axes(axes, shift), arrays)


def masked(view: Lattice, mask: Booleans, first_axis: int) -> Region:
    """`mask` lies over the axes from `first_axis` on, and is repeated along those where it has one entry."""
    varies = [size != 1 and stride != 0 for size, stride in zip(mask.shape, mask.strides, strict=True)]
    if mask.size == 0:
        return Region.nothing(view)
    mask = mask[(*(slice(None) if flag else 0 for flag in varies), ...)]
    flat = mask.reshape(-1) if mask.flags.c_contiguous else mask.flat
    axes = [first_axis + number for number, flag in enumerate(varies) if flag]
    return Region.picked(view, axes, Tested(mask.size, int(np.count_nonzero(mask)), flat.__getitem__))


def indexed(view: Lattice, indices: dict[int, np.ndarray]) -> Region:
    """The elements whose index on each of these axes is given by its array, all of them broadcast together."""
    if math.prod(np.broadcast_shapes(*(index.shape for index in indices.values()))) > MOST_INDICES:
        raise UnknownRegion
    if view.size == 0:
        return Region.nothing(view)
    shape = [view.axes[axis].size for axis in indices]
    positions = np.ravel_multi_index([index.astype(np.int64) for index in indices.values()], shape, mode="wrap")
    return Region.picked(view, list(indices), Listed(distinct(np.asarray(positions))))


def _advanced(view: Lattice, arrays: dict[int, np.ndarray]) -> Region:
    if not arrays:
        return Region.whole(view)
    indices: dict[int, np.ndarray] = {}
    for axis, array in arrays.items():
        if array.dtype != bool:
            indices[axis] = array
        elif len(arrays) == 1:
            return masked(view, array, axis)
        else:
            indices.update(enumerate(np.nonzero(array), axis))
    return indexed(view, indices)


def _from_sequence(value: Any) -> np.ndarray:
    def plain(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [plain(part) for part in item]
        return item.tolist() if isinstance(item, torch.Tensor) else item

    return np.asarray(plain(value))


def _is_tuple(subscript: Any) -> bool:
    """PyTorch also reads a short list as a tuple, if it holds more than numbers."""
    if isinstance(subscript, list) and len(subscript) < 32:
        parts = (Sequence, torch.Tensor, np.ndarray, slice, type(None), type(...))
        return any(isinstance(item, parts) for item in subscript)
    return isinstance(subscript, tuple)


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, int | slice):
        return item
    if not isinstance(item, Sequence | torch.Tensor | np.ndarray):
        return operator.index(item)
    array = as_array(item)
    if array.dtype == np.uint8:
        array = array.view(bool)
    return array.item() if array.ndim == 0 else array


def _axes_taken(item: Any) -> int:
    if item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1
