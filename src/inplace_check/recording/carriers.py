"""Find the variables that tie one training step's graph to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_check.recording import pins, scopes
from inplace_check.recording.events import Crossing
from inplace_check.recording.graphs import Node, Walk
from inplace_check.recording.places import Place, user_frames

_CROSSING_LIMIT = 16
_MOMENT_LIMIT = 64


class Carriers:
    def __init__(self) -> None:
        self._names: dict[tuple[int, int], tuple[str, str]] = {}
        self._moments: set[Hashable] = set()

    def note_names(self, frame: FrameType, moment: Hashable) -> None:
        """Note what each tensor with a history is called now, once for each `moment`."""
        if moment in self._moments or len(self._moments) >= _MOMENT_LIMIT:
            return
        self._moments.add(moment)
        names: dict[tuple[int, int], tuple[str, str]] = {}
        for scope in user_frames(frame):
            for name, value in scopes.named_values(scope.f_locals):
                if isinstance(value, Tensor) and (node := pins.node_of(value)) is not None:
                    names.setdefault((node._sequence_nr(), value.output_nr), (name, scope.f_code.co_name))
        self._names = names | self._names

    def crossings(
        self, walk: Walk, roots: Any, offender: Node, boundary: int, place_of: Callable[[Node], Place | None]
    ) -> tuple[Crossing, ...]:
        """The edges from nodes made after `boundary` to older ones that lead to `offender`."""
        edges: list[tuple[Node | None, Node, int]] = [
            (None, root.grad_fn, root.output_nr) for root in roots if isinstance(root, Tensor) and root.grad_fn
        ]
        consumers: dict[Node, list[Node]] = {}
        for node in walk.consumers:
            for producer, output_nr in node.next_functions:
                if producer is not None:
                    consumers.setdefault(producer, []).append(node)
                    if node._sequence_nr() >= boundary:
                        edges.append((node, producer, output_nr))
        downstream, queue = {offender}, [offender]
        for node in queue:
            for consumer in consumers.get(node, ()):
                if consumer not in downstream:
                    downstream.add(consumer)
                    queue.append(consumer)
        found: dict[tuple[int, int], Crossing] = {}
        for consumer, producer, output_nr in edges:
            key = (producer._sequence_nr(), output_nr)
            if key[0] < boundary and producer in downstream and key not in found and len(found) < _CROSSING_LIMIT:
                name, scope = self._names.get(key, (None, None))
                found[key] = Crossing(name, scope, place_of(producer), place_of(consumer) if consumer else None)
        return tuple(found.values())
