"""What the two pictures share.

A picture in an <img> cannot see its page's theme. So the background is clear, whatever is filled brings its own ink,
and loose text and lines are a grey that shows on white and on black.
"""

from __future__ import annotations

from collections.abc import Iterable

from inplace_check.views.characters import escaped, printable, width

GREY = "#787f87"
INK = "#1f2328"
SAVED, SAVED_FILL = "#2b7bd6", "#cfe3fa"
WRITTEN, WRITTEN_FILL = "#c4690a", "#fde3bf"
FAULT, FAULT_FILL = "#d9363e", "#b3202a"

_FONT = "Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CHARACTER_WIDTH = 0.61  # of the font size, in the widest of those fonts


def element(tag: str, content: str = "", /, **attributes: str | float) -> str:
    """`content` is markup. In attribute names, `_` stands for `-`, and a trailing one is dropped."""
    listed = "".join(f' {name.rstrip("_").replace("_", "-")}="{_value(value)}"' for name, value in attributes.items())
    return f"<{tag}{listed}>{content}</{tag}>" if content else f"<{tag}{listed}/>"


def text(x: float, y: float, words: str, **attributes: str | float) -> str:
    return element("text", escaped(words), x=x, y=y, **attributes)


def text_width(words: str, size: float) -> float:
    return width(printable(words)) * size * _CHARACTER_WIDTH


def picture(parts: Iterable[str], size: tuple[float, float], description: str) -> str:
    across, down = (round(length) for length in size)
    return element(
        "svg",
        "".join(parts),
        xmlns="http://www.w3.org/2000/svg",
        width=across,
        height=down,
        viewBox=f"0 0 {across} {down}",
        role="img",
        aria_label=description,
        font_family=_FONT,
    )


def _value(value: str | float) -> str:
    return escaped(value) if isinstance(value, str) else f"{round(value, 1):g}"
