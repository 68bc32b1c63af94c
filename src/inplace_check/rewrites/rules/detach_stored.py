"""Detach what goes into a memory of earlier steps.

A replay buffer or a history of losses is there for its numbers. A stored tensor still carries the graph of its step, so
a later loss that reads the memory sends backward into that graph.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_check.rewrites import building, flow, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    for repeat in staleness.rounds(fault):
        if not isinstance(repeat.loop, syntax.Loop):
            continue
        _, carried = flow.feeding(training.loss_inputs(repeat.backward), repeat.before_backward)
        memories = carried - flow.rebound_in(repeat.loop)
        stored = {
            item: name
            for call in syntax.find(repeat.loop, ast.Call)
            if syntax.callee(call) == "append" and (name := flow.path_of(syntax.receiver(call))) in memories
            for item in _items_with_a_graph(call, fault)
        }
        if stored:
            listed = " and ".join(f"`{name}`" for name in dict.fromkeys(stored.values()))
            backwards = [training.backward_in(call) for call in fault.conflict.needed_at]
            splices = [splice for item in stored for splice in building.then_call(item, "detach")]
            is_for_later = all(syntax.start(item) > syntax.start(repeat.backward) for item in stored)
            yield Change(
                "Store the values without their graph",
                f"What goes into {listed} keeps the graph of its step; `detach()` keeps only the values.",
                splices + [splice for backward in backwards for splice in training.without_retain_graph(backward)],
                Rank.BEST if is_for_later else Rank.GOOD,
                predicts=f"No gradient flows through what is read from {listed}, as is usual for a memory.",
            )
            return


def _items_with_a_graph(append: ast.Call, fault: Fault) -> Iterator[ast.expr]:
    for argument in append.args:
        for item in argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]:
            if isinstance(value := fault.live.value(item), torch.Tensor) and not value.is_leaf:
                yield item


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "The mean of the earlier losses is a baseline.",
            setup="net, history = nn.Linear(3, 1), []\nopt = torch.optim.SGD(net.parameters(), 0.1)",
            before="""
                for x in torch.randn(4, 5, 3):
                    loss = net(x).square().mean()
                    opt.zero_grad()
                    (loss - sum(history) / 10).backward()
                    opt.step()
                    history.append(loss)
            """,
            after="""
                for x in torch.randn(4, 5, 3):
                    loss = net(x).square().mean()
                    opt.zero_grad()
                    (loss - sum(history) / 10).backward()
                    opt.step()
                    history.append(loss.detach())
            """,
            safety="changes-behavior",
        ),
    ),
)
