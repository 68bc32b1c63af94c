"""Turn a cell with `!` and `%` lines into Python with the same lines and columns, and back."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

_MAGIC = re.compile(r"\s*(?:[!%?]|[\w.,\s()\[\]]+=\s*[!%]|[\w.*]+\?{1,2}\s*$)")
_TIMED = re.compile(r"^(\s*(?:[\w., ]+=\s*)?)%time (?=\s*\S)")
# As wide as "%time ", so that the timed statement keeps its columns.
_TIMED_STATEMENT = "...;  "
_TIMED_VALUE = " \f    "
_HIDDEN = re.compile(r"#<masked (\d+)>")
_PYTHON_CELL_MAGICS = ("inplace_check", "time", "capture", "prun")


@dataclass(frozen=True)
class Masked:
    python: str
    lines: tuple[str, ...]
    indent: str
    timed: bool

    def unmask(self, python: str) -> str:
        """The cell's text for an edited `python`."""
        return "\n".join(map(self._unmask_line, python.split("\n")))

    def _unmask_line(self, line: str) -> str:
        if hidden := _HIDDEN.search(line):
            original = self.lines[int(hidden[1])]
            return self.indent + _indent_of(line) + original.lstrip() if "pass" in line else original
        if self.timed:
            line = line.replace(_TIMED_STATEMENT, "%time ", 1).replace(_TIMED_VALUE, "%time ", 1)
        return self.indent + line if line.strip() else line


def parse(python: str) -> ast.Module:
    return ast.parse(python, "<cell>")


def mask(text: str) -> Masked:
    """Only lines that Python rejects are masked, so a `%` that continues an expression or a string stays."""
    original = text.split("\n")
    first = next((index for index, line in enumerate(original) if line.strip()), 0)
    indent = _indent_of(original[first])
    lines = [line.removeprefix(indent) if line.strip() else line for line in original]
    while first < len(lines) and lines[first].startswith(tuple(f"%%{name}" for name in _PYTHON_CELL_MAGICS)):
        lines[first] = f"#<masked {first}>"
        first = next((index for index in range(first + 1, len(lines)) if lines[index].strip()), len(lines))
    timed = False
    while (index := _rejected_line(lines)) is not None and _MAGIC.match(lines[index]):
        if match := _TIMED.match(lines[index]):
            timed = True
            lines[index] = (
                match[1] + (_TIMED_VALUE if "=" in match[1] else _TIMED_STATEMENT) + match.string[match.end() :]
            )
            continue
        lines[index] = f"{_indent_of(lines[index])}pass  #<masked {index}>"
        while original[index].endswith("\\") and index + 1 < len(lines):
            index += 1
            lines[index] = f"#<masked {index}>"
    return Masked("\n".join(lines), tuple(original), indent, timed)


def _rejected_line(lines: list[str]) -> int | None:
    try:
        parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    return None


def _indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
