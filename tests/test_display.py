"""What a real kernel sends to each kind of front end."""

import pytest
from faulty_cells import CHECKED, LOAD
from jupyter_client.manager import start_new_kernel

from inplace_check.notebook.display import WIDGET_MIME_TYPE
from inplace_check.views.stored import MIME_TYPE

STATIC = {MIME_TYPE, "text/html", "text/plain"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    manager, client = start_new_kernel(cwd=str(tmp_path_factory.mktemp("kernel")), startup_timeout=120)

    def run(code, metadata=None, allow_stdin=True):
        """The messages that carry a display bundle."""
        content = {"code": code, "silent": False, "allow_stdin": allow_stdin, "stop_on_error": False}
        request = client.session.msg("execute_request", content, metadata=metadata)
        client.shell_channel.send(request)
        messages = []
        while True:
            message = client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                if message["content"].get("execution_state") == "idle":
                    return [message for message in messages if message["msg_type"].endswith("display_data")]
                messages.append(message)

    run(LOAD)
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("metadata", [{"cellId": "c1"}, {"colab": {"cell_id": "c1"}}], ids=["JupyterLab", "Colab"])
def test_the_diagnosis_comes_first_and_the_final_report_replaces_it(run, metadata):
    first, last = messages = run(CHECKED, metadata)
    assert [message["msg_type"] for message in messages] == ["display_data", "update_display_data"]
    assert first["content"]["transient"] == last["content"]["transient"]
    early, final = (message["content"]["data"] for message in messages)
    assert set(early) == set(final) == STATIC | {WIDGET_MIME_TYPE}
    assert early[MIME_TYPE]["progress"] and not final[MIME_TYPE]["progress"]
    assert final[MIME_TYPE]["fixes"][0]["edits"][0]["origin"]["cell_id"] == "c1"


def test_a_console_gets_only_the_final_report(run):
    (message,) = run(CHECKED)
    assert message["content"]["data"][MIME_TYPE]["fixes"]


def test_nbconvert_gets_no_widget(run):
    (message,) = run(CHECKED, allow_stdin=False)
    assert set(message["content"]["data"]) == STATIC


def test_a_healthy_cell_gets_no_widget(run):
    (message,) = run(CHECKED.replace("größe += 1", ""), {"cellId": "c1"})
    assert set(message["content"]["data"]) == STATIC


def test_a_terminal_prints_the_report_once(notebook, capsys):
    report = notebook.check(CHECKED.partition("\n")[2])
    printed = capsys.readouterr().out
    assert printed.count(report.findings[0].code) == 1
    assert printed.count("größe = größe + 1") == 1
