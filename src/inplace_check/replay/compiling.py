"""Compiles a source so that its frames resolve to it."""

from __future__ import annotations

import ast
import functools
from types import CodeType

from inplace_check.sources import registry
from inplace_check.sources.text import Source


@functools.lru_cache(maxsize=64)
def filename_of(source: Source) -> str:
    return registry.register(source)


def compile_in(source: Source, code: str | ast.Module | ast.Expression, mode: str = "exec") -> CodeType:
    """Compiles the source's text, or a part of its tree."""
    return compile(code, filename_of(source), mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


@functools.lru_cache(maxsize=16)
def compiled(source: Source) -> CodeType:
    return compile_in(source, source.python)
