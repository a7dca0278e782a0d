"""Random scenes in three classes, with optional watermarks."""

import io
from functools import partial

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont

CLASSES = ("bog", "fen", "moor")
PHOTOS_PER_CLASS = 12
PHOTO_COUNT = len(CLASSES) * PHOTOS_PER_CLASS


def generate_scene(rng, size=(320, 240)):
    """Return noise at several scales, under a bright sky of random height."""
    layers = [
        np.asarray(Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(size))
        for n in (3, 9, 40)
    ]
    pixels = np.mean(layers, axis=0).astype(np.uint8)
    pixels[: int(rng.uniform(0.1, 0.5) * size[1])] = 170, 200, 240
    return Image.fromarray(pixels)


def generate_scenes(watermark=None, marked_rows=range(PHOTOS_PER_CLASS), count=PHOTO_COUNT):
    """Return `count` images in class order, with `WATERMARKS[watermark]` on `marked_rows`."""
    rng, sizes = np.random.default_rng(0), [(320, 240), (400, 300), (360, 240)]
    images = [generate_scene(rng, sizes[row % 3]) for row in range(count)]
    for row in marked_rows if watermark else ():
        WATERMARKS[watermark](images[row], rng)
    return images


def encode_image(image, file_format="JPEG", camera=None, **options):
    """Return the file of `image`. `camera` is its EXIF (make, model)."""
    file, exif = io.BytesIO(), Image.Exif()
    if camera:
        exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = camera
    image.save(file, file_format, exif=exif.tobytes() if camera else b"", **options)
    return file.getvalue()


def _draw_date(colour, relative_height, image, rng):
    text = f"{rng.integers(1990, 2030)}-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}"
    position = 0.97 * image.width, 0.96 * image.height
    font = ImageFont.load_default(1.4 * relative_height * image.height)
    ImageDraw.Draw(image).text(position, text, colour, font=font, anchor="rs")


def _draw_bar(image, rng):
    ImageDraw.Draw(image).rectangle((0, 0.93 * image.height, *image.size), "black")
    _draw_date("white", 0.02, image, rng)


def _draw_logo(image, rng):
    box = np.array([0.04, 0.8, 0.16, 0.95]) * np.tile(image.size, 2)
    ImageDraw.Draw(image, "RGBA").ellipse(box.tolist(), (255, 255, 255, 130))


def _draw_border(image, rng):
    ImageDraw.Draw(image).rectangle((0, 0, *image.size), outline="white", width=image.height // 30)


WATERMARKS = {
    "small orange date": partial(_draw_date, "orange", 0.025),
    "green date": partial(_draw_date, "lime", 0.04),
    "black date": partial(_draw_date, "black", 0.04),
    "large white date": partial(_draw_date, "white", 0.08),
    "bar": _draw_bar,
    "logo": _draw_logo,
    "border": _draw_border,
}
