"""The `inplace-check` command."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from inplace_check.cli import arguments, output
from inplace_check.cli.arguments import BadInput, Request
from inplace_check.support import UnsupportedTorch

CLEAN, FINDINGS, FAILED = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    request = arguments.parse(argv)
    try:
        return _check(request)
    except (BadInput, UnsupportedTorch) as error:
        output.tell(str(error))
        return FAILED


def _check(request: Request) -> int:
    from inplace_check.cli import fixing, notebooks, scripts

    started = time.time_ns()
    run = notebooks.run if request.is_notebook else scripts.run
    with output.stdout_reserved() if request.json or request.diff else contextlib.nullcontext():
        report, has_failed = run(request)
    has_findings = report.status in ("fault", "silent")
    fix = fixing.chosen_fix(report, unsafe=request.unsafe_fixes)
    with output.one_rank_at_a_time():
        output.show(report, fix, request)
        if has_findings and request.fix and fix is not None:
            fixing.apply(fix, request, started)
            output.tell(f"Applied “{fix.title}”. Run the check again to confirm.")
            return CLEAN if fixing.mends_all(fix, report) else FINDINGS
        if has_findings and (hint := fixing.hint(report, fix, request)):
            output.tell(hint)
    return FINDINGS if has_findings else FAILED if has_failed else CLEAN
