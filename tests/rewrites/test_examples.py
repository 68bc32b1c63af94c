"""Each rule's examples, run through the real magic."""

import pytest
from rules_page import PAGE, cell, render

from inplace_check.rewrites.catalogue import MODULES

EXAMPLES = [
    pytest.param(example, id=f"{module.__name__.rpartition('.')[2]}-{number}")
    for module in MODULES
    for number, example in enumerate(module.RULE.examples, 1)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_is_the_first_offer(notebook, example):
    notebook.run(cell(example.setup)).raise_error()
    report = notebook.check(cell(example.before))
    assert report.fixes, report.summary
    (edit,) = report.fixes[0].edits
    assert edit.after.removeprefix("%%inplace_check\n") == cell(example.after)
    assert report.fixes[0].safety == example.safety, report.fixes[0].verdict


def test_manual_is_fresh():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run `python tests/rules_page.py`."
