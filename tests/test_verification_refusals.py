"""A refused write is imitated well enough for the right fix to be proven, and for no wrong one to be."""

import pytest

POOL = """
    W, other, x = nn.Parameter(torch.randn(3, 3)), nn.Linear(3, 3), torch.randn(3, 3)
    opt = torch.optim.SGD([W, *other.parameters()], 0.1)

    def compute(x):
        w = {}
        w {}
        return x @ w

    class Layer(nn.Module):
        def forward(self, x):
            return compute(x)
"""
TRAIN = """
    for step in range(3):
        opt.zero_grad()
        {}(x).square().mean().backward()
        opt.step()
"""


def test_pieces_of_one_unbind_are_written_with_each_other(notebook):
    report = notebook.check("""
        w = torch.rand(4, 3, requires_grad=True)
        def project(points):
            px, py, pz = points.unbind(-1)
            px /= pz
            py /= pz
            pz += 1
            return torch.stack((px, py, pz))
        project(w + 5).square().sum().backward()
    """)
    assert report.fixes[0].safety == "same-results"
    assert "py = py / pz" in report.fixes[0].edits[0].after


def test_an_expanded_parameter_is_added_to(notebook):
    notebook.run(POOL.format("W[0].expand(3, 3)", "+= other(x)")).raise_error()
    fix = notebook.check(TRAIN.format("Layer()")).fixes[0]
    assert fix.safety == "same-results"
    assert "w = w + other(x)" in fix.edits[0].after


@pytest.mark.parametrize("caller", ["compute", "Layer()"])
@pytest.mark.parametrize(("write", "mended"), [("+= other(x)", "w = w + other(x)"), ("*= x > 0", "w = w * (x > 0)")])
def test_no_grad_in_the_forward_pass_is_not_called_the_same(notebook, caller, write, mended):
    notebook.run(POOL.format("W", write)).raise_error()
    report = notebook.check(TRAIN.format(caller))
    assert [finding.code for finding in report.findings] == ["IP006"]
    assert mended in report.fixes[0].edits[0].after
    assert {fix.safety for fix in report.fixes} == {"changes-behavior"}


@pytest.mark.parametrize(
    "update",
    [
        "for old, new in zip(slow.parameters(), net.parameters()): old += 0.1 * (new - old)",
        "slow.weight += 0.1 * (net.weight - slow.weight)",
        "follow()",
    ],
)
def test_an_update_from_another_network_stays_an_update(notebook, update):
    notebook.run("""
        net, slow = nn.Linear(3, 1), nn.Linear(3, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)

        def follow():
            for old, new in zip(slow.parameters(), net.parameters()):
                old.mul_(0.9).add_(0.1 * new)
    """).raise_error()
    report = notebook.check(f"""
        for x in torch.randn(3, 3):
            opt.zero_grad()
            (net(x) - slow(x).detach()).square().backward()
            opt.step()
            {update}
    """)
    assert [fix.safety for fix in report.fixes] == ["same-results"]
    assert "no_grad" in report.fixes[0].edits[0].after


def test_every_write_to_a_leaf_is_reported(notebook):
    report = notebook.check("""
        k = torch.tensor(0.4, requires_grad=True)
        a = torch.eye(2, requires_grad=True)
        a[0, 1] = 2 * k
        a[1, 1] = k * k
        a.square().sum().backward()
    """)
    assert [finding.written_at[0].line for finding in report.findings] == [4, 5]
    assert report.fixes[0].safety == "same-results"
