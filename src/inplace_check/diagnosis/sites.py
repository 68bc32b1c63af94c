"""Labelled places for the report."""

from __future__ import annotations

from inplace_check.facts import Call, Saving, Writing
from inplace_check.report import Site
from inplace_check.sources import syntax
from inplace_check.sources.text import Span


def site(call: Call | None, label: str, focus: Span | None = None) -> Site | None:
    """The user's line, with the library's beneath it. Where no line is the user's, the library's alone."""
    if call is None:
        return None
    library = call.library and call.library.site()
    if call.span is None:
        return call.library and call.library.site(label, call.module_path)
    return (focus or call.span).site(label, call.module_path, library)


def actor(call: Call) -> str | None:
    """Who did it, as the user would say: a layer's path, or the operation as it is spelled."""
    if call.library and call.module_path and not _is_inside_users_module(call):
        return f"`{call.module_path}` ({type(call.module).__name__})"
    spelled = call.span and syntax.operation_text(call.span)
    return f"`{spelled}`" if spelled else None


def _is_inside_users_module(call: Call) -> bool:
    """The running module is the one whose `forward` holds the user's line, not one that this line called."""
    owners = {function.partition(".")[0] for span in call.frames if (function := span.function)}
    return any(kind.__name__ in owners for kind in type(call.module).__mro__)


def saved(saving: Saving, what: str | None) -> Site | None:
    who = actor(saving.call)
    by = f" by {who}" if who else ""
    node = f", for {saving.node}" if saving.node else ""
    subject = "its result is saved here" if saving.role == "result" else "saved here"
    return site(saving.call, f"{subject}{by}{node}" + (f": `{what}`" if what else ""), saving.operand)


def written(writing: Writing, detail: str = "") -> Site | None:
    call = writing.call
    if call.operation == "backward":
        label = "written here: backward adds to `.grad` in place"
    elif writing.optimizer is not None:
        label = f"updated here by {type(writing.optimizer).__name__}"
    elif call.library and (who := actor(call)):
        label = f"written here by {who}"
    else:
        label = "written here, during backward" if writing.in_backward else "written here"
    focus = writing.target if call.operation in ("", "__setitem__") else None
    return site(call, label + detail, focus)
