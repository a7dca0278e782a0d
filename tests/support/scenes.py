"""Generated scenes with bursts of shots, and photos of the scene8 data set."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

NATURAL_CLASSES = ("coast", "highway", "mountain", "open_country")


def generate_clouds(rng, side=128):
    """Return a random grey image with detail at every scale."""
    layers = (gaussian_filter(rng.normal(size=(side, side)), blur) * blur for blur in (1, 3, 9))
    return (128 + 70 * sum(layers)).clip(0, 255).astype(np.uint8)


def generate_shot(pixels, rng):
    """Return `pixels` slightly rotated, shifted and darkened, as in one frame of a burst."""
    image = Image.fromarray(pixels).rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BILINEAR)
    corner = rng.integers(2, 9, 2)
    crop = image.crop(np.r_[corner, corner + len(pixels) - 10].tolist())
    return np.asarray(crop) * np.float32(rng.uniform(0.8, 1) / 255)


def list_class_photos(directory, classes, photos_per_class):
    """Return the paths and labels of the first photos in each class directory."""
    paths = [
        path for name in classes for path in sorted((directory / name).iterdir())[:photos_per_class]
    ]
    return paths, np.array([path.parent.name for path in paths])
