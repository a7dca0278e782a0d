"""Small generated photos whose classes and concepts are known."""

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ("cross", "ring", "triangle")
COLOURS = {"sky": (90, 150, 230), "grass": (50, 140, 40), "sand": (220, 190, 120)}
LAYOUTS = {"beach": ("sky", "sand"), "meadow": ("sky", "grass"), "dunes": ("grass", "sand")}


def draw_shape(shape, rng, side=128):
    """Return a photo of `shape` on faint noise, and the shape's box in fractions of the photo."""
    image = Image.fromarray(rng.normal(90, 4, (side, side)).astype(np.uint8))
    size = side // 5
    left, top = rng.integers(side // 8, side - size - side // 8, 2).tolist()
    right, bottom, middle = left + size, top + size, left + size // 2
    draw = ImageDraw.Draw(image)
    if shape == "ring":
        draw.ellipse((left, top, right, bottom), outline=240, width=3)
    elif shape == "triangle":
        draw.polygon([(left, bottom), (right, bottom), (middle, top)], fill=240)
    else:
        draw.line((middle, top, middle, bottom), fill=240, width=3)
        draw.line((left, top + size // 2, right, top + size // 2), fill=240, width=3)
    return np.asarray(image), np.array([left, top, right, bottom]) / side


def generate_shape_photos(count_per_class, seed, side=128):
    """Return `(photos, labels, boxes)` for all `SHAPES`."""
    rng, labels = np.random.default_rng(seed), np.repeat(SHAPES, count_per_class)
    photos, boxes = zip(*(draw_shape(shape, rng, side) for shape in labels), strict=True)
    return list(photos), labels, np.array(boxes)


def generate_landscape(materials, rng, side=64):
    """Return a photo with one horizontal band of noisy colour per name in `materials`."""
    colours = np.repeat([COLOURS[name] for name in materials], side // len(materials), axis=0)
    return rng.normal(colours[:, None], 8, (side, side, 3)).clip(0, 255).astype(np.uint8)


def generate_landscapes(count_per_class, seed):
    """Return `(photos, labels)` for all `LAYOUTS`."""
    rng, labels = np.random.default_rng(seed), np.repeat(list(LAYOUTS), count_per_class)
    return [generate_landscape(LAYOUTS[label], rng) for label in labels], labels
