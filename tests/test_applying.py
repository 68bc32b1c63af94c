"""The kernel's half of Apply: the two steps of the widget, and the calls of the JupyterLab extension."""

import json
from pathlib import Path

import nbformat
import pytest
from faulty_cells import CHECKED, IMPORT, MODEL, MODULE, TRAIN, WRITES_IN_PLACE

import inplace_check
from inplace_check.notebook import bridge
from inplace_check.notebook.magics import watcher_of
from inplace_check.notebook.widget import ReportWidget
from inplace_check.views.stored import stored

MENDED = CHECKED.replace("größe += 1", "größe = größe + 1")
MENDED_MODEL = MODEL.replace("y *= 2", "y = y * 2")
MENDED_MODULE = MODULE.replace(b"y *= 2", b"y = y * 2")


@pytest.fixture
def replaced(notebook, monkeypatch):
    """The texts that the front end was told to put into the running cell."""
    texts = []
    monkeypatch.setattr(notebook.shell.payload_manager, "write_payload", lambda payload: texts.append(payload["text"]))
    return texts


def fail(notebook, *cells):
    notebook.load()
    results = [notebook.run(cell, f"cell-{number}") for number, cell in enumerate(cells)]
    assert [result.success for result in results] == [True] * (len(cells) - 1) + [False]
    report = inplace_check.last_report()
    # These tests really apply fixes, so a wrong diagnosis must not lead them to the project's own files.
    paths = [edit.origin.path for fix in report.fixes for edit in fix.edits if edit.origin.path]
    assert all(Path(path).is_relative_to(notebook.folder) for path in paths)
    return report


def fail_in_a_file(notebook):
    (notebook.folder / "net.py").write_bytes(MODULE)
    return fail(notebook, IMPORT, TRAIN), notebook.folder / "net.py"


def widget_for(notebook, report):
    widget = ReportWidget(watcher_of(notebook.shell).applier)
    widget.show(report, stored(report))
    return widget


def click(widget, action="apply", fix=0):
    widget._handle_custom_msg({"action": action, "fix": fix}, [])
    return widget


def ask(action, **arguments):
    return bridge.answer(json.dumps({"action": action, **arguments})).data


def test_the_button_only_records_and_the_next_run_swaps(notebook, replaced, capsys):
    widget = click(widget_for(notebook, fail(notebook, CHECKED)))
    assert (widget.outcome["phase"], widget.texts[0]) == ("pending", [MENDED])
    notebook.shell.check_complete(CHECKED)
    assert notebook.run("unrelated = 1").success
    assert replaced == []

    assert notebook.run(CHECKED, "cell-0").success
    assert (replaced, widget.outcome["phase"]) == ([MENDED], "applied")
    assert inplace_check.last_report().status == "clean"
    assert "inplace-check: Running this cell with" in capsys.readouterr().out
    assert not notebook.run(CHECKED, "cell-0").success


def test_cancel_forgets_the_fix(notebook, replaced):
    widget = click(click(widget_for(notebook, fail(notebook, CHECKED))), "cancel")
    assert not notebook.run(CHECKED, "cell-0").success
    assert (replaced, widget.outcome["phase"]) == ([], "open")


@pytest.mark.parametrize("order", [(MODEL, TRAIN), (TRAIN, MODEL)], ids=["as told", "checked cell first"])
def test_an_earlier_cell_is_swapped_without_building_the_model_again(notebook, replaced, order):
    widget = click(widget_for(notebook, fail(notebook, MODEL, TRAIN)))
    model = notebook.ns["model"]
    assert "Now run In[1]" in widget.outcome["message"]
    assert all(notebook.run(cell).success for cell in order)
    assert notebook.ns["model"] is model
    assert (replaced, widget.outcome["phase"]) == ([MENDED_MODEL], "applied")
    assert inplace_check.last_report().status == "clean"


@pytest.mark.parametrize("cell_id", ["cell-0", None], ids=["with an id", "without"])
def test_a_cell_edited_in_the_meantime_runs_as_typed_and_is_not_replaced(notebook, replaced, capsys, cell_id):
    widget = click(widget_for(notebook, fail(notebook, MODEL, TRAIN)))
    assert notebook.run(MODEL + "\nmine = 1", cell_id).success
    assert "In[1] was edited after the report" in capsys.readouterr().out
    assert not notebook.run(TRAIN).success
    assert (replaced, widget.outcome["phase"], notebook.ns["mine"]) == ([], "refused", 1)


def test_a_swapped_cell_that_fails_stays_pending(notebook, replaced):
    cell = CHECKED + "assert ready"
    notebook.run("ready = True")
    widget = click(widget_for(notebook, fail(notebook, cell)))
    notebook.run("ready = False")
    assert isinstance(notebook.run(cell).error_in_exec, AssertionError)
    notebook.run("ready = True")
    assert notebook.run(cell).success
    assert (replaced[-1], widget.outcome["phase"]) == (MENDED + "assert ready", "applied")


def test_a_file_is_edited_when_the_checked_cell_runs(notebook, replaced):
    report, module = fail_in_a_file(notebook)
    click(widget_for(notebook, report))
    assert module.read_bytes() == MODULE
    assert notebook.run(TRAIN).success
    assert (module.read_bytes(), replaced) == (MENDED_MODULE, [])


def test_a_file_edited_in_the_meantime_is_left_alone_and_so_is_the_live_code(notebook):
    report, module = fail_in_a_file(notebook)
    widget = click(widget_for(notebook, report))
    module.write_bytes(MODULE + b"# mine\r\n")
    assert "net.py has changed" in ask("apply", report_id=report.id, fix=0)["refused"]
    assert not notebook.run(TRAIN).success
    assert "net.py has changed" in widget.outcome["message"]
    assert module.read_bytes() == MODULE + b"# mine\r\n"
    assert notebook.shell.ev(WRITES_IN_PLACE)


def test_the_live_code_is_put_back_if_the_file_cannot_be_written(notebook, monkeypatch):
    report, module = fail_in_a_file(notebook)
    monkeypatch.setattr("os.access", lambda *_: False)
    assert "read-only" in ask("apply", report_id=report.id, fix=0)["refused"]
    assert (module.read_bytes(), notebook.shell.ev(WRITES_IN_PLACE)) == (MODULE, True)


def test_apply_and_revert_may_be_repeated(notebook):
    report, module = fail_in_a_file(notebook)
    for action, text, is_faulty in (
        2 * [("apply", MENDED_MODULE, False)] + 2 * [("revert", MODULE, True)] + [("apply", MENDED_MODULE, False)]
    ):
        assert ask(action, report_id=report.id, fix=0)["known"]
        assert (module.read_bytes(), notebook.shell.ev(WRITES_IN_PLACE)) == (text, is_faulty)


def test_revert_names_an_edited_cell_that_ran_with_the_fix(notebook):
    report = fail(notebook, MODEL, TRAIN)
    assert [cell["label"] for cell in ask("apply", report_id=report.id, fix=0)["run"]] == ["In[2]"]
    notebook.run(MENDED_MODEL)
    assert [cell["label"] for cell in ask("revert", report_id=report.id, fix=0)["run"]] == ["In[1]"]


def test_a_saved_report_edits_only_the_python_file_that_it_saw(notebook):
    report, module = fail_in_a_file(notebook)
    (edit,) = stored(report)["fixes"][0]["edits"]
    assert not ask("apply", report_id="of another kernel", fix=0)["known"]

    other = notebook.folder / "net.txt"
    other.write_bytes(MODULE)
    assert (
        "not a Python file"
        in ask("edit_files", edits=[edit | {"origin": edit["origin"] | {"path": str(other)}}])["refused"]
    )
    module.write_bytes(b"# mine\r\n" + MODULE)
    assert "was edited" in ask("edit_files", edits=[edit])["refused"]
    module.write_bytes(MODULE)
    assert ask("edit_files", edits=[edit]) == {"imported": ["net.py"]}
    assert (module.read_bytes(), other.read_bytes()) == (MENDED_MODULE, MODULE)


def test_only_an_explicit_request_loads_the_extension(notebook):
    assert ask("status", paths=["gone.py"]) == {"watching": False, "digests": {"gone.py": None}}
    assert "inplace_check" not in notebook.shell.extension_manager.loaded
    ask("watch", on=True)
    assert ask("status", paths=[])["watching"]


def test_the_steps_of_the_colab_quick_start_mend_its_example(notebook, replaced):
    cells = nbformat.read(Path(__file__).parents[1] / "demo_notebooks/colab_quick_start.ipynb", as_version=4).cells
    install, load, model, checked = (cell.source for cell in cells if cell.cell_type == "code")
    assert install.startswith("%pip install")
    click(widget_for(notebook, fail(notebook, load, model, checked)))
    assert notebook.run(model).success and notebook.run(checked).success
    assert replaced == [model.replace("out += x", "out = out + x")]


def test_the_cell_that_built_the_graph_is_run_again_too(notebook, replaced):
    forward, backward = "y = x.exp()\ny += 1", "y.sum().backward()"
    report = fail(notebook, "%inplace_check on\nx = torch.ones(3, requires_grad=True)", forward, backward)
    widget = click(widget_for(notebook, report))
    assert notebook.run(forward).success
    assert widget.outcome["message"] == "Applied. Now run In[3] again."
    assert notebook.run(backward).success
    assert replaced == ["y = x.exp()\ny = y + 1"]
    assert [cell["label"] for cell in ask("apply", report_id=report.id, fix=0)["run"]] == ["In[2]", "In[3]"]
