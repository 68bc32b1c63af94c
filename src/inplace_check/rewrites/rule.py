"""What a rule is given, and what it gives back."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, IntEnum, auto
from functools import cached_property

from inplace_check.codes import Code
from inplace_check.facts import Conflict, Setting
from inplace_check.report import Safety
from inplace_check.rewrites import layout, syntax
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.splices import Splice
from inplace_check.rewrites.writes import Write, parse_write

_STALE_GRAPH = (Code.STEP_BEFORE_BACKWARD, Code.GRAPH_OUTLIVES_STEP, Code.SECOND_BACKWARD, Code.SILENT_OPTIMIZER)


class Family(Flag):
    """Copying mends an overwrite. On a stale graph it would also run, and train on old weights."""

    OVERWRITE = auto()
    REFUSAL = auto()
    STALE_GRAPH = auto()


def family_of(conflict: Conflict) -> Family:
    if conflict.code.is_refused_write:
        return Family.REFUSAL
    is_update = any(write.updates_parameter and not write.in_backward for write in conflict.writes)
    is_step = any(write.optimizer is not None for write in conflict.writes)
    if conflict.code in _STALE_GRAPH or is_step or (is_update and conflict.earlier_backwards):
        return Family.STALE_GRAPH
    return Family.OVERWRITE


class Rank(IntEnum):
    """How likely an expert is to write this. Within a rank, the order of the catalogue decides."""

    BEST = 0
    GOOD = 1
    FALLBACK = 2
    LAST = 3


@dataclass(frozen=True)
class Change:
    """One rule's answer to one conflict.

    `predicts` says how training will differ. `leftovers` says that only variables left behind will.
    `rebinds` is set where, from that statement on, that variable holds a fresh tensor.
    `onlooker` is filled in for the rule: code that may rely on the write that it drops.
    `has_rival`: the next best answer is worth showing too, since users will want to choose.
    """

    title: str
    why: str
    splices: Sequence[Splice]
    rank: Rank = Rank.BEST
    settings: tuple[Setting, ...] = ()
    predicts: str | None = None
    leftovers: str | None = None
    rebinds: tuple[ast.stmt, str] | None = None
    has_rival: bool = False
    onlooker: str | None = None


@dataclass(frozen=True)
class Fault:
    """One conflict, among all those of the cell."""

    conflict: Conflict
    conflicts: Sequence[Conflict]
    live: Live

    @cached_property
    def writes(self) -> list[Write]:
        parsed = (parse_write(writing, self.conflict.code, self.live) for writing in self.conflict.writes)
        return [write for write in parsed if write]

    @cached_property
    def save_frames(self) -> list[ast.AST]:
        return [node for save in self.conflict.saves for node in syntax.frames_of(save.call)]

    def saves_in(self, node: ast.AST) -> bool:
        return node in self._round_saves

    def saves_between(self, first: ast.stmt, last: ast.stmt) -> bool:
        """After `first`, up to and including `last`, in their block."""
        beside = (node for node in self._round_saves if isinstance(node, ast.stmt) and syntax.are_siblings(node, first))
        return any(syntax.position_of(first) < syntax.position_of(node) <= syntax.position_of(last) for node in beside)

    @cached_property
    def _round_saves(self) -> set[ast.AST]:
        return {node for frame in self.save_frames for node in (frame, *syntax.ancestors(frame))}

    def torch_for(self, statement: ast.stmt) -> tuple[str, list[Splice]]:
        """The user's name for torch, and the import that it takes where they have none."""
        if name := self.live.torch_name(statement):
            return name, []
        return "torch", layout.insert_before(syntax.enclosing(statement)[-1], "import torch")


@dataclass(frozen=True)
class Example:
    """`setup` is an earlier cell. `before` is the faulty cell, and `after` what the rule makes of it."""

    story: str
    before: str
    after: str
    setup: str = ""
    safety: Safety = "same-results"


@dataclass(frozen=True)
class Rule:
    """A rule answers either for a whole conflict (`propose`), or for one of its writes (`rewrite`)."""

    mends: Family
    examples: tuple[Example, ...]
    propose: Callable[[Fault], Iterable[Change]] | None = None
    rewrite: Callable[[Write, Fault], Iterable[Change]] | None = None
