"""Pass a copy to the code that writes.

Where the write is inside an installed package, or a layer that must stay as it is, the user's call is mended instead.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import building, syntax
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.writes import Write, aliases_in, is_inplace_name


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    call = write.node
    if not isinstance(call, ast.Call) or isinstance(syntax.parent(call), ast.Expr):
        return
    if is_inplace_name(syntax.callee(call)):
        written = [write.target] if write.target else []
    else:
        given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg != "out")]
        aliases = [*aliases_in(write.facts.call, call), write.target]
        written = [argument for argument in given if any(a and syntax.is_within(a, argument) for a in aliases)]
        # An argument that is computed on the spot has no name for the replay to see.
        if not written and len(given) == 1 and not syntax.is_variable(given[0]) and not write.facts.updates_parameter:
            written = given
    if written := [argument for argument in written if not isinstance(argument, ast.Starred)]:
        name = syntax.spelling(written[0])
        yield Change(
            "Pass a copy",
            f"`{syntax.spelling(call.func)}` overwrites what it is given, so it gets a copy of `{name}`.",
            [splice for argument in written for splice in building.then_call(argument, "clone")],
            Rank.GOOD if write.facts.call.library and not write.facts.updates_parameter else Rank.LAST,
            leftovers=f"`{name}` keeps its values now; it used to be overwritten.",
        )


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "The flag is hidden in a `functools.partial`, so the call cannot lose it.",
            setup="""
                import functools

                w, activation = torch.randn(4, requires_grad=True), functools.partial(F.relu, inplace=True)
            """,
            before="activation(w.tanh()).sum().backward()",
            after="activation(w.tanh().clone()).sum().backward()",
        ),
    ),
)
