"""Boxes (left, top, right, bottom), in fractions of a photo's upright width and height."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from numbers import Real
from typing import Any

type Box = tuple[float, float, float, float]


def validate_boxes(ignore: Iterable[Sequence[float]]) -> tuple[Box, ...]:
    """Return the boxes of the `ignore` argument as tuples of floats, or raise `ValueError`."""
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise ValueError(f"ignore is {ignore!r}; use a list of boxes, such as [(0.7, 0.9, 1, 1)]")
    boxes = tuple(map(_validate_box, ignore))
    if _covers_photo(boxes):
        raise ValueError("ignore would blank the whole photo; leave some of it to learn from")
    return boxes


def format_box(box: Box) -> str:
    """Return `box` in the syntax of `--ignore`."""
    return ",".join(f"{edge:g}" for edge in box)


def compute_area(box: Box) -> float:
    """Return the fraction of the photo inside `box`, which is 0 if its edges are reversed."""
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the intersection, whose area is 0 if the boxes are disjoint."""
    lefts, tops, rights, bottoms = zip(first, second, strict=True)
    return max(lefts), max(tops), min(rights), min(bottoms)


def enclose_boxes(first: Box, second: Box) -> Box:
    """Return the smallest box that contains both."""
    lefts, tops, rights, bottoms = zip(first, second, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _validate_box(box: Any) -> Box:
    edges = list(box) if isinstance(box, Iterable) else []
    if len(edges) != 4 or not all(isinstance(edge, Real) for edge in edges):
        raise ValueError(
            f"ignore contains {box!r}; use a list of boxes, each of four numbers "
            "(left, top, right, bottom), such as [(0.7, 0.9, 1, 1)]"
        )
    left, top, right, bottom = map(float, edges)
    prefix = f"the box to ignore is {format_box((left, top, right, bottom))}"
    if not all(0 <= edge <= 1 for edge in edges):
        hint = ", not pixels" if max(edges) > 1 else ""
        raise ValueError(
            f"{prefix}; use fractions of the photo from 0 to 1{hint}, as in 0.7,0.9,1,1"
        )
    if left >= right or top >= bottom:
        raise ValueError(
            f"{prefix}, which is empty; make left less than right and top less than bottom, "
            "counting from the top left corner"
        )
    return left, top, right, bottom


def _covers_photo(boxes: Sequence[Box]) -> bool:
    """Return whether every cell of the grid formed by the edges of `boxes` is inside a box."""
    columns, rows = (
        pairwise(sorted({0, 1, *(edge for box in boxes for edge in box[axis::2])}))
        for axis in (0, 1)
    )
    return all(
        any(enclose_boxes(box, (left, top, right, bottom)) == box for box in boxes)
        for (left, right), (top, bottom) in product(columns, rows)
    )
