"""One-click Apply and Undo in JupyterLab, against a real kernel."""

import pytest
from browser.lab import press
from faulty_cells import CHECKED, IMPORT, LOAD, MODEL, MODULE, TRAIN, WRITES_IN_PLACE
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.lab]

KERNEL_STATE = "sorted(globals()), len(In), get_ipython().execution_count"


def fail(lab, cells, **where):
    lab.open(cells, **where)
    lab.run(*range(len(cells)))
    expect(lab.report.get_by_role("button", name="Apply", exact=True)).to_be_visible()


def test_apply_and_run_in_the_same_cell_ends_clean_and_undo_restores_the_text(lab):
    fail(lab, [LOAD, CHECKED])
    expect(lab.report).to_have_count(1)
    expect(lab.report.locator(".ipc-graph .ipc-offender")).to_contain_text("ExpBackward0")
    expect(lab.report.locator(".ipc-board .ipc-cell[data-state=both]")).to_have_count(6)
    lab.report.locator(".ipc-board .ipc-cell").last.hover()
    expect(lab.report.locator(".ipc-readout")).to_contain_text("größe[1, 2] saved and written: before 2.7")

    press(lab.report, "Apply and run")
    expect(lab.clean_line).to_be_visible()
    assert lab.texts() == [LOAD, CHECKED.replace("größe += 1", "größe = größe + 1")]
    assert lab.evaluate("x.grad.sum().round().item()") == "16.0"
    expect(lab.marks).to_have_count(0)

    lab.select(1)
    lab.command("notebook:move-cell-up")
    press(lab.notebook, "Undo")
    expect(lab.notebook).to_contain_text("Undone.")
    assert lab.texts() == [CHECKED, LOAD]


def test_a_fix_in_an_earlier_cell_reaches_the_live_model_and_undo_takes_it_back(lab):
    # The model's cell runs before the extension is loaded, so it is known by its text alone.
    cells = ["import torch\nfrom torch import nn", MODEL, "%load_ext inplace_check", TRAIN]
    fail(lab, cells)
    model, state = lab.evaluate("id(model), model.layer.weight.tolist()"), lab.evaluate(KERNEL_STATE)

    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Applied. Now run In[4] again.")
    assert "y *= 2" not in lab.texts()[1]
    assert lab.evaluate(WRITES_IN_PLACE) == "False"

    press(lab.report, "Undo")
    expect(lab.report).to_contain_text("Undone.")
    assert lab.texts() == cells
    assert lab.evaluate(WRITES_IN_PLACE) == "True"
    assert lab.evaluate(KERNEL_STATE) == state

    lab.select(1)
    lab.command("notebook:move-cell-up")
    press(lab.report, "Apply and run")
    expect(lab.clean_line).to_be_visible()
    assert "y *= 2" not in lab.texts()[0]
    assert lab.counts() == [2, 1, 3, 5]
    assert lab.evaluate("id(model), model.layer.weight.tolist()") == model


def test_a_fix_in_a_file_respects_its_editor_and_outlives_a_reload_and_a_restart(lab):
    module = lab.path("net.py")
    module.write_bytes(MODULE)
    fail(lab, [LOAD, IMPORT, TRAIN])

    lab.report.locator(".ipc-place[data-role=written]").click()
    editor = lab.page.locator(".jp-FileEditor")
    expect(editor.locator(".ipc-mark-written")).to_be_visible()
    expect(editor.locator(".cm-content")).to_be_focused()
    lab.page.keyboard.press("End")
    lab.page.keyboard.insert_text("  # unsaved")
    lab.switch_to("train.ipynb")
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Nothing was changed. net.py has unsaved changes")
    assert module.read_bytes() == MODULE

    lab.switch_to("net.py")
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.revert()")
    lab.switch_to("train.ipynb")
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Applied.")
    mended = MODULE.replace(b"y *= 2", b"y = y * 2")
    assert module.read_bytes() == mended
    assert lab.evaluate(WRITES_IN_PLACE) == "False"
    lab.switch_to("net.py")
    expect(editor).to_contain_text("y = y * 2")
    lab.switch_to("train.ipynb")

    lab.reload()
    press(lab.report, "Undo")
    expect(lab.report).to_contain_text("Undone.")
    assert module.read_bytes() == MODULE
    assert lab.evaluate(WRITES_IN_PLACE) == "True"

    lab.restart_kernel()
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Applied to the text only")
    assert module.read_bytes() == mended


def test_what_the_user_typed_is_never_overwritten(lab):
    fail(lab, [LOAD, MODEL, TRAIN])
    lab.type_at_end(1, "  # mine")
    expect(lab.report).to_contain_text("Out of date: In[2] has changed")
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Nothing was changed. In[2] was edited after the report.")
    assert lab.texts()[1] == MODEL + "  # mine"
    assert lab.evaluate(WRITES_IN_PLACE) == "True"

    # Typing while Apply waits for a busy kernel counts too.
    lab.type_at_end(1, "")
    lab.page.keyboard.press("ControlOrMeta+z")
    assert lab.texts()[1] == MODEL
    lab.occupy_kernel_until("go")
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Waiting for the kernel")
    lab.type_at_end(1, "  # late")
    lab.path("go").touch()
    expect(lab.report).to_contain_text("Nothing was changed. In[2] was edited after the report.")
    assert lab.texts()[1] == MODEL + "  # late"
    assert lab.evaluate(WRITES_IN_PLACE) == "True"


def test_a_report_outlives_a_reload_and_a_restart(lab):
    fail(lab, [LOAD, MODEL, TRAIN])
    lab.reload()
    expect(lab.report.locator(".ipc-graph .ipc-offender")).to_be_visible()
    expect(lab.marks).to_have_count(2)
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Applied. Now run In[3] again.")
    assert lab.evaluate(WRITES_IN_PLACE) == "False"

    lab.restart_kernel()
    press(lab.report, "Undo")
    expect(lab.report).to_contain_text("Undone.")
    assert lab.texts() == [LOAD, MODEL, TRAIN]
    press(lab.report, "Apply and run")
    expect(lab.report).to_contain_text("the kernel that made this report is gone")
    assert lab.evaluate("len(In)") == "1"
    press(lab.report, "Run all cells up to here")
    expect(lab.clean_line).to_be_visible()


def test_notebook_7_has_the_report_the_sidebar_and_apply(lab):
    fail(lab, [LOAD, MODEL, TRAIN], application="notebook")
    expect(lab.marks).to_have_count(2)
    lab.from_palette("Show the findings")
    press(lab.sidebar, "Apply and run")
    expect(lab.clean_line).to_be_visible()
    expect(lab.sidebar.locator(".ipc-state")).to_contain_text("applied")
    assert "y *= 2" not in lab.texts()[1]


def test_without_the_renderer_the_widget_applies_in_two_steps(lab):
    lab.open([LOAD, CHECKED])
    lab.forget_renderer()
    lab.run(0, 1)
    press(lab.report, "Apply")
    expect(lab.report).to_contain_text("Now run this cell again")
    assert lab.texts() == [LOAD, CHECKED]
    lab.run(1)
    expect(lab.notebook).to_contain_text("inplace-check: Running this cell with")
    expect(lab.notebook.locator(".jp-Cell").last).not_to_contain_text("RuntimeError")
    assert lab.texts() == [LOAD, CHECKED.replace("größe += 1", "größe = größe + 1")]
