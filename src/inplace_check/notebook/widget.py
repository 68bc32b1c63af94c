"""The report as a widget, for front ends that lack our extension."""

from __future__ import annotations

from importlib import resources
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from inplace_check.notebook.offers import Refused

if TYPE_CHECKING:
    from inplace_check.notebook.applying import Applier
    from inplace_check.notebook.swapping import Phase
    from inplace_check.report import Report

_STATIC = resources.files("inplace_check.notebook") / "static"


class ReportWidget(anywidget.AnyWidget):
    """`texts` holds, for Copy, the new text of each fix's edited cells. `outcome` tells how far Apply has come."""

    # Given paths, anywidget would start a thread that watches them.
    _esm = (_STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (_STATIC / "widget.css").read_text(encoding="utf-8")

    report = traitlets.Dict().tag(sync=True)
    texts: traitlets.List[list[str | None]] = traitlets.List().tag(sync=True)
    outcome = traitlets.Dict().tag(sync=True)

    def __init__(self, applier: Applier) -> None:
        super().__init__()
        self._applier = applier
        self.on_msg(self._on_click)

    def show(self, report: Report, stored: dict[str, Any]) -> None:
        with self.hold_sync():
            self.report = stored
            self.texts = [
                [edit.after if edit.origin.kind == "cell" else None for edit in fix.edits] for fix in report.fixes
            ]

    def _on_click(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if message.get("action") == "cancel":
            self._applier.swapper.cancel()
        elif message.get("action") == "apply":
            try:
                if not (offer := self._applier.find(self.report["id"])):
                    raise Refused("This report is too old to apply. Run the cell again for a fresh one, or use Copy.")
                self._applier.swapper.request(offer, message["fix"], self._tell)
            except Refused as refusal:
                self._tell(message["fix"], "refused", str(refusal))

    def _tell(self, index: int, phase: Phase, message: str) -> None:
        # The serial number makes the same answer to a second click arrive too.
        self.outcome = {"fix": index, "phase": phase, "message": message, "serial": self.outcome.get("serial", 0) + 1}
