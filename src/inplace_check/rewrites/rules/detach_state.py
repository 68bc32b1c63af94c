"""Detach the state that is carried from step to step.

A hidden state remembers the graph that made it, and with it the weights of every earlier step. Detaching keeps its
values and ends the graph there. This is truncated backpropagation through time.
"""

from __future__ import annotations

from collections.abc import Iterator

from inplace_check.rewrites import carriers, layout, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    carried = [crossing for crossing in staleness.crossings(fault) if crossing.kind == "carried"]
    if training.orders(fault):
        return
    for repeat in sorted(staleness.rounds(fault), key=lambda repeat: isinstance(repeat.loop, syntax.Function)):
        names = [name for name in carriers.names_in(fault, repeat) if carriers.is_renewed(name, repeat, fault)]
        own = [crossing for crossing in carried if crossing.backward is repeat.backward]
        names = names or [name for crossing in own for name in crossing.stale_names]
        names = [name for name in names if not carriers.is_in_growing_list(name, repeat, fault)]
        is_unnamed = not fault.conflict.carriers and not staleness.crossings(fault)
        if names or is_unnamed:
            names = list(dict.fromkeys([*carriers.other_states(names, repeat, fault.live), *names]))
        if not names:
            continue
        backwards = [training.backward_in(call) for call in fault.conflict.needed_at]
        splices = layout.insert_after(repeat.step, carriers.detaching(names, repeat.step, fault.live))
        splices += [splice for backward in backwards for splice in training.without_retain_graph(backward)]
        listed = " and ".join(dict.fromkeys(f"`{carriers.container_of(name)}`" for name in names[:3]))
        is_state = not own or any(crossing.is_state for crossing in own)
        yield Change(
            "Detach the carried state",
            f"Through {listed}, each step's graph hangs on to the one before; `detach()` keeps the values and cuts "
            "that link.",
            splices,
            Rank.BEST if is_state else Rank.FALLBACK,
            predicts="Gradients now stop at the start of each step, instead of running on into earlier steps whose "
            "weights have since changed. That is how recurrent models are usually trained.",
        )
        return


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "An LSTM's state goes on to the next batch.",
            setup="lstm = nn.LSTM(2, 3)\nopt = torch.optim.SGD(lstm.parameters(), 0.1)",
            before="""
                state = None
                for batch in torch.randn(3, 4, 1, 2):
                    out, state = lstm(batch, state)
                    opt.zero_grad()
                    out.sum().backward(retain_graph=True)
                    opt.step()
            """,
            after="""
                state = None
                for batch in torch.randn(3, 4, 1, 2):
                    out, state = lstm(batch, state)
                    opt.zero_grad()
                    out.sum().backward()
                    opt.step()
                    state = tuple(part.detach() for part in state)
            """,
            safety="changes-behavior",
        ),
        Example(
            "The model keeps its state in an attribute.",
            setup="""
                class Memory(nn.Linear):
                    h = torch.zeros(3)

                    def forward(self, x):
                        self.h = torch.tanh(super().forward(x + self.h))
                        return self.h.sum()

                model = Memory(3, 3)
                opt = torch.optim.SGD(model.parameters(), 0.1)
            """,
            before="""
                for x in torch.randn(4, 3):
                    opt.zero_grad()
                    model(x).backward()
                    opt.step()
            """,
            after="""
                for x in torch.randn(4, 3):
                    opt.zero_grad()
                    model(x).backward()
                    opt.step()
                    model.h = model.h.detach()
            """,
            safety="changes-behavior",
        ),
    ),
)
