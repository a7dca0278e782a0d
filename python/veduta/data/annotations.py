"""Vector and run-length annotations from labelme, Label Studio, CVAT and COCO files.

Coordinates are pixels of the upright photo, and later shapes are drawn over earlier ones.
"""

import base64
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw

from veduta.images import formats
from veduta.runtime.arrays import Array
from veduta.runtime.errors import DataError

ANNOTATION_SUFFIXES = (".json", ".xml")
# labelme's own sizes for lines and points, in pixels.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_MAX_COORDINATE = 1e6
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
_UNIT_CIRCLE = np.array([(math.cos(step / 20), math.sin(step / 20)) for step in range(126)])


class Shape(NamedTuple):
    """A class name, and a function that draws its pixels on a canvas with a given value."""

    label: str
    draw: Callable[[Image.Image, int], None]


@dataclass(frozen=True)
class Annotation:
    """The `shapes` that the file at `path` has for the photo `photo_path`, whose size is `size`.

    `is_sidecar` is true if the file describes only this photo, and is named after it.
    """

    path: Path
    photo_path: PurePosixPath
    size: formats.Size
    shapes: Sequence[Shape]
    is_sidecar: bool = False

    def __str__(self) -> str:
        return f"{self.path} ({self.photo_path.name})"


def read_annotations(path: Path) -> list[Annotation]:
    """Return the annotated photos in a JSON or XML file. A file of another schema has none."""
    try:
        if path.suffix.lower() == ".xml":
            return list(_parse_cvat(path, ElementTree.parse(path).getroot()))
        match document := json.loads(path.read_bytes()):
            case {"shapes": list()}:
                return [_parse_labelme(path, document)]
            case {"images": list(), "annotations": list(), "categories": list()}:
                return list(_parse_coco(path, document))
            case [{"data": dict()}, *_]:
                return list(_parse_label_studio(path, document))
            case {"data": dict(), "annotations": list()}:
                return list(_parse_label_studio(path, [document]))
        return []
    except KeyError as error:
        raise DataError(f"the annotation file {path} lacks the field {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, SyntaxError) as error:
        raise DataError(f"the annotation file {path} is invalid: {error}") from error


def _parse_labelme(path: Path, document: dict[str, Any]) -> Annotation:
    shapes = []
    for shape in document["shapes"]:
        points = _convert_points(shape["points"])
        match shape.get("shape_type") or "polygon":
            case "polygon" | "oriented_rectangle":
                draw = partial(_draw_polygon, points)
            case "rectangle":
                corner = points.min(axis=0)
                draw = partial(_draw_polygon, corner + _UNIT_SQUARE * np.ptp(points, axis=0))
            case "circle":
                draw = partial(_draw_polygon, points[0] + _UNIT_CIRCLE * math.dist(*points))
            case "point":
                draw = partial(_draw_polygon, points[0] + _UNIT_CIRCLE * _POINT_RADIUS)
            case "line" | "linestrip":
                draw = partial(_draw_line, points)
            case "mask":
                draw = partial(_draw_embedded_png, shape["mask"], points[0])
            case shape_type:
                raise ValueError(f"shape_type {shape_type!r} is not supported")
        shapes.append(Shape(str(shape["label"]), draw))
    size = int(document["imageWidth"]), int(document["imageHeight"])
    photo_path = _convert_path(document.get("imagePath") or path.stem)
    return Annotation(path, photo_path, size, shapes, is_sidecar=True)


def _parse_label_studio(path: Path, tasks: list[dict[str, Any]]) -> Iterator[Annotation]:
    for task in tasks:
        annotations = [item for item in task["annotations"] if not item.get("was_cancelled")]
        # The annotation that is marked as ground truth is used, or else the latest.
        annotations.sort(key=lambda item: (bool(item.get("ground_truth")), item.get("id", 0)))
        results = annotations[-1]["result"] if annotations else []
        shapes = []
        for result in results:
            # Other results are choices, relations, or the unlabelled copy of a labelled region.
            if not result["type"].endswith("labels"):
                continue
            if len(labels := result["value"].get(result["type"], [])) != 1:
                raise ValueError(f"a region of task {task.get('id')} has {len(labels)} labels")
            size = int(result["original_width"]), int(result["original_height"])
            draw = _parse_label_studio_region(result["value"], size)
            shapes.append(Shape(str(labels[0]), draw))
        if shapes:
            url = unquote(task["data"].get("image") or next(iter(task["data"].values())))
            # A file in local storage has the URL /data/local-files/?d=PATH.
            photo_path = _convert_path(re.sub(r"^.*\?d=|\?.*$", "", url))
            yield Annotation(path, photo_path, size, shapes)


def _parse_label_studio_region(
    region: dict[str, Any], size: formats.Size
) -> Callable[[Image.Image, int], None]:
    """Coordinates are percentages of `size`, and a shape is rotated about its `x` and `y`."""
    scale = np.array(size) / 100
    match region:
        case {"rle": list(encoded)}:
            return partial(_draw_brush, bytes(encoded))
        case {"points": list(points)}:
            return partial(_draw_polygon, _convert_points(points) * scale)
        case {"radiusX": radius_x, "radiusY": radius_y}:
            offsets = _UNIT_CIRCLE * (radius_x, radius_y) * scale
        case {"height": height, "width": width}:
            offsets = _UNIT_SQUARE * (width, height) * scale
        case {"x": _, "y": _}:
            offsets = _UNIT_CIRCLE * _POINT_RADIUS
        case _:
            raise ValueError(f"a region with the fields {sorted(region)} is not supported")
    origin = scale * (region["x"], region["y"])
    return partial(_draw_polygon, origin + _rotate_points(offsets, region.get("rotation", 0)))


def _parse_cvat(path: Path, root: ElementTree.Element) -> Iterator[Annotation]:
    if root.tag != "annotations":
        return
    for image in root.iterfind("image"):
        elements = [element for element in image if element.tag != "tag"]
        elements.sort(key=lambda element: int(element.get("z_order", 0)))
        if shapes := [Shape(item.attrib["label"], _parse_cvat_shape(item)) for item in elements]:
            size = int(image.attrib["width"]), int(image.attrib["height"])
            yield Annotation(path, _convert_path(image.attrib["name"]), size, shapes)


def _parse_cvat_shape(element: ElementTree.Element) -> Callable[[Image.Image, int], None]:
    def parse_numbers(*names: str) -> Array:
        return np.array(re.split("[,;]", ",".join(element.attrib[name] for name in names)), float)

    match element.tag:
        case "polygon":
            return partial(_draw_polygon, _convert_points(parse_numbers("points")))
        case "polyline":
            return partial(_draw_line, _convert_points(parse_numbers("points")))
        case "mask":
            left, top, width, height = map(int, parse_numbers("left", "top", "width", "height"))
            return partial(_draw_runs, parse_numbers("rle"), (left, top, width, height), "C")
        case "box":
            corners = _convert_points(parse_numbers("xtl", "ytl", "xbr", "ybr"))
            centre, offsets = corners.mean(axis=0), (_UNIT_SQUARE - 0.5) * np.ptp(corners, axis=0)
        case "ellipse":
            centre, offsets = parse_numbers("cx", "cy"), _UNIT_CIRCLE * parse_numbers("rx", "ry")
        case _:
            raise ValueError(f"the shape <{element.tag}> is not supported: export masks instead")
    degrees = float(element.get("rotation", 0))
    return partial(_draw_polygon, centre + _rotate_points(offsets, degrees))


def _parse_coco(path: Path, document: dict[str, Any]) -> Iterator[Annotation]:
    names = {category["id"]: str(category["name"]) for category in document["categories"]}
    shapes_by_image = defaultdict[object, list[Shape]](list)
    for annotation in document["annotations"]:
        match annotation.get("segmentation"):
            case {"counts": counts, "size": [height, width]}:
                runs = _decode_coco_counts(counts) if isinstance(counts, str) else counts
                draws = [partial(_draw_runs, np.array(runs), (0, 0, width, height), "F")]
            case [_, *_] as polygons:
                draws = [partial(_draw_polygon, _convert_points(points)) for points in polygons]
            case _:
                corner, extent = _convert_points(annotation["bbox"])
                draws = [partial(_draw_polygon, corner + _UNIT_SQUARE * extent)]
        label = names[annotation["category_id"]]
        shapes_by_image[annotation["image_id"]] += [Shape(label, draw) for draw in draws]
    for image in document["images"]:
        if shapes := shapes_by_image[image["id"]]:
            size = int(image["width"]), int(image["height"])
            yield Annotation(path, _convert_path(image["file_name"]), size, shapes)


def _decode_coco_counts(text: str) -> list[int]:
    """Each count is signed, in 5-bit groups, and from the fourth is relative to the second last."""
    counts, count, shift = list[int](), 0, 0
    for code in (ord(character) - 48 for character in text):
        count, shift = count | (code & 31) << shift, shift + 5
        if not code & 32:
            count -= (1 << shift) if code & 16 else 0
            counts.append(count + (counts[-2] if len(counts) > 2 else 0))
            count = shift = 0
    return counts


def _convert_path(text: str) -> PurePosixPath:
    return PurePosixPath(text.replace("\\", "/"))


def _convert_points(coordinates: Any) -> Array:
    return np.array(coordinates, float).reshape(-1, 2)


def _rotate_points(points: Array, degrees: float) -> Array:
    """Rotate clockwise about the origin, with y pointing down."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return points @ np.array([(cosine, sine), (-sine, cosine)])


def _flatten_points(points: Array, min_count: int) -> list[float]:
    if len(points) < min_count or not (np.abs(points) < _MAX_COORDINATE).all():
        raise ValueError(
            f"a shape needs at least {min_count} points, within ±{_MAX_COORDINATE:,.0f} pixels"
        )
    return list(map(float, points.flat))


def _draw_polygon(points: Array, canvas: Image.Image, value: int) -> None:
    ImageDraw.Draw(canvas).polygon(_flatten_points(points, 3), value)


def _draw_line(points: Array, canvas: Image.Image, value: int) -> None:
    ImageDraw.Draw(canvas).line(_flatten_points(points, 2), value, _LINE_WIDTH)


def _draw_embedded_png(encoded: str, corner: Array, canvas: Image.Image, value: int) -> None:
    image = formats.load_image(formats.open_image(io.BytesIO(base64.b64decode(encoded))))
    bitmap = Image.fromarray(np.asarray(image.convert("L")) > 0)
    canvas.paste(value, (int(corner[0]), int(corner[1])), bitmap)


def _draw_runs(
    runs: Array, box: tuple[int, int, int, int], order: Any, canvas: Image.Image, value: int
) -> None:
    """`runs` alternate between outside and inside, and fill `box` in the NumPy `order`."""
    left, top, width, height = box
    formats.validate_size(width, height)
    if runs.sum() != width * height or runs.min() < 0:
        raise ValueError(f"a run-length mask does not have {width}×{height} pixels")
    is_inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs.astype(np.intp))
    bitmap = Image.fromarray(is_inside.reshape((height, width), order=order))
    canvas.paste(value, (left, top), bitmap)


def _draw_brush(encoded: bytes, canvas: Image.Image, value: int) -> None:
    """Decode Label Studio's bit-packed run-length encoding of an RGBA image, and draw its alpha."""
    stream = io.StringIO(f"{int.from_bytes(encoded):0{8 * len(encoded)}b}")

    def read_integer(bit_count: int) -> int:
        if len(bits := stream.read(bit_count)) < bit_count:
            raise EOFError
        return int(bits, 2)

    sample_count, sample_bits = read_integer(32), read_integer(5) + 1
    if sample_count != 4 * canvas.width * canvas.height or sample_bits > 8:
        raise ValueError(f"a brush region is not {canvas.width}×{canvas.height} 8-bit RGBA pixels")
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    samples = bytearray()
    while len(samples) < sample_count:
        is_run, length = read_integer(1), read_integer(length_bits[read_integer(2)]) + 1
        if is_run:
            samples += bytes([read_integer(sample_bits)]) * length
        else:
            samples.extend(read_integer(sample_bits) for _ in range(length))
    alpha = np.frombuffer(samples, np.uint8)[3:sample_count:4].reshape(canvas.size[::-1])
    # The threshold is relative, since a brush may be translucent and has a soft edge.
    canvas.paste(value, (0, 0), Image.fromarray(alpha > alpha.max() // 2))
