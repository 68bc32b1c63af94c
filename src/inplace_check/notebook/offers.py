"""The fixes of one report, and the one way to apply and revert them. A cell's text is left to the front end."""

from __future__ import annotations

import contextlib
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inplace_check.report import Edit, Origin, Report, digest

if TYPE_CHECKING:
    from inplace_check.facts import Candidate
    from inplace_check.patching import Patch


class Refused(Exception):
    """Nothing was changed. The message tells the user why."""


@dataclass
class Applied:
    """`rebuilt` names the edited cells that ran since. What they made is new, so a revert does not reach it."""

    index: int
    patch: Patch
    rebuilt: set[Origin] = field(default_factory=set)


@dataclass
class Offer:
    """`candidates` is parallel to `report.fixes`. `cells` built the graph that failed; the checked cell is last."""

    report: Report
    candidates: Sequence[Candidate]
    born_after: int
    cells: tuple[Origin, ...]
    applied: Applied | None = None

    def cell_edits(self, index: int) -> list[Edit]:
        return [edit for edit in self.report.fixes[index].edits if edit.origin.kind == "cell"]

    def file_edits(self, index: int) -> list[Edit]:
        return [edit for edit in self.report.fixes[index].edits if edit.origin.kind == "file"]

    def check_no_other_applied(self, index: int) -> None:
        if self.applied and self.applied.index != index:
            raise Refused(f"“{self.report.fixes[self.applied.index].title}” is already applied.")

    def apply(self, index: int, namespace: dict[str, Any]) -> list[Origin]:
        """Edit the files and the live objects, once. Returns the cells to run next, in order."""
        from inplace_check import patching

        self.check_no_other_applied(index)
        with contextlib.ExitStack() as rollback:
            # Live functions are matched against their file, so they are patched while it still has the old text.
            if not (applied := self.applied):
                for edit in self.file_edits(index):
                    if file_digest(edit.origin.path) != digest(edit.before):
                        raise Refused(f"{edit.origin.label} has changed since the report.")
                applied = Applied(index, patching.apply(self.candidates[index], namespace, self.born_after))
                rollback.callback(applied.patch.revert)
            write_files(self.file_edits(index))
            rollback.pop_all()
        self.applied = applied
        return self._cells_to_run(applied)

    def revert(self, index: int) -> list[Origin]:
        """Put the files and the live code back. Returns the cells that must run again to complete that."""
        self.check_no_other_applied(index)
        write_files(Edit(edit.origin, edit.after, edit.before) for edit in self.file_edits(index))
        applied, self.applied = self.applied, None
        if not applied:
            return []
        applied.patch.revert()
        return [edit.origin for edit in self.cell_edits(index) if edit.origin in applied.rebuilt]

    def note_run(self, text: str) -> None:
        if self.applied:
            edits = self.cell_edits(self.applied.index)
            self.applied.rebuilt.update(edit.origin for edit in edits if digest(edit.after) == digest(text))

    def _cells_to_run(self, applied: Applied) -> list[Origin]:
        unreached = [source.original.origin for source in applied.patch.rerun]
        watched = {origin.digest for origin in self.cells}
        return [*(origin for origin in unreached if origin.digest not in watched), *self.cells]


def write_files(edits: Iterable[Edit]) -> None:
    """Write every edit or none. A file that already has its new text is left alone."""
    from inplace_check.patching.files import EditRefused, write_edit

    with contextlib.ExitStack() as rollback:
        for edit in edits:
            if file_digest(edit.origin.path) == digest(edit.after):
                continue
            try:
                write_edit(edit)
            except EditRefused as refusal:
                raise Refused(str(refusal)) from refusal
            rollback.callback(write_edit, Edit(edit.origin, edit.after, edit.before))
        rollback.pop_all()


def file_digest(path: str | None) -> str | None:
    text = read_file(path)
    return None if text is None else digest(text)


def read_file(path: str | None) -> str | None:
    try:
        with tokenize.open(path or "") as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return None
