"""Synthetic landscapes with masks, and a synthetic mosaic, for segmentation tests."""

import numpy as np
from PIL import Image

MOSAIC_Y, MOSAIC_X = np.mgrid[:390, :610]
# Horizontal stripes (class 0 of `stripes_model`) left of a slanted line, vertical ones right of it.
MOSAIC_LABELS = np.where(MOSAIC_X < 230 + MOSAIC_Y / 3, 0, 2)
_WAVES = np.where(MOSAIC_LABELS, np.sin(MOSAIC_X / 2.5), np.sin(MOSAIC_Y / 2.5))
_NOISE = np.random.default_rng(0).normal(0, 20, MOSAIC_Y.shape)
MOSAIC_PIXELS = (128 + 60 * _WAVES + _NOISE).clip(1, 255).astype(np.uint8)
# The top-left corner has no data.
MOSAIC_VALID_MASK = MOSAIC_X + MOSAIC_Y > 260
MOSAIC_CRS = "EPSG:32633"
MOSAIC_TRANSFORM = (0.5, 0.1, 4e5, 0.1, -0.5, 5e6)


def write_geotiff(path, bands, **options):
    """Write `bands`, shape (count, height, width), with the mosaic's georeferencing by default."""
    import rasterio

    bands = np.array(bands)
    if "gcps" not in options:
        options |= {"crs": MOSAIC_CRS, "transform": rasterio.Affine(*MOSAIC_TRANSFORM)}
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options
    ) as dataset:
        dataset.write(bands)
    return path


def generate_landscape(seed, size=(128, 96)):
    """Return pixels and a mask: smooth blue (0) above a wavy horizon, textured green (1) below."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(size[::-1]) / size[1]
    mask = y > rng.uniform(0.3, 0.7) + 0.12 * np.sin(rng.uniform(3, 9) * x + seed)
    coarse_noise = Image.fromarray(rng.normal(0, 14, (9, 12)).astype("f")).resize(size)
    fine_noise = Image.fromarray(rng.normal(0, 22, (96, 128)).astype("f")).resize(size)
    noise = (fine_noise * mask + coarse_noise)[..., None]
    pixels = np.where(mask[..., None], (60, 130, 50), (120, 170, 230)) + noise
    return pixels.clip(0, 255).astype(np.uint8), mask.astype(np.uint8)


def write_landscapes(directory):
    """Write ten landscapes to `photos/`, and to `masks/` masks that label every third column."""
    for name in "photos", "masks":
        (directory / name).mkdir()
    for index in range(10):
        pixels, mask = generate_landscape(index)
        mask[:, np.arange(128) % 3 > 0] = 255
        Image.fromarray(pixels).save(directory / "photos" / f"{index}.jpg", quality=90)
        Image.fromarray(mask).save(directory / "masks" / f"{index}.png")
    return directory
