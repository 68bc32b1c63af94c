"""Past a limit the report says what it left out, and claims nothing that it did not compare."""

from inplace_check import pipeline
from inplace_check.diagnosis import groups, wording


def unrolled(rows):
    lines = "".join(f"h[{row + 1}] = h[{row}] * w\n" for row in range(rows))
    return f"w = torch.ones(2, requires_grad=True)\nh = torch.ones({rows + 1}, 2)\n{lines}h.sum().backward()"


def test_every_writing_line_is_named_within_the_limit(notebook):
    findings = notebook.check(unrolled(12)).findings
    assert sorted(len(finding.written_at) for finding in findings) == list(range(1, 13))
    assert all(finding.overlap is False and wording.MORE_WRITES not in finding.notes for finding in findings)


def test_findings_share_the_writing_lines_past_the_limit(notebook, monkeypatch):
    monkeypatch.setattr(groups, "_WRITING_LINES", 12)
    report = notebook.check(unrolled(12))
    cut = [finding for finding in report.findings if wording.MORE_WRITES in finding.notes]
    assert [(len(finding.written_at), finding.overlap) for finding in cut] == [(8, None)] * 4
    assert report.fixes[0].safety == "same-results"


def test_no_fix_is_looked_for_past_the_limit(notebook, monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_FINDINGS_TO_MEND", 3)
    refused = "".join(f"p{line} = torch.ones(2, requires_grad=True)\np{line} -= 1\n" for line in range(4))
    for cell in (unrolled(4), refused):
        report = notebook.check(cell)
        assert len(report.findings) == 4 and all(finding.advice for finding in report.findings)
        assert not report.fixes
        assert "No fix is looked for when there are more than 3 findings." in report.notes
