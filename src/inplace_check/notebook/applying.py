"""Keeps the fixes on offer in one shell, for whichever front end applies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from inplace_check.notebook.offers import Offer
from inplace_check.notebook.swapping import Swapper

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

    from inplace_check.facts import Candidate
    from inplace_check.report import Report
    from inplace_check.sources.text import Source

# An offer can keep a model alive, so only the latest are kept.
_MAX_OFFERS = 16


class Applier:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._offers: dict[str, Offer] = {}
        self.swapper = Swapper(shell)

    def install(self) -> None:
        # First, so that the magic's transformer sees the swapped text.
        self._shell.input_transformers_cleanup.insert(0, self.swapper)
        self._shell.events.register("pre_run_cell", self._pre_run_cell)
        self._shell.events.register("post_run_cell", self.swapper.post_run_cell)

    def uninstall(self) -> None:
        self.swapper.cancel()
        self._offers.clear()
        self._shell.input_transformers_cleanup.remove(self.swapper)
        self._shell.events.unregister("pre_run_cell", self._pre_run_cell)
        self._shell.events.unregister("post_run_cell", self.swapper.post_run_cell)

    def offer(
        self, report: Report, candidates: Sequence[Candidate], born_after: int, cells: Sequence[Source] = ()
    ) -> None:
        """`candidates` is parallel to `report.fixes`. `cells` built the graph, and ends with the checked cell."""
        if not report.fixes or report.origin is None:
            return
        origins = (*(source.origin for source in cells[:-1]), report.origin)
        self._offers[report.id] = Offer(report, candidates, born_after, origins)
        if len(self._offers) > _MAX_OFFERS:
            del self._offers[next(iter(self._offers))]

    def find(self, report_id: str) -> Offer | None:
        return self._offers.get(report_id)

    def mended(self, cell_digest: str) -> bool:
        """A fix is in force for the cell with this text, although that text may be unchanged."""
        return any(offer.applied and offer.cells[-1].digest == cell_digest for offer in self._offers.values())

    def text_to_run(self, raw_cell: str) -> str:
        """What really runs when the user runs `raw_cell`. Empty if its text is swapped without being executed."""
        return self.swapper.text_to_run(raw_cell)

    def _pre_run_cell(self, info: ExecutionInfo) -> None:
        self.swapper.pre_run_cell(info)
        for offer in self._offers.values():
            offer.note_run(self.text_to_run(info.raw_cell or ""))
