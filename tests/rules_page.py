"""Writes docs/rules.md from the rules' docstrings and examples."""

import difflib
import inspect
import textwrap
from pathlib import Path

from inplace_check.rewrites import search
from inplace_check.rewrites.catalogue import MODULES
from inplace_check.rewrites.rule import Family

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"

INTRODUCTION = f"""\
<!-- Written by `python tests/rules_page.py` from src/inplace_check/rewrites/rules/. -->
# Rewrites

These are the rewrites that `%%inplace_check` can offer. The tests run every example on this page through the magic, and
expect the change shown as the first offer, with the label shown.

One fix mends the whole cell, so it may combine several rules and edit several cells or files. Installed packages are
never edited. Where no rule fits, the report gives advice in words.

Candidates are replayed in the order in which an expert would think of them. Where conflicts remain, the rules go on
from the edited code, for at most {search.MAX_ROUNDS} rounds and {search.MAX_REPLAYS} candidates in all.

A plain fix that keeps results is offered alone. Where there is a real choice, such as lists against copies, there are
up to {search.MAX_OFFERS} offers. A fix that trains the same but leaves another value in a variable, as when a helper
stops overwriting its argument, comes after one that changes nothing at all.
"""

SECTIONS = {
    "A saved tensor is overwritten": lambda mends: Family.OVERWRITE in mends,
    "PyTorch refuses the write": lambda mends: mends is Family.REFUSAL,
    "The graph is older than the last step": lambda mends: mends is Family.STALE_GRAPH,
}


def cell(code):
    return textwrap.dedent(code).strip("\n") + "\n"


def _example(example):
    before, after = cell(example.before).splitlines(), cell(example.after).splitlines()
    lines = list(difflib.unified_diff(before, after, n=len(before), lineterm=""))[3:]
    setup = [f" {line}" for line in cell(example.setup).splitlines()] + [""]
    diff = "\n".join(line.rstrip() for line in (*setup, *lines))
    return f"{example.story} Label: `{example.safety}`.\n\n```diff\n{diff}\n```\n"


def render():
    parts = [INTRODUCTION]
    for heading, holds in SECTIONS.items():
        parts.append(f"## {heading}\n")
        for module in (module for module in MODULES if holds(module.RULE.mends)):
            title, _, text = inspect.getdoc(module).partition("\n\n")
            parts += [f"### {title.removesuffix('.')}\n", text + "\n", *map(_example, module.RULE.examples)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
