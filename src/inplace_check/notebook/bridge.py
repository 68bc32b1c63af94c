"""Answers the JupyterLab extension.

It evaluates `answer(...)` as a user expression of an empty, silent request, which leaves no name, history entry or
execution count behind. Only `check_next` and `watch` load the IPython extension, and with it torch.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.display import JSON

from inplace_check.notebook.offers import Offer, Refused, file_digest, read_file, write_files
from inplace_check.report import Edit, Origin, digest, to_plain

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

Reply = dict[str, Any]


def answer(request: str) -> JSON:
    """`request` is a JSON object: the `action`, and its arguments by name."""
    arguments = json.loads(request)
    try:
        return JSON(_ACTIONS[arguments.pop("action")](get_ipython(), **arguments))
    except Refused as refusal:
        return JSON({"refused": str(refusal)})


def _status(shell: InteractiveShell, paths: list[str]) -> Reply:
    return {
        "watching": _is_loaded(shell) and _watcher(shell).watching,
        "digests": {path: file_digest(path) for path in paths if path.endswith(".py")},
    }


def _watch(shell: InteractiveShell, on: bool) -> Reply:
    _watcher(shell).set_watching(on)
    return {}


def _check_next(shell: InteractiveShell, cell_id: str) -> Reply:
    _watcher(shell).check_next(cell_id)
    return {}


def _apply(shell: InteractiveShell, report_id: str, fix: int) -> Reply:
    if not (offer := _offer(shell, report_id)):
        return _unknown(shell)
    return {"known": True, "run": to_plain(tuple(offer.apply(fix, shell.user_ns)))}


def _revert(shell: InteractiveShell, report_id: str, fix: int) -> Reply:
    if not (offer := _offer(shell, report_id)):
        return _unknown(shell)
    return {"known": True, "run": to_plain(tuple(offer.revert(fix)))}


def _unknown(shell: InteractiveShell) -> Reply:
    """Another kernel made the report, and its live objects are gone. `fresh`: this one has run no cell yet."""
    return {"known": False, "run": [], "fresh": shell.execution_count == 1}


def _edit_files(_shell: InteractiveShell, edits: list[dict[str, Any]]) -> Reply:
    """Edit files from a saved report's hunks. Names those that this kernel has already imported."""
    write_files([_restored(edit) for edit in edits])
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    return {"imported": [edit["origin"]["label"] for edit in edits if edit["origin"]["path"] in loaded]}


def _restored(stored: dict[str, Any]) -> Edit:
    origin = Origin(**stored["origin"])
    before = read_file(origin.path) if str(origin.path).endswith(".py") else None
    if before is None:
        raise Refused(f"{origin.path} is not a Python file that this kernel can read.")
    if digest(before) == stored["after_digest"]:
        return Edit(origin, before, before)
    lines = before.split("\n")
    for hunk in reversed(stored["hunks"]):
        lines[hunk["line"] - 1 : hunk["line"] - 1 + len(hunk["old"])] = hunk["new"]
    after = "\n".join(lines)
    if (digest(before), digest(after)) != (origin.digest, stored["after_digest"]):
        raise Refused(f"{origin.label} was edited after the report.")
    return Edit(origin, before, after)


def _is_loaded(shell: InteractiveShell) -> bool:
    return shell.extension_manager is not None and "inplace_check" in shell.extension_manager.loaded


def _offer(shell: InteractiveShell, report_id: str) -> Offer | None:
    return _watcher(shell).applier.find(report_id) if _is_loaded(shell) else None


def _watcher(shell: InteractiveShell) -> Any:
    if not _is_loaded(shell):
        shell.run_line_magic("load_ext", "inplace_check")
    from inplace_check.notebook.magics import watcher_of

    return watcher_of(shell)


_ACTIONS: dict[str, Callable[..., Reply]] = {
    "status": _status,
    "watch": _watch,
    "check_next": _check_next,
    "apply": _apply,
    "revert": _revert,
    "edit_files": _edit_files,
}
