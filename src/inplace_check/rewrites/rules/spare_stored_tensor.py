"""Stop writing into a stored tensor by accident.

A slice of a buffer, or a second name for it, is the buffer's own memory. `+=` on it changes the buffer for good, and
ties it to this step's graph. Detaching would end the error, but the buffer would still drift with every call.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule
from inplace_check.rewrites.rules.augmented_assignment import OUT_OF_PLACE


def propose(fault: Fault) -> Iterator[Change]:
    for carrier in fault.conflict.carriers:
        for node in syntax.frames_of(carrier.made_at)[:1]:
            statement = syntax.statement_of(node)
            if not isinstance(statement, ast.AugAssign) or not isinstance(target := statement.target, ast.Name):
                continue
            stored = [base for base in variables.lineage(target) if _outlives_call(base)]
            if stored and variables.is_read_after(statement, target.id):
                name = syntax.spelling(stored[-1])
                yield Change(
                    OUT_OF_PLACE,
                    f"`{target.id}` shares its memory with `{name}`, so `{building.sign_of(statement)}=` writes into "
                    "it, and leaves this step's graph there.",
                    building.spelled_out(statement),
                    predicts=f"`{name}` keeps its values now; it used to change with every call.",
                )


def _outlives_call(base: ast.expr) -> bool:
    scope = syntax.scope_of(base)
    if not isinstance(scope, syntax.Function):
        return False
    return isinstance(base, ast.Attribute) or (isinstance(base, ast.Name) and not variables.is_local(scope, base.id))


RULE = Rule(
    Family.STALE_GRAPH,
    propose=propose,
    examples=(
        Example(
            "Token embeddings are added to a slice of a table of positions.",
            setup="tokens, positions, ids = nn.Embedding(5, 3), torch.randn(8, 3), torch.arange(4)",
            before="""
                def embed(ids):
                    h = positions[: len(ids)]
                    h += tokens(ids)
                    return h

                for step in range(2):
                    embed(ids).sum().backward()
            """,
            after="""
                def embed(ids):
                    h = positions[: len(ids)]
                    h = h + tokens(ids)
                    return h

                for step in range(2):
                    embed(ids).sum().backward()
            """,
            safety="changes-behavior",
        ),
    ),
)
