"""`with inplace_check.check():`, for scripts and tests."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType

import inplace_check
from inplace_check import pipeline
from inplace_check.recording.disguise import scrub_traceback
from inplace_check.recording.recorder import Recorder
from inplace_check.report import Report
from inplace_check.support import require_supported_torch, warn_of_bug
from inplace_check.terminal import text_for


def print_report(report: Report) -> None:
    print(text_for(sys.stdout, report), flush=True)


class CheckedBlock:
    """A block can't be run again, so its fixes are unverified."""

    def __init__(self, on_report: Callable[[Report], None] = print_report, subject: str = "block") -> None:
        self._subject = subject
        self._on_report = on_report

    def __enter__(self) -> None:
        require_supported_torch()
        self._recorder = Recorder().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._recorder.__exit__()
        try:
            scrub_traceback(error)
            run = pipeline.Run(self._recorder, error, namespace=sys._getframe(1).f_globals, subject=self._subject)
            inplace_check._last_report = report = pipeline.examine(run).report
            self._on_report(report)
        except Exception as bug:
            warn_of_bug(bug, "your code ran as usual, but there is no report")
