"""Ask only for the gradients that the next step uses.

A second loss often reaches back into a network that has already been updated, although only another network learns
from it. With `inputs=`, backward never goes there.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, flow, staleness, syntax, training
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule


def propose(fault: Fault) -> Iterator[Change]:
    splices, owners = [], []
    for order in training.orders(fault):
        owner = order.backward and training.owner_of(syntax.statement_of(order.backward), fault)
        if not order.backward or not owner or not fault.conflict.writes:
            return
        if owner.parameters & training.stepped_parameters(Fault(fault.conflict, [fault.conflict], fault.live)):
            return
        splices += building.add_keyword(order.backward, "inputs", owner.inputs)
        owners.append(owner)
    if owners:
        behind = (s for crossing in staleness.crossings(fault) for s in _behind_save(crossing, fault))
        arguments = (argument for node in fault.save_frames for argument in getattr(node, "args", []))
        is_behind = any(fault.live.parameters_used(part) & owners[0].parameters for part in (*behind, *arguments))
        yield Change(
            "Compute only this loss's own gradients",
            f"Only `{owners[0].name}` learns from this loss, so backward need not enter the network that was updated.",
            splices,
            Rank.LAST if is_behind else Rank.BEST,
            predicts=own_gradients(owners[0]),
        )


def _behind_save(crossing: staleness.Crossing, fault: Fault) -> list[ast.stmt]:
    """What backward can reach only through the spoiled save."""
    saving = [at for at, statement in enumerate(crossing.old) if fault.saves_in(statement)]
    return flow.feeding(flow.gradient_inputs(crossing.old[saving[0]]), crossing.old[: saving[0]][::-1])[0]


def own_gradients(owner: training.Owner) -> str:
    return f"This loss now adds to `.grad` only in `{owner.name}`. What it added elsewhere was for no optimizer's use."


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "A probe is trained on the features of an encoder that has just been updated.",
            setup="""
                encoder, probe = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), nn.Linear(2, 1)
                opt_e, opt_p = torch.optim.SGD(encoder.parameters(), 0.1), torch.optim.SGD(probe.parameters(), 0.1)

                def losses(x):
                    z = encoder(x)
                    return z.square().mean(), probe(z).abs().mean()
            """,
            before="""
                own, probed = losses(torch.randn(5, 3))
                own.backward(retain_graph=True)
                opt_e.step()
                probed.backward()
                opt_p.step()
            """,
            after="""
                own, probed = losses(torch.randn(5, 3))
                own.backward(retain_graph=True)
                opt_e.step()
                probed.backward(inputs=list(probe.parameters()))
                opt_p.step()
            """,
            safety="changes-behavior",
        ),
    ),
)
