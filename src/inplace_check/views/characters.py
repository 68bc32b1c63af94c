"""Users' text made safe to show, and measured in the columns of a fixed-width font."""

from __future__ import annotations

import html
import re
import unicodedata

ELLIPSIS = "…"
_TAB = "    "
# Control codes steer a terminal, direction marks reorder what follows, and the rest is not valid in XML or UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal or a parser would act on."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\t", _TAB).replace("\r", "").replace("\n", " "))


def escaped(text: str) -> str:
    """`text` for HTML or SVG, in an element or in an attribute."""
    return html.escape(printable(text))


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_character_width, text))


def shortened(text: str, columns: int) -> str:
    if width(text[: 4 * columns]) <= columns:
        return text
    text = text[:columns]
    while width(text) >= columns:
        text = text[:-1]
    return text + ELLIPSIS


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
