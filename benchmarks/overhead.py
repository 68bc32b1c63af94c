"""Healthy cells: the magic and PyTorch's two own tools, against a plain run."""

from __future__ import annotations

import ctypes
import statistics
import sys
import textwrap

from benchmarks.shell import MAGIC, Shell, isolated, peak_megabytes

STEPS = """for _ in range({}):
    optimizer.zero_grad()
    loss_of_batch().backward()
    optimizer.step()
"""
OPTIMIZER = "\noptimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)"
TRANSFORMER = """
model = nn.TransformerEncoder(nn.TransformerEncoderLayer({width}, 4, 2 * {width}, batch_first=True), {layers})
tokens = torch.randn({batch}, {length}, {width})
def loss_of_batch():
    return model(tokens).square().mean()
"""
RNN = """
u, w, b = model = nn.ParameterList([0.1 * torch.randn(*shape) for shape in [({width}, {width})] * 2 + [({width},)]])
inputs = torch.randn(200, {batch}, {width})
def loss_of_batch():
    h = torch.zeros({batch}, {width})
    for t in range(200):
        h = torch.tanh(inputs[t] @ u + h @ w + b)
    return h.square().mean()
"""
# Name: set-up, steps in one cell, and the highest acceptable ratio of times. The tinier ones show the worst case.
WORKLOADS: dict[str, tuple[str, int, float | None]] = {
    "small CNN": (
        """
        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True), nn.MaxPool2d(2))
        model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(1024, 10))
        images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
        def loss_of_batch():
            return nn.functional.cross_entropy(model(images), labels)
        """,
        5,
        1.10,
    ),
    "small Transformer": (TRANSFORMER.format(width=256, layers=4, batch=16, length=64), 1, 1.10),
    "distilgpt2 step": (
        """
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        ids = torch.randint(50000, (2, 64))
        def loss_of_batch():
            return model(input_ids=ids, labels=ids).loss
        """,
        1,
        1.10,
    ),
    "200-step RNN of tiny ops": (RNN.format(width=64, batch=16), 10, 2.0),
    "tinier Transformer": (TRANSFORMER.format(width=128, layers=3, batch=8, length=32), 5, None),
    "tinier RNN": (RNN.format(width=16, batch=4), 10, None),
}
WAYS = ("plain", "inplace-check", "detect_anomaly", "allow_mutation")
ROUNDS = 15
MEMORY_LIMIT = 1.05
LOAD_LIMIT = 0.3
_M_MMAP_THRESHOLD = -3


def _cell(way: str, steps: int) -> str:
    loop = STEPS.format(steps)
    return {
        "plain": loop,
        "inplace-check": MAGIC + loop,
        "detect_anomaly": "with torch.autograd.detect_anomaly():\n" + textwrap.indent(loop, "    "),
        "allow_mutation": "with torch.autograd.graph.allow_mutation_on_saved_tensors():\n"
        + textwrap.indent(loop, "    "),
    }[way]


def _time_ratios(name: str) -> list[float]:
    """The ways take turns, so that a drift of the machine's speed meets them all."""
    setup, steps, _ = WORKLOADS[name]
    shell = Shell(textwrap.dedent(setup) + OPTIMIZER)
    rounds = [[shell.seconds(_cell(way, steps)) for way in WAYS] for _ in range(ROUNDS + 1)][1:]
    return [statistics.median(times[index] / times[0] for times in rounds) for index in range(1, len(WAYS))]


def _peak(name: str, way: str) -> float:
    if sys.platform == "linux":
        # Otherwise the peak shows glibc's fragmentation, which varies more than what is measured.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    setup, steps, _ = WORKLOADS[name]
    Shell(textwrap.dedent(setup) + OPTIMIZER, load=way == "inplace-check").seconds(_cell(way, max(steps, 2)))
    return peak_megabytes()


def _print_head(title: str) -> None:
    print(f"| {title} | {' | '.join(WAYS[1:])} | Must |\n|---|---|---|---|---|")


def _print_row(name: str, ratios: list[float], limit: float | None) -> None:
    verdict = f"{limit:.2f}: {'met' if ratios[0] <= limit else 'MISSED'}" if limit else ""
    print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | {verdict} |", flush=True)


def time_table(only: str) -> None:
    _print_head("Time against a plain run")
    for name, (_, _, limit) in WORKLOADS.items():
        if only in name:
            _print_row(name, isolated(_time_ratios, name), limit)


def memory_table(only: str) -> None:
    _print_head("Peak memory against a plain run")
    for name in WORKLOADS:
        if only in name:
            plain, *others = (isolated(_peak, name, way) for way in WAYS)
            _print_row(name, [peak / plain for peak in others], MEMORY_LIMIT)


def load_line(only: str) -> None:
    seconds = Shell(load=False).seconds("%load_ext inplace_check")
    print(f"`%load_ext inplace_check`: {seconds:.3f} s (must be under {LOAD_LIMIT} s)")
