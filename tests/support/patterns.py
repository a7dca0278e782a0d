"""Small generated pattern photos, and classifiers fitted to them."""

from functools import cache

import numpy as np
import veduta

PATTERN_CLASSES = ("bars", "dots", "rings")
TINTS = {"bars": (1, 0.8, 0.6), "dots": (0.6, 1, 0.7), "rings": (0.6, 0.7, 1)}


def generate_pattern(kind, rng, shape=None):
    """Return a noisy RGB photo of the pattern `kind` on a vertical gradient."""
    y, x = np.indices(shape or rng.integers(90, 150, 2))
    period, phase = rng.uniform(2, 3.5), rng.uniform(0, 6)
    pattern = {
        "bars": np.sin(x / period + phase),
        "dots": np.sin(x / period + phase) * np.sin(y / period),
        "rings": np.sin(np.hypot(x - 60, y - 50) / period + phase),
    }[kind]
    grey = 70 + 90 * y / y.shape[0] + 50 * pattern + rng.normal(0, 10, y.shape)
    return (grey[:, :, None] * TINTS[kind]).clip(0, 255).astype(np.uint8)


def generate_patterns(count_per_class, seed=0, kinds=PATTERN_CLASSES):
    rng = np.random.default_rng(seed)
    labels = [kind for _ in range(count_per_class) for kind in kinds]
    return [generate_pattern(kind, rng) for kind in labels], labels


@cache
def get_fitted_classifier(preset="default"):
    return veduta.SceneClassifier(preset).fit(*generate_patterns(14))
