import sys
import textwrap

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import inplace_check

torch.set_num_threads(1)


class Notebook:
    """A real IPython shell in an empty folder. The extension is loaded late, by the first `check`."""

    def __init__(self, shell, folder):
        self.shell = shell
        self.folder = folder
        self.ns = shell.user_ns

    def run(self, text, cell_id=None):
        named = {"cell_id": cell_id} if cell_id else {}
        return self.shell.run_cell(textwrap.dedent(text).lstrip("\n"), store_history=True, **named)

    def load(self):
        self.shell.extension_manager.load_extension("inplace_check")

    def check(self, text, flags="", cell_id=None):
        self.load()
        body = textwrap.dedent(text).lstrip("\n")
        self.result = self.run(f"%%inplace_check {flags}".rstrip() + "\n" + body, cell_id)
        return inplace_check.last_report()

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    # Our own bugs are warnings for users, and failures here.
    monkeypatch.setenv("INPLACE_CHECK_DEBUG", "1")
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("import torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0);")
    yield Notebook(shell, tmp_path)
    shell.extension_manager.unload_extension("inplace_check")
    InteractiveShell.clear_instance()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
