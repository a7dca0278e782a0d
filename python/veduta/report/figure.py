"""An explanation as one image: the photo with its patches, the evidence map, and the crops."""

from contextlib import suppress
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from veduta.files.atomic import open_atomic
from veduta.files.permissions import restrict_access
from veduta.model.explanation import Explanation, Patch
from veduta.report import thumbnails
from veduta.report.explanation import select_strongest_patches
from veduta.report.rendering import StrPath, format_percentage, format_signed

# Lengths are in pixels.
_PANEL_SIDE = 520
_MARGIN = 20
_HEADER_HEIGHT = 64
_CAPTION_HEIGHT = 34
_CROP_SIDE = 118
_CROPS_PER_ROW = 8
_WIDTH = 2 * _PANEL_SIDE + 3 * _MARGIN
_BACKGROUND_COLOUR = "#fbfaf7"
_TEXT_COLOUR = "#1f2328"
_MUTED_COLOUR = "#5d646d"
# Pillow's default font has no accented letters.
_FONT_FILES = ("DejaVuSans.ttf", "arial.ttf", "Helvetica.ttc")


def draw_figure(why: Explanation) -> Image.Image:
    """Draw an explanation as one image: the prediction, the evidence map and the strongest patches.

    Parameters
    ----------
    why : Explanation
        From `SceneModel.explain`.

    Returns
    -------
    PIL.Image.Image
        In RGB, 1,100 pixels wide. `Explanation.save_png` writes the same image.

    Examples
    --------
    >>> figure = veduta.draw_figure(model.explain(photos[0]))
    >>> figure.mode, figure.width
    ('RGB', 1100)
    >>> figure.save("evidence.jpg", quality=85)
    """
    large_photo = thumbnails.load_explained_photo(why, 2 * _PANEL_SIDE).convert("RGB")
    photo = large_photo.resize(
        thumbnails.scale_size(why.size, _PANEL_SIDE), Image.Resampling.LANCZOS
    )
    patches = select_strongest_patches(why)
    crop_top = _HEADER_HEIGHT + photo.height + _CAPTION_HEIGHT + 8
    height = crop_top + (_CROP_SIDE + _CAPTION_HEIGHT + 22 if patches else 0)
    figure = Image.new("RGB", (_WIDTH, height), _BACKGROUND_COLOUR)
    canvas = ImageDraw.Draw(figure)

    def draw_text(x: float, y: float, text: str, size: int, colour: str = _MUTED_COLOUR) -> None:
        canvas.text((x, y), text, colour, _load_font(size), anchor="ls")

    title = _truncate_text(str(why.prediction), 28, _PANEL_SIDE)
    draw_text(_MARGIN, 44, title, 28, _TEXT_COLOUR)
    confidence = f"{format_percentage(why.confidence)} confident{', unsure' if why.unsure else ''}"
    subtitle = _truncate_text(f"{confidence}; runner-up: {why.runner_up}", 17, _PANEL_SIDE)
    draw_text(_MARGIN + 16 + _load_font(28).getlength(title), 44, subtitle, 17)

    right_panel_x, inset = _PANEL_SIDE + 2 * _MARGIN, (_PANEL_SIDE - photo.width) // 2
    figure.paste(_draw_patch_boxes(photo, patches, why.size), (_MARGIN + inset, _HEADER_HEIGHT))
    figure.paste(_blend_evidence(photo, why), (right_panel_x + inset, _HEADER_HEIGHT))
    caption = "The patches that counted most" if patches else "The photo"
    subject = f"{why.label}" + ("" if why.versus is None else f" over {why.versus}")
    legend = _truncate_text(f"Orange speaks for {subject}, blue against", 15, _PANEL_SIDE)
    draw_text(_MARGIN, crop_top - 18, caption, 15)
    draw_text(right_panel_x, crop_top - 18, legend, 15)

    stride = (_WIDTH - 2 * _MARGIN - _CROP_SIDE) / (_CROPS_PER_ROW - 1)
    for index, patch in enumerate(patches):
        x, bottom = _MARGIN + round(index * stride), crop_top + _CROP_SIDE
        box = [edge / length for edge, length in zip(patch.box, why.size * 2, strict=True)]
        figure.paste(thumbnails.crop_square(large_photo, box, _CROP_SIDE), (x, crop_top))
        _draw_numbered_box(canvas, (x, crop_top, x + _CROP_SIDE, bottom), index + 1, patch)
        draw_text(x, bottom + 20, format_signed(patch.evidence, 3), 14, _TEXT_COLOUR)
        draw_text(x, bottom + 39, _truncate_text(f"like {patch.label}", 13, _CROP_SIDE + 8), 13)
    return figure


def save_figure(explanation: Explanation, path: StrPath) -> None:
    """Write `draw_figure(explanation)` to `path` as a PNG, atomically."""
    with restrict_access([explanation.photo]), open_atomic(path) as file:
        draw_figure(explanation).save(file, "PNG")


def _draw_patch_boxes(
    photo: Image.Image, patches: list[Patch], original_size: tuple[int, int]
) -> Image.Image:
    annotated, scale = photo.copy(), (photo.width - 1) / original_size[0]
    canvas = ImageDraw.Draw(annotated)
    for number, patch in reversed(list(enumerate(patches, 1))):
        _draw_numbered_box(canvas, tuple(edge * scale for edge in patch.box), number, patch)
    return annotated


def _blend_evidence(photo: Image.Image, explanation: Explanation) -> Image.Image:
    """Return the evidence map over `photo` in pale grey, so that all colour is evidence."""
    grey = photo.convert("L").point(lambda value: 70 + value * 0.72).convert("RGBA")
    overlay = thumbnails.draw_evidence_overlay(explanation).convert("RGBA")
    return Image.alpha_composite(grey, overlay.resize(photo.size, Image.Resampling.BICUBIC))


def _draw_numbered_box(
    canvas: ImageDraw.ImageDraw, box: tuple[float, ...], number: int, patch: Patch
) -> None:
    colour = thumbnails.get_sign_colour(patch.evidence)
    canvas.rectangle(box, outline=colour, width=3)
    canvas.rectangle((box[0], box[1], box[0] + 20, box[1] + 20), colour)
    canvas.text((box[0] + 11, box[1] + 11), str(number), "white", _load_font(14), anchor="mm")


def _truncate_text(text: str, font_size: int, max_width: int) -> str:
    """Return `text` as one line of at most `max_width` pixels, with an ellipsis if it was cut."""
    text = " ".join(text.encode("utf-8", "replace").decode().split())[:200]
    while _load_font(font_size).getlength(text) > max_width:
        text = text[:-4] + "..."
    return text


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for file_name in _FONT_FILES:
        with suppress(OSError):
            return ImageFont.truetype(file_name, size)
    return ImageFont.load_default(size)
