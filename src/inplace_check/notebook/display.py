"""Shows a report as one bundle, from which each front end takes the richest form that it knows."""

from __future__ import annotations

import sys
import uuid
from typing import TYPE_CHECKING, Any

from inplace_check.notebook import frontend
from inplace_check.terminal import text_for

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from inplace_check.notebook.applying import Applier
    from inplace_check.notebook.widget import ReportWidget
    from inplace_check.report import Report

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class ReportDisplay:
    """The report of one cell run. Each `show` replaces the one before."""

    def __init__(self, shell: InteractiveShell, applier: Applier) -> None:
        self._shell = shell
        self._applier = applier
        self._display_id: str | None = None
        self._widget: ReportWidget | None = None

    def show(self, report: Report) -> None:
        if not frontend.has_kernel(self._shell):
            print(report.progress or text_for(sys.stdout, report), flush=True)
        # A front end that names its cells can update their outputs. A console would keep the unfinished report.
        elif not report.progress or frontend.cell_id(self._shell):
            is_update = self._display_id is not None
            self._display_id = self._display_id or uuid.uuid4().hex
            self._shell.display_pub.publish(
                self._bundle(report), {}, transient={"display_id": self._display_id}, update=is_update
            )

    def _bundle(self, report: Report) -> dict[str, Any]:
        from inplace_check.views import html, stored, text

        report = stored.fit(report)
        data = stored.stored(report)
        bundle = {stored.MIME_TYPE: data, "text/html": html.render(report), "text/plain": text.render(report)}
        # nbconvert would save a widget's code in the notebook, and show it instead of the static report.
        if report.findings and frontend.is_attended(self._shell):
            from inplace_check.notebook.widget import ReportWidget

            self._widget = self._widget or ReportWidget(self._applier)
            self._widget.show(report, data)
            bundle[WIDGET_MIME_TYPE] = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        return bundle
