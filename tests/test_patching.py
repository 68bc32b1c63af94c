"""Edits reach live objects and files, and can be taken back."""

import os
import sys

import pytest
from replaying import Cells, candidate, edit, next_sequence_number

from inplace_check import patching
from inplace_check.facts import Candidate, Setting
from inplace_check.patching.files import EditRefused, write_edit
from inplace_check.sources.registry import file_source, source_of
from inplace_check.sources.text import Span

# Each defines `f`, which gives 1 before the edit `1 + 0` -> `1 + 1`, and 2 after it.
FUNCTIONS = {
    "method": "class A:\n def m(self): return 1 + 0\nf = A().m",
    "super": "class A:\n def m(self): return 0\nclass B(A):\n def m(self): return super().m() + 1 + 0\nf = B().m",
    "static": "class A:\n @staticmethod\n def m(): return 1 + 0\nf = lambda: A.m()",
    "class method": "class A:\n @classmethod\n def m(cls): return 1 + 0\nf = lambda: A.m()",
    "property": "class A:\n @property\n def p(s): return 1 + 0\n @p.setter\n def p(s, v): pass\nf = lambda: A().p",
    "decorated": "@torch.no_grad()\ndef f(): return 1 + 0",
    "closure": "def make(n):\n def inner(): return n * (1 + 0)\n return inner\nf = make(1)",
    "nested": "def f():\n def inner(): return 1 + 0\n return inner()",
    "lambdas on one line": "g, f = lambda: 7, lambda: 1 + 0",
    "default": "def f(n=1 + 0, *, seen=[]): return n",
    "keyword default": "def f(*, n=1 + 0): return n",
    "hook": "w = torch.ones((), requires_grad=True); w.register_hook(lambda g: g * (1 + 0))\n"
    "def f(): return torch.autograd.grad(w * 1, w)[0]",
    "scripted": "@torch.jit.script\ndef g() -> int: return 1 + 0\n@torch.jit.script\ndef f() -> int: return g()",
    "helper of a scripted function": "def g() -> int: return 1 + 0\n@torch.jit.script\ndef f() -> int: return g()",
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_edit_reaches_live_functions_and_reverts(name):
    cells = Cells()
    source = cells.run(FUNCTIONS[name])
    before = cells.ns["f"]
    patch = patching.apply(candidate(source, "1 + 0", "1 + 1"), cells.ns, next_sequence_number())
    assert cells.value("f()") == 2
    patch.revert()
    assert cells.value("f()") == 1
    assert cells.ns["f"] is before


def test_after_an_edit_the_new_text_is_the_start_of_the_next():
    cells = Cells()
    source = cells.run("def f(): return 1\ndef g(): return 5")
    patching.apply(
        candidate(source, "def f(): return 1", "import math\ndef f():\n return math.floor(2.5)"), cells.ns, 0
    )
    current = source_of(cells.ns["g"].__code__)
    assert current.original is current
    assert cells.ns["g"].__code__.co_firstlineno == 4
    patching.apply(candidate(current, "return 5", "return 6"), cells.ns, 0)
    assert cells.value("f(), g()") == (2, 6)


def test_a_failed_apply_changes_nothing():
    cells = Cells()
    source = cells.run("def f(): return 1\ndef g(n=1): return n")
    with pytest.raises(NameError):
        patching.apply(candidate(source, "return 1", "return 2", "n=1", "n=missing"), cells.ns, 0)
    assert cells.value("f()") == 1


@pytest.mark.parametrize(
    ("text", "pair"),
    [
        ("x = torch.ones(1)", ("(1)", "(1).clone()")),
        ("class A:\n def __init__(self): self.x = 1\na = A()", ("= 1", "= 2")),
        ("def make(a, b):\n def f(): return a\n return f\nf = make(1, 2)", ("return a", "return a + b")),
    ],
)
def test_an_edit_that_cannot_reach_live_objects_names_its_cell(text, pair):
    cells = Cells()
    source = cells.run(text)
    fix = candidate(source, *pair)
    assert patching.describe(fix, cells.ns, 0)[0].startswith(f"Run {source.origin.label} again")
    assert patching.describe(fix, cells.ns, 0, checked=source) == ()
    assert patching.apply(fix, cells.ns, 0).rerun == fix.sources


def test_a_setting_is_named_set_and_reverted():
    cells = Cells()
    source = cells.run("net = nn.Sequential(nn.ReLU(inplace=True))")
    layer = cells.ns["net"][0]
    fix = candidate(
        source, "inplace=True", "", settings=(Setting(layer, "inplace", False, Span(source, 1, 20, 1, 41)),)
    )
    assert patching.describe(fix, cells.ns, 0) == (
        "Sets `inplace=False` on `net[0]`, so nothing has to be built again.",
    )
    patch = patching.apply(fix, cells.ns, 0)
    assert (layer.inplace, patch.rerun) == (False, ())
    patch.revert()
    assert layer.inplace


def test_apply_clears_what_the_failure_left_and_nothing_else():
    cells = Cells()
    cells.run("net, other = nn.Linear(2, 2), nn.Linear(2, 2); older = other(torch.ones(2)); older.sum().backward()")
    cells.fail("net.h = net(torch.ones(2)).exp(); rows = (net.h[:1],); net.h += 1; (net.h + net.bias).sum().backward()")
    cells.verifier.investigate()
    cells.run("net.bias.grad = torch.ones(2); kept = net.h.tolist()")
    fix = candidate(cells.cell, "net.h += 1", "net.h = net.h + 1")
    graphs, gradients = patching.describe(fix, cells.ns, cells.born_after, checked=cells.cell)
    assert graphs == "Clears the old graph that the failed run left in `net.h`. No value changes."
    assert "left on `net.bias`," in gradients
    patching.apply(fix, cells.ns, cells.born_after)
    assert cells.value("net.h.grad_fn, rows[0].grad_fn, net.bias.grad") == (None, None, None)
    assert cells.value("net.h.tolist() == kept and older.requires_grad and other.bias.grad is not None")


def test_an_earlier_cells_tensor_that_the_failure_overwrote_names_that_cell(notebook):
    notebook.run("w = torch.ones(2, requires_grad=True)")
    notebook.run("features = w * 2")
    fix = notebook.check("loss = features.square().sum()\nfeatures += 1\nloss.backward()").fixes[0]
    assert any(line.startswith("The failed run overwrote `features`. Run In[2] again") for line in fix.on_apply)


@pytest.mark.parametrize("autoreload", [False, True])
def test_an_edit_reaches_a_module_files_objects(notebook, autoreload):
    text = (
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x) * 0\n"
    )
    path = notebook.write("edited_net.py", text)
    os.utime(path, (0, 0))
    if autoreload:
        notebook.run("%load_ext autoreload\n%autoreload 2")
    notebook.run("from edited_net import Net\nnet = Net(1, 1)")
    net = notebook.ns["net"]
    fix = Candidate("", "", (edit(file_source(path), "* 0", "* 0 + 5"),))
    write_edit(fix.sources[0].as_edit())
    patch = patching.apply(fix, notebook.ns, next_sequence_number())
    assert notebook.run("net(torch.ones(1)).item()").result == 5
    assert notebook.ns["net"] is net
    write_edit(edit(file_source(path), "* 0 + 5", "* 0").as_edit())
    os.utime(path, (2**31, 2**31))
    patch.revert()
    assert notebook.run("net(torch.ones(1)).item()").result == 0
    assert path.read_text() == text
    if autoreload:
        notebook.run("%autoreload 0")


def test_a_script_is_replayed_with_the_edits_of_the_modules_it_imports(notebook):
    path = notebook.write("scripts_helper.py", "def double(h):\n    h *= 2\n    return h\n")
    cells = Cells()
    cells.fail("from scripts_helper import double\ndouble(torch.randn(2, requires_grad=True).exp()).sum().backward()")
    del sys.modules["scripts_helper"], cells.ns["double"]
    assert cells.judge("h *= 2", "h = h * 2", source=file_source(path)).safety == "same-results"
    assert "h *= 2" in path.read_text()


@pytest.mark.parametrize(
    "data",
    [
        b"a = 1\r\nb = 2\r\n",
        b"a = 1\nc = 3\r\nb = 2",
        "\ufeff# größe\na = 1\n".encode(),
        "# coding: latin-1\n# größe\na = 1\n".encode("latin-1"),
    ],
)
def test_writing_a_file_changes_only_the_edit(tmp_path, data):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.write_bytes(data)
    real.chmod(0o751)
    link.symlink_to(real)
    write_edit(edit(file_source(link), "a = 1", "a = 10").as_edit())
    assert real.read_bytes() == data.replace(b"a = 1", b"a = 10")
    assert (real.stat().st_mode & 0o777, link.is_symlink(), len(os.listdir(tmp_path))) == (0o751, True, 2)


def test_a_changed_or_missing_file_is_refused(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("a = 1\n")
    change = edit(file_source(path), "1", "2").as_edit()
    path.write_text("a = 1\nb = 3\n")
    with pytest.raises(EditRefused, match="has changed since the report"):
        write_edit(change)
    assert path.read_text() == "a = 1\nb = 3\n"
    path.unlink()
    with pytest.raises(EditRefused, match="No such file"):
        write_edit(change)
