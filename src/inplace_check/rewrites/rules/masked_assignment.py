"""Replace a masked assignment by `masked_fill`, `torch.where` or `index_put`.

Each of these gives what the assignment gave, as a new tensor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import replace
from inplace_check.rewrites.writes import Write

_TESTS = {"bool", "eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "logical_not", "logical_and"}


def rewrite(write: Write, fault: Fault) -> Iterator[Change]:
    statement, target = write.statement, write.target
    if not isinstance(target, ast.Subscript) or write.holder is not target.value or write.is_for_others:
        return
    if isinstance(statement, ast.AugAssign) and statement is write.node:
        answers = _updated(statement, target, fault.live)
    elif isinstance(statement, ast.Assign) and statement.targets == [target]:
        answers = _assigned(statement.value, target, fault.live)
    else:
        return
    # Other methods may write to an attribute too, so there a copy for backward is the safer answer.
    is_shared = not isinstance(write.holder, ast.Name)
    for function, code in answers:
        yield Change(
            f"Use `{function}` instead of assigning into the tensor",
            f"Assigning to `{syntax.spelling(target)}` overwrites `{write.name}`; `{function}` returns a new tensor.",
            replace(statement, f"{syntax.text(target.value)} = {code}"),
            Rank.LAST if write.is_doubtful or is_shared else Rank.BEST if len(fault.writes) == 1 else Rank.GOOD,
            leftovers=write.spares_others,
            rebinds=write.rebinding,
        )
        return


def _assigned(value: ast.expr, target: ast.Subscript, live: Live) -> Iterator[tuple[str, str]]:
    if not _is_mask(target.slice, live):
        return
    tensor, mask = syntax.text(target.value), syntax.text(target.slice)
    fits = _has_shape_of(target.slice, target.value, live)
    if syntax.is_number(value) and fits:
        yield "masked_fill", f"{tensor}.masked_fill({mask}, {syntax.text(value)})"
    if isinstance(value, ast.Subscript) and syntax.spelling(value.slice) == syntax.spelling(target.slice) and fits:
        yield "where", _where(target, syntax.text(value.value), live)
    if any(isinstance(part, ast.Subscript) for part in ast.walk(value)):
        yield "index_put", f"{tensor}.index_put(({mask},), {syntax.text(value)})"


def _updated(statement: ast.AugAssign, target: ast.Subscript, live: Live) -> Iterator[tuple[str, str]]:
    # Dividing everywhere, or raising to a power, can give NaN gradients outside the mask.
    is_safe = isinstance(statement.op, ast.Add | ast.Sub | ast.Mult) and syntax.is_number(statement.value)
    if is_safe and _is_mask(target.slice, live) and _has_shape_of(target.slice, target.value, live):
        yield "where", _where(target, building.combined(syntax.text(target.value), statement), live)


def _where(target: ast.Subscript, chosen: str, live: Live) -> str:
    tensor, mask = syntax.text(target.value), syntax.text(target.slice)
    if name := live.torch_name(target):
        return f"{name}.where({mask}, {chosen}, {tensor})"
    return f"{chosen if chosen.isidentifier() else f'({chosen})'}.where({mask}, {tensor})"


def _is_mask(node: ast.expr | None, live: Live) -> bool:
    if isinstance(tensor := live.value(node), torch.Tensor):
        return tensor.dtype == torch.bool
    if isinstance(node, ast.Name):
        return _is_mask(variables.last_value(node), live)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        return _is_mask(node.left, live)
    is_inverted = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert)
    return is_inverted or isinstance(node, ast.Compare) or syntax.callee(node) in _TESTS


def _has_shape_of(mask: ast.expr | None, tensor: ast.expr, live: Live) -> bool:
    """A smaller mask picks leading axes in an assignment, but trailing ones in `masked_fill` and `where`."""
    values = live.value(mask), live.value(tensor)
    if all(isinstance(value, torch.Tensor) for value in values):
        return values[0].shape == values[1].shape
    if isinstance(mask, ast.Name):
        return _has_shape_of(variables.last_value(mask), tensor, live)
    if isinstance(mask, ast.UnaryOp):
        return _has_shape_of(mask.operand, tensor, live)
    if isinstance(mask, ast.Compare | ast.BinOp):
        return syntax.spelling(mask.left) == syntax.spelling(tensor) or _has_shape_of(mask.left, tensor, live)
    tested = [syntax.receiver(mask), *getattr(mask, "args", [])] if syntax.callee(mask) in {*_TESTS, "abs"} else []
    return any(part and syntax.spelling(part) == syntax.spelling(tensor) for part in tested)


RULE = Rule(
    Family.OVERWRITE | Family.REFUSAL,
    rewrite=rewrite,
    examples=(
        Example(
            "A number is assigned.",
            setup="w = torch.randn(6, requires_grad=True)",
            before="""
                p = w.sigmoid()
                p[p < 0.4] = 0
                p.sum().backward()
            """,
            after="""
                p = w.sigmoid()
                p = p.masked_fill(p < 0.4, 0)
                p.sum().backward()
            """,
        ),
        Example(
            "Elements are taken from another tensor under the same mask.",
            setup="w, old = torch.randn(6, requires_grad=True), torch.randn(6)\ndone = torch.arange(6) > 3",
            before="""
                h = w.tanh()
                h[done] = old[done]
                h.sum().backward()
            """,
            after="""
                h = w.tanh()
                h = torch.where(done, old, h)
                h.sum().backward()
            """,
        ),
        Example(
            "The new values are computed from the selected elements alone.",
            setup="w = torch.randn(6, requires_grad=True)",
            before="""
                h = w.tanh()
                h[h > 0] = h[h > 0].sqrt()
                h.sum().backward()
            """,
            after="""
                h = w.tanh()
                h = h.index_put((h > 0,), h[h > 0].sqrt())
                h.sum().backward()
            """,
        ),
    ),
)
