"""Conversion of palettes, transparency and ICC profiles to 8-bit grey or sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

from veduta.runtime.arrays import UInt8Array

_GREY_MODES = ("1", "L", "LA", "La")


def to_pillow_image(pixels: UInt8Array) -> Image.Image:
    """Convert `pixels`, (H, W, 1 to 4), to an image in mode L, LA, RGB or RGBA."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def to_pixel_array(image: Image.Image, grey: bool = False) -> UInt8Array:
    """Convert an `image` in mode L or RGB to (H, W, channels), or to its luma if `grey`."""
    if grey and image.mode != "L":
        image = image.convert("L")
    width, height = image.size
    return np.ndarray((height, width, len(image.mode)), np.uint8, image.tobytes())


def convert_to_srgb(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return an 8-bit `image` in mode L or RGB in sRGB, composited over white, and its alpha."""
    profile, alpha = image.info.get("icc_profile"), None
    code_points = None if profile else image.info.get("nclx_profile")
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in _GREY_MODES else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
    if transform := build_srgb_transform(profile, image.mode):
        image = transform(image)
    elif image.mode == "CMYK":
        image = image.convert("RGB")
    elif code_points:
        from veduta.images.nclx import build_srgb_filter

        primaries = code_points["color_primaries"]
        if table := build_srgb_filter(primaries, code_points["transfer_characteristics"]):
            image = image.convert("RGB").filter(table).convert(image.mode)
    return _composite_over_white(image, alpha), alpha


def convert_array_to_srgb(
    pixels: UInt8Array, profile: bytes | None, alpha: UInt8Array | None, is_premultiplied: bool
) -> UInt8Array:
    """`convert_to_srgb` for grey, RGB or CMYK `pixels`, (H, W, 1, 3 or 4), and `alpha`, (H, W)."""
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[pixels.shape[2]]
    if alpha is not None and alpha.min() == 255:
        alpha = None
    if mode != "CMYK" and alpha is None and not build_srgb_transform(profile, mode):
        return np.ascontiguousarray(pixels)
    if is_premultiplied and alpha is not None:
        divisor = np.maximum(alpha, 1)[..., None]
        pixels = (pixels * np.uint16(255) // divisor).clip(max=255).astype(np.uint8)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.info["icc_profile"] = profile
    alpha_image = None if alpha is None else Image.fromarray(alpha)
    return to_pixel_array(_composite_over_white(convert_to_srgb(image)[0], alpha_image))


def _composite_over_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is None:
        return image
    return Image.composite(image, Image.new(image.mode, image.size, "white"), alpha)


@lru_cache(maxsize=16)
def build_srgb_transform(
    profile: bytes | None, mode: str
) -> Callable[[Image.Image], Image.Image] | None:
    """Return the transform from the ICC `profile` to sRGB, or None if the profile is sRGB.

    As in image viewers, a profile that is invalid or does not match `mode` is ignored.
    """
    if not profile:
        return None
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "L":
        ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
        tone_curve = list(transform.apply(ramp).convert("L").tobytes())
        return lambda image: image.point(tone_curve)
    if mode == "RGB":
        test_chart = (np.indices((16, 16, 16)).T.reshape(64, 64, 3) * 17).astype(np.uint8)
        difference = np.asarray(transform.apply(Image.fromarray(test_chart)), np.int16) - test_chart
        if np.abs(difference).mean() < 0.5:
            return None
    return transform.apply
