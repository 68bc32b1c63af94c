"""Graphviz places boxes and routes arrows.

It is given sizes and no text. Measuring text would start Fontconfig, which is slow and warns into the user's cell.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]
_POINTS_PER_INCH = 72


class Link(NamedTuple):
    """An arrow between two boxes, by their numbers. A heavier one is kept straighter; it spans at least `rows`."""

    source: int
    target: int
    weight: int
    rows: int = 1


class Route(NamedTuple):
    """`curve` is a start point and three more for each Bézier segment. The arrowhead runs on from it to `tip`."""

    curve: list[Point]
    tip: Point


class Layout(NamedTuple):
    size: Point
    centres: list[Point]
    routes: list[Route]


def lay_out(sizes: Sequence[Point], links: Sequence[Link], margin: float) -> Layout:
    """Top to bottom, in SVG's coordinates. `centres` are parallel to `sizes`, and `routes` to `links`."""
    import graphviz
    import pygraphviz

    dot = graphviz.Digraph(
        graph_attr={"ranksep": "0.3", "nodesep": "0.22"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.7"},
    )
    for number, (across, down) in enumerate(sizes):
        dot.node(str(number), width=f"{across / _POINTS_PER_INCH:.3f}", height=f"{down / _POINTS_PER_INCH:.3f}")
    for number, link in enumerate(links):
        dot.edge(str(link.source), str(link.target), id=str(number), weight=str(link.weight), minlen=str(link.rows))

    with pygraphviz.AGraph(string=dot.source) as placed:
        placed.layout("dot")
        _, _, across, down = map(float, placed.graph_attr["bb"].split(","))

        def point(pair: str) -> Point:
            x, y = pair.split(",")[-2:]
            return float(x) + margin, down - float(y) + margin

        centres = [point(placed.get_node(str(number)).attr["pos"]) for number in range(len(sizes))]
        routes = []
        for edge in sorted(placed.edges(keys=True), key=lambda edge: int(placed.get_edge(*edge).attr["id"])):
            tip, *curve = map(point, placed.get_edge(*edge).attr["pos"].split())
            routes.append(Route(curve, tip))
    return Layout((across + 2 * margin, down + 2 * margin), centres, routes)
