"""Writes an edit to the user's file, completely or not at all."""

from __future__ import annotations

import difflib
import io
import os
import shutil
import tempfile
import tokenize
from pathlib import Path

from inplace_check.report import Edit


class EditRefused(Exception):
    """The file was left as it is. The message is a sentence for the user."""


def write_edit(edit: Edit) -> None:
    """Keeps the file's encoding, its mode, a link to it, and the line end of every line that stays."""
    name = edit.origin.label
    path = Path(edit.origin.path or name).resolve()
    try:
        data = path.read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        lines = _lines(data.decode(encoding))
        if list(map(_plain, lines)) != list(map(_plain, _lines(edit.before))):
            raise EditRefused(f"{name} has changed since the report, so it was left as it is.")
        if not os.access(path, os.W_OK):
            raise EditRefused(f"{name} is read-only, so it was left as it is.")
        _replace(path, _edited(lines, _lines(edit.after)).encode(encoding))
    except (OSError, SyntaxError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise EditRefused(f"{name} could not be edited, so it was left as it is: {reason}.") from error


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _plain(line: str) -> str:
    bare = line.rstrip("\r\n")
    return bare if bare == line else bare + "\n"


def _edited(old: list[str], new: list[str]) -> str:
    line_end = next((line[len(line.rstrip("\r\n")) :] for line in old), "") or "\n"
    new = list(map(_plain, new))
    kept = difflib.SequenceMatcher(None, list(map(_plain, old)), new).get_matching_blocks()
    lines = [line.replace("\n", line_end) for line in new]
    for old_start, new_start, size in kept:
        lines[new_start : new_start + size] = old[old_start : old_start + size]
    return "".join(lines)


def _replace(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
