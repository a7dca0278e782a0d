"""The file suffixes and signatures (magic bytes) that identify photos."""

from importlib import import_module

from PIL import Image

SIGNATURE_LENGTH = 32
JPEG_SIGNATURE = b"\xff\xd8\xff"
RAW_SUFFIXES = frozenset({
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf",
    ".raw", ".rw2", ".srw", ".x3f",
})  # fmt: skip
# Unsupported formats are included, so that such a photo gets an error row.
PHOTO_SUFFIXES = RAW_SUFFIXES | {
    ".avif", ".bmp", ".exr", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".jxl", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".psd", ".tga",
    ".tif", ".tiff", ".webp",
}  # fmt: skip

# Pillow's format name and plugin prefix for each supported format, the most common first.
_PILLOW_PLUGINS = {
    "JPEG": "Jpeg", "PNG": "Png", "TIFF": "Tiff", "WEBP": "WebP", "BMP": "Bmp", "GIF": "Gif",
    "JPEG2000": "Jpeg2K", "PPM": "Ppm", "AVIF": "Avif",
}  # fmt: skip
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


def detect_format(signature: bytes) -> str | None:
    """Return the format of a file that starts with `signature`, or None if it is unsupported."""
    if signature[4:8] == b"ftyp" and any(brand in signature for brand in _HEIC_BRANDS):
        return "HEIC"
    for format_name, plugin in _PILLOW_PLUGINS.items():
        import_module(f"PIL.{plugin}ImagePlugin")
        _, accepts_signature = Image.OPEN[format_name]
        if accepts_signature and accepts_signature(signature):
            return format_name
    return None
