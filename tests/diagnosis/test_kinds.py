"""Each cell marks its true lines with `# saves` and `# writes`."""

import textwrap

import pytest

SETUP = """
    import numpy as np
    from torch.utils.checkpoint import checkpoint
    w = torch.randn(3, 3, requires_grad=True)
"""
FAULTS = {
    "out argument": (
        "IP001",
        """
        x = torch.randn(3, 3)
        loss = (w * x).sum()  # saves
        torch.add(x, 1, out=x)  # writes
        loss.backward()
        """,
    ),
    "one operation saves and writes": (
        "IP001",
        """
        b = w * 2
        b[:, 0] *= b[:, 1]  # saves writes
        b.sum().backward()
        """,
    ),
    "saved mask": (
        "IP001",
        """
        mask = w > 0
        loss = w.masked_fill(mask, 0).sum()  # saves
        mask &= w > 1  # writes
        loss.backward()
        """,
    ),
    "saved grad": (
        "IP001",
        """
        w.sum().backward()
        rate = torch.ones((), requires_grad=True)
        moved = rate * w.grad  # saves
        w.sum().backward()  # writes
        moved.sum().backward()
        """,
    ),
    "write during backward": (
        "IP001",
        """
        y = w.exp()  # saves
        z = y * 2
        def wipe(grad):
            y.detach().zero_()  # writes
        z.register_hook(wipe)
        z.sum().backward()
        """,
    ),
    "only a later backward meets the second": (
        "IP001",
        """
        a = w.exp()  # saves
        b = w.tanh()  # saves
        a += 1  # writes
        b += 1  # writes
        a.sum().backward()
        b.sum().backward()
        """,
    ),
    "no backward reads the second": (
        "IP001",
        """
        a = w.exp()  # saves
        b = w.tanh()
        a += 1  # writes
        b += 1
        a.sum().backward()
        """,
    ),
    "inputs= skips the second": (
        "IP001",
        """
        v = torch.ones(3, requires_grad=True)
        a = w.exp()  # saves
        b = v.tanh()
        a += 1  # writes
        b += 1
        torch.autograd.grad((a + b).sum(), w)
        """,
    ),
    "load_state_dict": (
        "IP002",
        """
        layer = nn.Linear(3, 3)
        loss = layer(w).sum()  # saves
        layer.load_state_dict(nn.Linear(3, 3).state_dict())  # writes
        loss.backward()
        """,
    ),
    "load_state_dict after a backward": (
        "IP002",
        """
        layer = nn.Linear(3, 3)
        loss = layer(w).sum()  # saves
        loss.backward(retain_graph=True)
        layer.load_state_dict(nn.Linear(3, 3).state_dict())  # writes
        (2 * loss).backward()
        """,
    ),
    "spectral norm": (
        "IP002",
        """
        layer = nn.utils.spectral_norm(nn.Linear(3, 3))
        penalty = (w * layer.weight_u).sum()  # saves
        y = layer(w)  # writes
        (y.sum() + penalty).backward()
        """,
    ),
    "forward hook": (
        "IP001",
        """
        def prune(module, inputs, output):
            output[:, 0] = 0  # writes
        layer = nn.Sigmoid()
        layer.register_forward_hook(prune)
        layer(w).sum().backward()  # saves
        """,
    ),
    "foreach optimizer": (
        "IP003",
        """
        optimizer = torch.optim.AdamW([w], foreach=True)
        loss = w.square().sum()  # saves
        loss.backward(retain_graph=True)
        optimizer.step()  # writes
        (2 * loss).backward()
        """,
    ),
    "loss built once": (
        "IP004",
        """
        loss = w.square().sum()  # saves
        for _ in range(3):
            loss.backward(retain_graph=True)
            with torch.no_grad():
                w -= 0.1 * w.grad  # writes
        """,
    ),
    "two losses and no retain_graph": (
        "IP005",
        """
        y = w.exp()  # saves
        y.sum().backward()
        y.mean().backward()
        """,
    ),
    "manual update": (
        "IP006",
        """
        w.square().sum().backward()
        w -= 0.1 * w.grad  # writes
        """,
    ),
    "base of split pieces": (
        "IP007",
        """
        x = w * 2
        a, b, c = x.unbind()
        x += 1  # writes
        (a * b).sum().backward()
        """,
    ),
    "data rebound": (
        "IP014",
        """
        loss = w.square().sum()  # saves
        w.data = w.data * 2  # writes
        loss.backward()
        """,
    ),
    "numpy view of a result": (
        "IP015",
        """
        y = w.sigmoid()  # saves
        shown = y.detach().numpy()
        total = 0
        shown[shown < 0.9] = 0  # writes
        y.sum().backward()
        """,
    ),
    "numpy write at a function's end": (
        "IP015",
        """
        def refill(array):
            np.add(array, 1, out=array)  # writes
        data = np.zeros((300, 300), "float32")
        loss = (torch.from_numpy(data) * w[0, 0]).sum()  # saves
        refill(data)
        loss.backward()
        """,
    ),
    "checkpointed weight": (
        "IP017",
        """
        scale = torch.ones(3)
        def block(x):
            return x * scale  # saves
        y = checkpoint(block, w, use_reentrant=False)
        scale += 1  # writes
        y.sum().backward()
        """,
    ),
    "checkpointed activation": (
        "IP017",
        """
        def block(x):
            y = x.sigmoid()  # saves
            y += 1  # writes
            return y.sin()
        checkpoint(block, w, use_reentrant=False).sum().backward()
        """,
    ),
}


def marked(cell, word):
    lines = textwrap.dedent(cell).strip().split("\n")
    return {number for number, line in enumerate(lines, start=2) if word in line.partition("#")[2]}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_located(notebook, name, capsys):
    code, cell = FAULTS[name]
    notebook.run(SETUP)
    findings = notebook.check(cell).findings
    assert {finding.code for finding in findings} == {code}
    assert {finding.saved_at.line for finding in findings if finding.saved_at} == marked(cell, "saves")
    assert {site.line for finding in findings for site in finding.written_at} == marked(cell, "writes")
    assert "internal error" not in capsys.readouterr().err


def test_loop_folds_into_one_finding_for_each_tensor(notebook):
    notebook.run(SETUP)
    report = notebook.check("""
        h, g = torch.ones(5, 3), torch.ones(5, 3)
        for t in range(1, 5):
            h[t] = h[t - 1] * w[0] + g[t - 1] * w[1]
            g[t] = w[2]
        h.sum().backward()
    """)
    assert sorted((each.tensor, each.count, each.overlap) for each in report.findings) == [
        ("g", 4, False),
        ("h", 4, False),
    ]
    (blamed,) = [finding for finding in report.findings if finding.blamed]
    assert any("stops at the first" in note for note in blamed.notes)
    assert blamed.slice.saved_text == f"{blamed.tensor}[0]"


def test_without_a_replay_every_conflict_of_the_pass_is_found(notebook):
    notebook.run(SETUP)
    cell = "a = w.exp()\nb = w * 2\nb[0].relu_()\na += 1\nb += 1\n(a + b).tanh().add_(1).sum().backward()"
    report = notebook.check(cell, "--no-verify")
    assert sorted(finding.saved_at.line for finding in report.findings) == [2, 4, 7]
    assert any("may be incomplete" in note for note in report.notes)
    assert {fix.safety for fix in report.fixes} == {"unverified"}


def test_graph_of_thousands_of_nodes_stays_small(notebook):
    notebook.run(SETUP)
    cell = "y = w.exp()\nz = y + 0\ny += 1\nfor _ in range(3000):\n    z = z + 1\nz.sum().backward()"
    graph = notebook.check(cell, "--no-verify").findings[0].graph
    assert graph.total_nodes > 3000 and len(graph.nodes) < 15
    assert {"offender", "saved", "write", "elided", "loss", "leaf"} <= {node.role for node in graph.nodes}


def test_scripted_code(notebook):
    notebook.write(
        "ops.py",
        """
        import torch

        class Gate(torch.nn.Module):
            def forward(self, x):
                y = torch.sigmoid(x)
                y += x
                return y

        gate = torch.jit.script(Gate())
        """,
    )
    notebook.run(SETUP + "    from ops import gate")
    (finding,) = notebook.check("gate(w).sum().backward()").findings
    assert (finding.saved_at.origin.label, finding.saved_at.line, finding.written_at[0].line) == ("ops.py", 5, 6)


def test_save_inside_compiled_code(notebook):
    notebook.run(SETUP + "    def f(x):\n        return x.exp()\n    compiled = torch.compile(f, backend='aot_eager')")
    (finding,) = notebook.check("y = compiled(w)\ny += 1\ny.sum().backward()").findings
    assert (finding.saved_at.text.strip(), finding.written_at[0].text) == ("return x.exp()", "y += 1")
    (finding,) = notebook.check("y = compiled(w)\ny += 1\ny.sum().backward()", "--no-verify").findings
    assert finding.saved_at is None and "force_eager" in " ".join(finding.notes)


def test_slice_that_pytorch_mistakes_for_a_leaf(notebook):
    (finding,) = notebook.check("""
        state = torch.zeros(2, 2)
        x, v = state[0], state[1]
        v += torch.ones(2, requires_grad=True)
        x += v
        x.sum().backward()
    """).findings
    assert finding.headline.startswith("`x` was sliced before its tensor needed gradients")
    assert (finding.created_at.text, finding.created_at.label) == ("x, v = state[0], state[1]", "sliced here")
