"""The stale graphs and partial gradients that Apply clears."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from inplace_check.recording import internals, pins
from inplace_check.replay.inspection import grad_of
from inplace_check.replay.leftovers import clear_grad, is_leftover
from inplace_check.replay.reachable import Reachable
from inplace_check.replay.tensors import has_history

_REMEMBERED_FAILURES = 32
_leaves_reached: dict[int, list[weakref.ref[torch.Tensor]]] = {}


def note_leaves_reached(born_after: int, leaves: Iterable[torch.Tensor]) -> None:
    """A replay shows which gradients the failed cell writes. Apply then leaves those of other models alone."""
    _leaves_reached[born_after] = list(map(weakref.ref, leaves))
    if len(_leaves_reached) > _REMEMBERED_FAILURES:
        del _leaves_reached[next(iter(_leaves_reached))]


def stale_graphs(objects: Reachable, born_after: int) -> list[torch.Tensor]:
    with internals.unwatched():
        return [tensor for tensor in objects.of_type(torch.Tensor) if is_leftover(tensor, born_after)]


def partial_gradients(objects: Reachable, born_after: int) -> list[torch.Tensor]:
    """The leaves that hold them."""
    leaves = objects.of_type(torch.Tensor)
    if born_after in _leaves_reached:
        reached = {id(leaf()) for leaf in _leaves_reached[born_after]}
        leaves = [leaf for leaf in leaves if id(leaf) in reached]
    with internals.unwatched():
        return [leaf for leaf in leaves if not has_history(leaf) and grad_of(leaf) is not None]


def clear(objects: Reachable, born_after: int) -> None:
    """Every value stays. Views cannot be detached in place, so their holders get a detached twin."""
    for leaf in partial_gradients(objects, born_after):
        clear_grad(leaf)
    twins = {}
    for tensor in stale_graphs(objects, born_after):
        if internals.base_of(tensor) is None:
            tensor.detach_()
        else:
            twins[id(tensor)] = tensor.detach()
    objects.substitute(twins)


def was_overwritten_since(tensor: torch.Tensor, born_after: int) -> bool:
    """Whether an earlier cell computed this tensor and the failed cell wrote to it, which clearing cannot undo."""
    node = pins.node_of(tensor) if internals.version_of(tensor) else None
    if node is None or internals.sequence_number(node) < born_after:
        return False
    # The first input of an in-place operation's node is the history that the tensor had before.
    walked = []
    while node is not None and internals.sequence_number(node) >= born_after:
        walked.append(node)
        node = node.next_functions[0][0] if node.next_functions else None
    pins.pin_walked(walked)
    return node is not None
