"""One watched run of one cell."""

from __future__ import annotations

import bisect
import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import inplace_check
from inplace_check import pipeline
from inplace_check.diagnosis.summary import LEFT_HALF_DONE
from inplace_check.facts import Conflict
from inplace_check.messages import is_in_place_error
from inplace_check.notebook import own_backward
from inplace_check.notebook.cells import Cell
from inplace_check.notebook.options import Options
from inplace_check.recording import stacks
from inplace_check.recording.disguise import scrub_traceback
from inplace_check.recording.recorder import Recorder
from inplace_check.redirects import replaced
from inplace_check.report import Report
from inplace_check.sources import registry
from inplace_check.sources.text import Source

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from inplace_check.notebook.applying import Applier
    from inplace_check.replay.runnable import Runnable


@dataclass(frozen=True)
class Watched:
    """A watched cell, and the sequence numbers of the graph nodes that it made."""

    cell: Cell
    nodes: range


class CellCheck:
    """Unless it `was_asked` for, a check says nothing about a healthy cell, and runs no backward pass."""

    def __init__(
        self, shell: InteractiveShell, cell: Cell, options: Options, earlier: list[Watched], *, was_asked: bool
    ) -> None:
        self._shell = shell
        self._cell = cell
        self._options = options
        self._was_asked = was_asked
        self._earlier = earlier
        self._born_after = stacks.sequence_nr()
        self._replayed: Sequence[Source] = ()
        self._recorder = Recorder()
        self._active = contextlib.ExitStack()
        self._active.enter_context(replaced(shell, "showtraceback", self._shortened(shell.showtraceback)))
        self._active.enter_context(self._recorder)

    @property
    def backward_passes(self) -> int:
        return self._recorder.history.backward_passes

    def stop(self) -> None:
        self._active.close()
        self._earlier.append(Watched(self._cell, range(self._born_after, stacks.sequence_nr())))

    def report(
        self,
        error: BaseException | None,
        last_value: Any,
        applier: Applier,
        display: Callable[[Report], None],
        *,
        failed_before: bool,
    ) -> None:
        history, options, namespace = self._recorder.history, self._options, self._shell.user_ns
        if not self._was_asked and not (history.has_faults or history.bug or is_in_place_error(error)):
            return
        own = own_backward.OwnBackward()
        if self._was_asked and error is None and not history.backward_passes and not history.has_faults:
            own = own_backward.run(
                self._recorder, self._cell.source, namespace, options.loss, last_value, self._born_after
            )
        may_replay = options.verify and not isinstance(error, KeyboardInterrupt)
        run = pipeline.Run(
            self._recorder,
            error,
            namespace,
            "cell",
            cell=self._cell.source,
            replay=(lambda conflicts: self._replay(conflicts, own.expression)) if may_replay else None,
            budget=options.budget,
            born_after=self._born_after,
            own_loss=own.label,
            why_unchecked=own.why_not,
            failed_before=failed_before,
            notes=() if may_replay else (pipeline.NOT_REPLAYED,),
        )
        outcome = pipeline.examine(run, display)
        inplace_check._last_report = outcome.report
        applier.offer(outcome.report, outcome.candidates, self._born_after, self._replayed)
        if outcome.report.status != "error" or LEFT_HALF_DONE in outcome.report.notes:
            display(outcome.report)

    def _replay(self, conflicts: Sequence[Conflict], loss: str | None) -> Runnable:
        from inplace_check.replay.cell import CellReplay

        self._replayed = [*self._cells_that_built_the_graph(conflicts), self._cell.source]
        return CellReplay(self._shell.user_ns, self._replayed, self._born_after, loss)

    def _cells_that_built_the_graph(self, conflicts: Sequence[Conflict]) -> list[Source]:
        nodes = sorted(self._recorder.history.faulty_graph)
        calls = [saving.call for conflict in conflicts for saving in conflict.saves]
        calls += [writing.call for conflict in conflicts for writing in conflict.writes]
        calls += [call for conflict in conflicts for call in conflict.earlier_backwards]
        acted = {call.frames[-1].source for call in calls if call.frames}
        this = self._cell.source.origin
        return [
            source
            for watched in self._earlier[:-1]
            if (source := watched.cell.source) in acted
            or bisect.bisect_left(nodes, watched.nodes.start) < bisect.bisect_left(nodes, watched.nodes.stop)
            # What an earlier run of this very cell left is a leftover, not a step to repeat.
            if source.origin.digest != this.digest and (this.cell_id is None or source.origin.cell_id != this.cell_id)
        ]

    def _shortened(self, show: Any) -> Any:
        def showtraceback(*args: Any, **kwargs: Any) -> None:
            error = sys.exception()
            scrub_traceback(error)
            if error is not None and is_in_place_error(error):
                # Until the cell ends, since IPython formats the error once more for its history, which is slow.
                self._active.enter_context(replaced(error, "_render_traceback_", lambda: _short_traceback(error)))
            show(*args, **kwargs)

        return showtraceback


def _short_traceback(error: BaseException) -> list[str]:
    entry, where = error.__traceback__, []
    while entry is not None:
        code = entry.tb_frame.f_code
        if registry.is_users(code.co_filename) and (span := registry.span_of(code, entry.tb_lasti)):
            where = [f"{span.source.origin.label}, line {span.line}: {span.site().text.strip()}"]
        entry = entry.tb_next
    message = str(error).partition(" Hint: ")[0].partition("\n")[0]
    return [*where, f"\x1b[31m{type(error).__name__}\x1b[0m: {message}", "(`%tb` shows the full traceback.)"]
