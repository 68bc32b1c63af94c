"""Apply in two steps, for front ends that let a kernel edit only the cell that is running.

The button records the fix. When the user runs an edited cell, its new text runs instead, and then replaces it.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from inplace_check.notebook import frontend
from inplace_check.notebook.offers import Offer, Refused
from inplace_check.report import Edit, Origin, digest

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

Phase = Literal["open", "pending", "applying", "applied", "refused"]
Listener = Callable[[int, Phase, str], None]

# The share of lines from which a cell with no id counts as an edited form of another.
_ALIKE = 0.5


@dataclass
class Swap:
    """`waiting` holds the cells that still show their old text. `to_run` is None until the fix has been applied.

    `ran` holds the digests, as in the report, of the cells that have run since.
    """

    offer: Offer
    index: int
    listener: Listener
    waiting: list[Edit]
    to_run: list[Origin] | None = None
    ran: set[str] = field(default_factory=set)

    def edit_for(self, text: str) -> Edit | None:
        """The new text counts too, since the user may have pasted it."""
        return next((edit for edit in self.waiting if digest(text) in (digest(edit.before), digest(edit.after))), None)

    def involves(self, text: str) -> bool:
        return bool(self.edit_for(text)) or any(origin.digest == digest(text) for origin in self.offer.cells)

    def executes(self, edit: Edit) -> bool:
        """An earlier cell is not executed if the fix has reached its objects: that would build the model anew."""
        return any(origin.digest == edit.origin.digest for origin in self.to_run or ())

    def tell(self, phase: Phase, message: str) -> None:
        self.listener(self.index, phase, message)


class Swapper:
    """An input transformer with its run-cell events. At most one fix is pending."""

    # IPython then leaves this transformer out when it only asks whether input is complete.
    has_side_effects = True

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._swap: Swap | None = None
        self._running: tuple[Swap, str] | None = None

    def request(self, offer: Offer, index: int, listener: Listener) -> None:
        """Only records the fix: a widget's callback may run on another thread, while a cell is running."""
        offer.check_no_other_applied(index)
        self.cancel()
        swap = self._swap = Swap(offer, index, listener, offer.cell_edits(index))
        swap.tell("pending", _instructions(swap))

    def cancel(self) -> None:
        swap, self._swap = self._swap, None
        if swap:
            swap.tell("open", "")

    def text_to_run(self, raw_cell: str) -> str:
        swap = self._swap
        if not swap or swap.to_run is None or not (edit := swap.edit_for(raw_cell)):
            return raw_cell
        return edit.after if swap.executes(edit) else ""

    def __call__(self, lines: list[str]) -> list[str]:
        # The fix is applied here, not in `pre_run_cell`: if that is refused, the old text must be what runs.
        swap, text = self._swap, "".join(lines)
        if not swap or not swap.involves(text):
            return lines
        if swap.to_run is None:
            try:
                swap.to_run = swap.offer.apply(swap.index, self._shell.user_ns)
            except Exception as error:
                reason = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
                self._give_up(swap, f"The fix was not applied. {reason}")
                return lines
        return (self.text_to_run(text).removesuffix("\n") + "\n").splitlines(keepends=True)

    def pre_run_cell(self, info: ExecutionInfo) -> None:
        swap, text = self._swap, info.raw_cell or ""
        if not swap:
            return
        if swap.to_run is not None and swap.involves(text):
            self._running = swap, text
            _notice(_running_notice(swap, swap.edit_for(text)))
            return
        running_id = getattr(info, "cell_id", None) or frontend.cell_id(self._shell)
        if edit := next((edit for edit in swap.waiting if _was_edited(edit, text, running_id)), None):
            self._give_up(
                swap,
                f"{edit.origin.label} was edited after the report, so nothing in it was replaced and it runs as "
                "you wrote it. Check again for a fresh fix, or use Copy.",
            )

    def post_run_cell(self, result: ExecutionResult | None) -> None:
        if not self._running or not result or result.info is None or result.info.raw_cell != self._running[1]:
            return
        (swap, text), self._running = self._running, None
        if edit := swap.edit_for(text):
            # What `set_next_input` sends, but for `clear_output`: Notebook 6 would wipe the results of this very run.
            payload = {"source": "set_next_input", "text": edit.after, "replace": True, "clear_output": False}
            assert self._shell.payload_manager is not None
            self._shell.payload_manager.write_payload(payload)
            if not result.success:
                _notice("The cell failed, so it may still show the old text. The fixed text runs until you edit it.")
                swap.tell("applying", f"{edit.origin.label} failed with the fixed text. Run it again, or use Copy.")
                return
            swap.waiting.remove(edit)
        swap.ran.add(edit.origin.digest if edit else digest(text))
        if swap.waiting:
            swap.tell("applying", f"Now run {_names(edit.origin for edit in swap.waiting)}, to update the text.")
            return
        if self._swap is swap:
            self._swap = None
        left = [origin for origin in swap.to_run or () if origin.digest not in swap.ran]
        swap.tell("applied", f"Applied. Now run {_names(left)} again." if left else "Applied.")

    def _give_up(self, swap: Swap, message: str) -> None:
        self._swap = None
        _notice(message)
        swap.tell("refused", message)


def _instructions(swap: Swap) -> str:
    checked = swap.offer.cells[-1]
    involved = {origin.digest: origin for origin in (*(edit.origin for edit in swap.waiting), *swap.offer.cells)}
    earlier = [origin for origin in involved.values() if origin.digest != checked.digest]
    if earlier:
        return (
            f"Now run {_names(earlier)} as it is, and then this cell. "
            "That puts the new text in. Objects that the fix can reach are not built again, so they keep their weights."
        )
    what = "its text is replaced" if swap.waiting else "the file is edited"
    return f"Now run this cell again ({checked.label}). The fixed code runs, and {what}."


def _running_notice(swap: Swap, edit: Edit | None) -> str:
    title = swap.offer.report.fixes[swap.index].title
    if edit is None:
        done = f"Applied “{title}”."
    elif swap.executes(edit):
        done = f"Running this cell with “{title}”. The new text replaces it at the end, so don't type in it until then."
    else:
        done = f"Applied “{title}” to this cell's text and to the live objects. The cell itself was not run again."
    others = [other.origin for other in swap.waiting if other is not edit]
    return f"{done} Run {_names(others)} too, to update the text there." if others else done


def _was_edited(edit: Edit, text: str, running_id: str | None) -> bool:
    if edit.origin.cell_id and running_id:
        return edit.origin.cell_id == running_id
    return difflib.SequenceMatcher(None, edit.before.splitlines(), text.splitlines()).ratio() >= _ALIKE


def _names(cells: Iterable[Origin]) -> str:
    return ", then ".join(origin.label for origin in cells)


def _notice(message: str) -> None:
    print(f"inplace-check: {message}")
