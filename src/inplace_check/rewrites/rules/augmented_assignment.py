"""Spell out `+=` and its relatives.

`a += b` overwrites the tensor that `a` names. `a = a + b` makes a new one, and leaves the old one to backward.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import Write

OUT_OF_PLACE = "Make a new tensor instead of overwriting"


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    node = write.node
    if isinstance(node, ast.AugAssign) and write.holder is node.target and not write.is_for_others:
        sign = building.sign_of(node)
        yield Change(
            OUT_OF_PLACE,
            f"`{sign}=` overwrites `{write.name}`, whereas `{write.name} = {write.name} {sign} ...` leaves the old "
            "tensor as it is.",
            building.spelled_out(node),
            Rank.LAST if write.is_doubtful else Rank.BEST,
            predicts=write.spares_others if write.computes_from_parameter else None,
            leftovers=None if write.computes_from_parameter else write.spares_others,
            rebinds=write.rebinding,
        )


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "`exp` saves its result, which is then normalised. The right side gets the brackets that it now needs.",
            setup="w = torch.randn(4, requires_grad=True)",
            before="""
                p = w.exp()
                p /= p.sum() + 1e-8  # normalise
                p[0].backward()
            """,
            after="""
                p = w.exp()
                p = p / (p.sum() + 1e-8)  # normalise
                p[0].backward()
            """,
        ),
        Example(
            "One part of a `chunk` is scaled, which PyTorch refuses.",
            setup="x = torch.randn(2, 4, requires_grad=True)",
            before="""
                q, k = (2 * x).chunk(2, dim=1)
                q *= 0.5
                (q * k).sum().backward()
            """,
            after="""
                q, k = (2 * x).chunk(2, dim=1)
                q = q * 0.5
                (q * k).sum().backward()
            """,
        ),
    ),
)
