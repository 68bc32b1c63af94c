"""Keep the steps in a list, and stack them once.

A tensor that is filled in a loop and read back has one version counter for all its rows, so each new row spoils the
rows that backward saved. In a list each step is a tensor of its own. This is also faster than copying each row that
is read: backward through a buffer handles the whole buffer at every step.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_check.rewrites import layout, syntax
from inplace_check.rewrites.buffers import Buffer, Item, buffer_of
from inplace_check.rewrites.building import atom
from inplace_check.rewrites.rule import Change, Example, Family, Fault, Rule
from inplace_check.rewrites.splices import Splice, replace


def propose(fault: Fault) -> Iterator[Change]:
    buffer = buffer_of(fault.writes)
    if buffer is None or not any(fault.saves_in(loop) for loop in buffer.loops):
        return
    name, imports = fault.torch_for(buffer.made)
    for is_keyed in (True, False) if buffer.grid else (False,):
        splices = replace(buffer.allocation, _container(buffer, is_keyed))
        splices += [splice for item in buffer.items for splice in _reindexed(item)]
        if stacking := _stacking(buffer, _stacked(buffer, name, is_keyed)):
            splices += [*imports, *stacking]
        yield Change(
            f"Keep the steps in a {'dict' if is_keyed else 'list'}",
            "Each step is then a tensor of its own, so storing the next one cannot touch what backward saved, and "
            "nothing is copied inside the loop.",
            splices,
            has_rival=True,
        )


def _container(buffer: Buffer, is_keyed: bool) -> str:
    sizes, tensor = buffer.sizes[buffer.axis :], syntax.text(buffer.allocation)
    is_sized = len(sizes) >= buffer.depth and not any(isinstance(size, ast.Starred) for size in sizes[: buffer.depth])
    if is_keyed:
        inner = "{}"
    elif buffer.is_uninitialised and is_sized and buffer.axis >= 0:
        inner = f"[None] * {atom(sizes[buffer.depth - 1])}"
    elif buffer.depth == 2:
        return f"[list(row) for row in {_rows(buffer, tensor)}]"
    else:
        return f"list({_rows(buffer, tensor)})"
    return f"[{inner} for _ in range({syntax.text(sizes[0])})]" if buffer.depth == 2 else inner


def _rows(buffer: Buffer, tensor: str) -> str:
    if buffer.axis == 0:
        return tensor
    if buffer.depth == 2:
        return f"{atom(buffer.allocation)}.movedim({buffer.axis, buffer.axis + 1}, (0, 1))"
    return f"{atom(buffer.allocation)}.unbind({buffer.axis})"


def _reindexed(item: Item) -> list[Splice]:
    new = "".join(f"[{syntax.text(key)}]" for key in item.keys)
    new += f"[{', '.join(item.rest)}]" if item.rest else ""
    return replace(item.node, item.name.id + new)


def _stacked(buffer: Buffer, torch: str, is_keyed: bool) -> str:
    def stack(items: str, axis: int) -> str:
        if is_keyed and buffer.grid:
            key = syntax.fresh_name(buffer.made, "key", "position")
            return f"{torch}.stack([{items}[{key}] for {key} in sorted({items})]).unflatten(0, {buffer.grid})"
        return f"{torch}.stack({items}{f', dim={axis}' if axis else ''})"

    if buffer.depth == 1:
        return stack(buffer.name, buffer.axis)
    rows = f"[{stack('row', buffer.axis)} for row in {buffer.name}]"
    return f"{torch}.stack({rows}{f', dim={buffer.axis}' if buffer.axis else ''})"


def _stacking(buffer: Buffer, stacked: str) -> list[Splice]:
    uses = buffer.later_uses
    is_global = isinstance(syntax.scope_of(buffer.made), ast.Module)
    if not uses and not is_global:
        return []
    if len(uses) == 1 and not is_global and isinstance(syntax.statement_of(uses[0]), ast.Return):
        return replace(uses[0], stacked)
    return layout.insert_after(buffer.filled_by, f"{buffer.name} = {stacked}")


RULE = Rule(
    Family.OVERWRITE,
    propose=propose,
    examples=(
        Example(
            "An uninitialised buffer becomes a list of the same length.",
            setup="w, x = torch.randn(3, 3, requires_grad=True), torch.randn(3)",
            before="""
                def unroll(steps):
                    h = torch.empty(steps + 1, 3)
                    h[0] = x
                    for t in range(steps):
                        h[t + 1] = torch.tanh(w @ h[t])
                    return h

                unroll(4).sum().backward()
            """,
            after="""
                def unroll(steps):
                    h = [None] * (steps + 1)
                    h[0] = x
                    for t in range(steps):
                        h[t + 1] = torch.tanh(w @ h[t])
                    return torch.stack(h)

                unroll(4).sum().backward()
            """,
        ),
        Example(
            "Time is the second axis, and the first step keeps its initial values.",
            setup="w = torch.randn(3, 3, requires_grad=True)",
            before="""
                h = torch.ones(2, 5, 3)
                for t in range(1, 5):
                    h[:, t] = torch.tanh(h[:, t - 1] @ w)
                h.sum().backward()
            """,
            after="""
                h = list(torch.ones(2, 5, 3).unbind(1))
                for t in range(1, 5):
                    h[t] = torch.tanh(h[t - 1] @ w)
                h = torch.stack(h, dim=1)
                h.sum().backward()
            """,
        ),
        Example(
            "A table with two indices becomes a list of lists.",
            setup="cost = torch.rand(3, 3, requires_grad=True)",
            before="""
                d = torch.ones(4, 4)
                for i in range(3):
                    for j in range(3):
                        d[i + 1, j + 1] = cost[i, j] * d[i, j + 1] + d[i + 1, j]
                d[3, 3].backward()
            """,
            after="""
                d = [list(row) for row in torch.ones(4, 4)]
                for i in range(3):
                    for j in range(3):
                        d[i + 1][j + 1] = cost[i, j] * d[i][j + 1] + d[i + 1][j]
                d = torch.stack([torch.stack(row) for row in d])
                d[3, 3].backward()
            """,
        ),
        Example(
            "A grid of any number of axes becomes a dict.",
            setup="import itertools\n\nw, grid = torch.randn(3, requires_grad=True), (2, 3)",
            before="""
                h = torch.empty(*grid, 3)
                for at in itertools.product(*map(range, grid)):
                    h[at] = w * h[at[0], at[1] - 1] if at[1] else w.sin()
                h.sum().backward()
            """,
            after="""
                h = {}
                for at in itertools.product(*map(range, grid)):
                    h[at] = w * h[at[0], at[1] - 1] if at[1] else w.sin()
                h = torch.stack([h[key] for key in sorted(h)]).unflatten(0, grid)
                h.sum().backward()
            """,
        ),
    ),
)
