"""Take the parts by indexing.

The views that come from iterating over a tensor, or from `unbind`, `chunk` and `split`, must not be written to. The
same views may be, when they come from an index or from `tensor_split`. This fits where the write is meant to change the
whole tensor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.codes import Code
from inplace_check.rewrites import building, syntax, variables
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rank, Rule
from inplace_check.rewrites.splices import Splice, replace


def propose(fault: Fault) -> Iterator[Change]:
    write = fault.writes[0] if fault.writes else None
    if fault.conflict.code is not Code.MULTI_OUTPUT_VIEW or write is None:
        return
    binding = variables.last_binding(write.holder) if isinstance(write.holder, ast.Name) else None
    statement = syntax.statement_of(binding) if binding else None
    if binding and isinstance(statement, ast.For):
        parts = variables.iterated(binding, statement.target, statement.iter)
    else:
        made = getattr(statement, "value", None) or next(iter(syntax.frames_of(fault.conflict.created_at)), None)
        parts = made if isinstance(made, ast.Call) else None
    if parts is not None and (splices := _indexed(parts, is_loop=isinstance(statement, ast.For))):
        yield Change(
            "Take the parts by indexing",
            "PyTorch refuses writes to views that were made several at a time, but allows them to views made by index.",
            splices,
            Rank.BEST if write.is_for_others or write.is_doubtful else Rank.FALLBACK,
        )


def _indexed(parts: ast.expr, *, is_loop: bool) -> list[Splice]:
    index, function = syntax.fresh_name(parts, "i", "k", "index"), syntax.callee(parts)
    if not isinstance(parts, ast.Call) or function not in ("chunk", "split", "unbind"):
        is_plain = is_loop and syntax.is_variable(variables.base_of(parts))
        whole = building.atom(parts)
        # One at a time: a view made before another is written would be out of date.
        return replace(parts, f"({whole}[{index}] for {index} in range(len({whole})))") if is_plain else []
    is_method = syntax.spelling(syntax.receiver(parts) or parts) not in ("torch", syntax.spelling(parts))
    tensor, *given = [syntax.receiver(parts) or parts, *parts.args] if is_method else parts.args
    if not syntax.is_variable(tensor) and function != "chunk":
        return []
    named, whole = syntax.keyword(parts, "dim"), building.atom(tensor)
    position = 0 if function == "unbind" else 1
    dim = syntax.text(named.value) if named else syntax.text(given[position]) if len(given) > position else "0"
    if function == "unbind":
        return replace(parts, f"[{whole}.select({dim}, {index}) for {index} in range({whole}.size({dim}))]")
    if not given:
        return []
    size = syntax.text(given[0])
    if isinstance(given[0], ast.List | ast.Tuple):
        ends = [" + ".join(map(syntax.text, given[0].elts[:count])) for count in range(1, len(given[0].elts))]
        size = f"[{', '.join(ends)}]"
    elif function == "split":
        size = f"list(range({size}, {whole}.size({dim}), {size}))"
    return replace(parts, f"{whole}.tensor_split({size}, dim={dim})")


RULE = Rule(
    Family.REFUSAL,
    propose=propose,
    examples=(
        Example(
            "Each channel of an image is shifted in a loop.",
            setup="w = torch.randn(3, 4, requires_grad=True)",
            before="""
                image = 2 * w
                for channel, mean in zip(image, [0.5, 0.4, 0.3]):
                    channel -= mean
                image.square().sum().backward()
            """,
            after="""
                image = 2 * w
                for channel, mean in zip((image[i] for i in range(len(image))), [0.5, 0.4, 0.3]):
                    channel -= mean
                image.square().sum().backward()
            """,
        ),
        Example(
            "Half of a tensor is scaled through a chunk.",
            setup="w = torch.randn(3, 4, requires_grad=True)",
            before="""
                gates = 2 * w
                first, second = gates.chunk(2, 1)
                first *= 0.5
                gates.square().sum().backward()
            """,
            after="""
                gates = 2 * w
                first, second = gates.tensor_split(2, dim=1)
                first *= 0.5
                gates.square().sum().backward()
            """,
        ),
    ),
)
