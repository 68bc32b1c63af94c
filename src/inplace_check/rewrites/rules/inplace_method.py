"""Drop the underscore.

Methods and functions whose names end in `_` overwrite their tensor. Nearly all have a twin that returns a new one.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.rules.augmented_assignment import OUT_OF_PLACE
from inplace_check.rewrites.splices import Splice
from inplace_check.rewrites.writes import Write, is_function, is_inplace_name

_FALSE_TWINS = {"requires_grad_", "resize_", "resize_as_", "bernoulli_"}


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    if not isinstance(write.node, ast.Call) or not is_inplace_name(syntax.callee(write.node)) or not write.target:
        return
    chain = _chain(write.node, fault.live)
    if not _has_twin(chain[0], fault.live):
        return
    splices = [s for call in chain if _has_twin(call, fault.live) for s in building.without_underscore(call)]
    name = syntax.callee(chain[0])
    why = f"`{name}` overwrites its tensor, whereas `{name[:-1]}` returns a new one."
    is_statement = isinstance(syntax.parent(chain[-1]), ast.Expr)
    if write.holder is write.target and is_statement and not write.is_for_others:
        at = syntax.start(write.statement)
        splices.append(Splice(syntax.source_of(write.node), at, at, f"{syntax.text(write.target)} = ", -1e6))
        rank = Rank.LAST if write.is_doubtful else Rank.BEST
        yield Change(OUT_OF_PLACE, why, splices, rank, leftovers=write.spares_others, rebinds=write.rebinding)
    elif not is_statement:
        rank = Rank.LAST if _is_read_again(write) else Rank.BEST
        kept = f"`{write.name}` keeps its values now; it used to be overwritten." if write.holder else None
        yield Change(OUT_OF_PLACE, why, splices, rank, leftovers=write.spares_others or kept)


def _chain(call: ast.Call, live: Live) -> list[ast.Call]:
    """All of `x.a_().b_()`, from any call in it."""
    while isinstance(inner := syntax.receiver(call), ast.Call) and is_inplace_name(syntax.callee(inner)):
        if not _has_twin(inner, live):
            break
        call = inner
    chain = [call]
    for above in syntax.ancestors(call):
        if (
            isinstance(above, ast.Call)
            and syntax.receiver(above) is chain[-1]
            and is_inplace_name(syntax.callee(above))
        ):
            chain.append(above)
    return chain


def _has_twin(call: ast.Call, live: Live) -> bool:
    owner = live.value(syntax.receiver(call)) if is_function(call, live) else torch.Tensor
    name = syntax.callee(call)
    return name not in _FALSE_TWINS and owner not in (None, torch.nn.init) and hasattr(owner, name[:-1])


def _is_read_again(write: Write) -> bool:
    if not isinstance(write.holder, ast.Name):
        return write.holder is not None
    targets = getattr(write.statement, "targets", [])
    is_replaced = any(syntax.spelling(target) == write.name for target in targets)
    return not is_replaced and variables.is_read_after(write.statement, write.name)


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "A chain of methods stands as a statement, so its result is assigned.",
            setup="w = torch.randn(2, 3, requires_grad=True)",
            before="""
                p = w.softmax(1)
                p.add_(0.1).log_()
                p.sum().backward()
            """,
            after="""
                p = w.softmax(1)
                p = p.add(0.1).log()
                p.sum().backward()
            """,
        ),
        Example(
            "The tensor has no name, so nothing else can miss the write.",
            setup="w = torch.randn(3, requires_grad=True)",
            before="w.sigmoid().mul_(2).sum().backward()",
            after="w.sigmoid().mul(2).sum().backward()",
        ),
    ),
)
