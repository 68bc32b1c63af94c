"""Each job at a usual size and at ten times that."""

from __future__ import annotations

from collections.abc import Callable

import inplace_check
from benchmarks.shell import MAGIC, Shell, isolated, peak_megabytes

RUNS = 3
SETUP = "w = torch.ones(4, requires_grad=True)"
FAULT = "y = w.exp()\ny += 1\ny.sum().backward()\n"


def training_steps(size: int) -> str:
    return f"for _ in range({size}):\n    w.grad = None\n    w.square().sum().backward()\n    w.data.mul_(0.999)\n"


def graph_nodes(size: int) -> str:
    return f"y = w.exp()\nz = y + 0\ny += 1\nfor _ in range({size}):\n    z = z + 1\nz.sum().backward()\n"


def buffer_writes(size: int) -> str:
    return f"h = torch.ones({size + 1}, 4)\nfor t in range({size}):\n    h[t + 1] = h[t] * w\nh.sum().backward()\n"


def elements(size: int) -> str:
    return f"x = torch.zeros({size // 10_000}, 10_000)\nloss = (x * w[0]).sum()\nx[5, 100:200] = 1\nloss.backward()\n"


def cell_lines(size: int) -> str:
    return "".join(f"v{line} = {line} * 2\n" for line in range(size)) + FAULT


def findings(size: int) -> str:
    return "loss = 0\n" + "y = w.exp()\ny += 1\nloss = loss + y.sum()\n" * size + "loss.backward()\n"


def findings_in_one_buffer(size: int) -> str:
    lines = "".join(f"h[{row + 1}] = h[{row}] * w\n" for row in range(size))
    return f"h = torch.ones({size + 1}, 4)\n{lines}h.sum().backward()\n"


def refused_writes(size: int) -> str:
    return "".join(f"p{line} = torch.ones(2, requires_grad=True)\np{line} -= 1\n" for line in range(size))


JOBS: dict[str, tuple[Callable[[int], str], int]] = {
    "training steps": (training_steps, 10_000),
    "graph nodes": (graph_nodes, 10_000),
    "writes into one buffer": (buffer_writes, 1_000),
    "elements in the tensor": (elements, 10_000_000),
    "lines in the cell": (cell_lines, 500),
    "findings": (findings, 30),
    "findings in one buffer": (findings_in_one_buffer, 30),
    "refused writes": (refused_writes, 30),
}


def _measure(name: str, size: int) -> tuple[float, float, float, str]:
    """Seconds, megabytes added to the peak, kilobytes in the notebook, and the outcome."""
    from inplace_check.views import stored

    shell = Shell(SETUP)
    shell.seconds(MAGIC + FAULT, may_fail=True)
    before = peak_megabytes()
    seconds = shell.seconds(MAGIC + JOBS[name][0](size), may_fail=True)
    growth = peak_megabytes() - before
    report = inplace_check.last_report()
    assert report is not None
    outcome = report.fixes[0].safety if report.fixes else report.status
    return seconds, growth, stored.size_in_notebook(stored.fit(report)) / 1000, outcome


def _quickest_runs(name: str, size: int) -> list[tuple[float, float, float, str]]:
    """The two sizes take turns, since the machine's speed drifts."""
    turns = [[isolated(_measure, name, each) for each in (size, 10 * size)] for _ in range(RUNS)]
    return [min(runs) for runs in zip(*turns, strict=True)]


def table(only: str) -> None:
    print("| Scaling, replay included | Size | Seconds | Ratio | Added peak, MB | Report, KB | Outcome |")
    print("|---|---|---|---|---|---|---|")
    for name, (_, size) in JOBS.items():
        if only in name:
            small, large = _quickest_runs(name, size)
            print(
                f"| {name} | {size:,} → {10 * size:,} | {small[0]:.2f} → {large[0]:.2f} | {large[0] / small[0]:.1f} "
                f"| {small[1]:.0f} → {large[1]:.0f} | {small[2]:.0f} → {large[2]:.0f} | {small[3]} → {large[3]} |",
                flush=True,
            )
