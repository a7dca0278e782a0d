"""Segmentation accuracy and speed.

Each section writes the block `regions-SECTION`: "concepts" in docs/papers.md, and the others in
docs/maps.md.
"""

import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import veduta
from PIL import Image
from sklearn.neighbors import NearestCentroid
from veduta.images.loading import collect_results
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext
from veduta.segmentation.training import count_class_pixels

from benches import OUTPUT_DIRECTORY
from benches.common.datasets import (
    NATURAL_CLASSES,
    STANFORD_CLASSES,
    build_tiled_photo,
    load_split,
    load_stanford_pairs,
    locate_data,
)
from benches.common.doc_tables import format_percent, format_table, run_sections, write_block
from benches.common.models import compute_balanced_accuracy, train_cached_model
from benches.common.timing import measure_command, measure_median_seconds

CLASS_COUNT = len(STANFORD_CLASSES)
# Indices into STANFORD_CLASSES.
CLASS_GROUPS = {"Sky": [0], "Greenery": [1, 3], "Water": [4], "Building": [5]}
FOLD_COUNT = 5
TILE_SIZE = 400
MOSAIC_SEED_COUNT = 4
GEOTIFF_SIDE = 30_000


@cache
def load_stanford_folds() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each Stanford photo's path, mask path and fold index."""
    photos, masks = load_stanford_pairs()
    return photos, masks, np.random.default_rng(0).permutation(len(photos)) % FOLD_COUNT


@cache
def load_fold_model(fold: int) -> veduta.RegionModel:
    """Return a model trained without `fold`. Delete its cached file after changing the training."""
    if not (path := OUTPUT_DIRECTORY / f"regions-{fold}.veduta").exists():
        OUTPUT_DIRECTORY.mkdir(exist_ok=True)
        photos, masks, folds = load_stanford_folds()
        in_training = folds != fold
        veduta.train_regions(photos[in_training], masks[in_training], STANFORD_CLASSES).save(path)
    return veduta.load_regions(path)


@cache
def count_held_out_pixels() -> np.ndarray:
    """Return the true, predicted and correct pixel counts: (3, photos, classes)."""
    counts = []
    for path, mask_path, fold in zip(*load_stanford_folds(), strict=True):
        mask, predicted = np.asarray(Image.open(mask_path)), load_fold_model(fold).map(path).labels
        counts.append(count_class_pixels(mask, predicted, CLASS_COUNT))
    return np.stack(counts, axis=1)


def normalise_counts(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=1, keepdims=True)


def predict_area_fractions(model: veduta.RegionModel, paths: Iterable[Path]) -> np.ndarray:
    return np.array([list(region_map.shares.values()) for region_map in model.shares(paths)])


def format_fraction_errors(
    fractions: np.ndarray, true_counts: np.ndarray, groups: Iterable[list[int]]
) -> list[str]:
    """Return the mean absolute error of each class group's area fraction, in percentage points."""
    errors = fractions - normalise_counts(true_counts)
    return [format_percent(np.abs(errors[:, group].sum(axis=1))) for group in groups]


def measure_pixel_accuracy() -> str:
    true_counts, predicted_counts, correct_counts = count_held_out_pixels()
    groups = [*([index] for index in range(CLASS_COUNT)), CLASS_GROUPS["Greenery"]]
    coarse_fractions = np.vstack(
        [
            predict_area_fractions(load_fold_model(fold), [path])
            for path, _, fold in zip(*load_stanford_folds(), strict=True)
        ]
    )
    recalls = 100 * correct_counts.sum(axis=0) / true_counts.sum(axis=0)
    errors = format_fraction_errors(normalise_counts(predicted_counts), true_counts, groups)
    coarse_errors = format_fraction_errors(coarse_fractions, true_counts, groups)
    rows = [
        ["Pixel recall, %", *(f"{recall:.0f}" for recall in recalls), ""],
        ["Mean error of an area fraction, points", *errors],
        ["The same with `--shares-only`", *coarse_errors],
    ]
    accuracy = format_percent(correct_counts.sum() / true_counts.sum())
    table = format_table(["", *STANFORD_CLASSES, "tree + grass"], rows)
    return f"**{accuracy}%** of the labelled pixels are classified correctly.\n\n{table}"


def measure_ood_detection() -> str:
    houses, intel = load_split("houses", "test"), load_split("intel", "test")
    rows = []
    for title, test_set in {
        "houses: rooms": houses.select_rows(houses.labels != "frontal"),
        "rsscn7: aerial": load_split("rsscn7", "test"),
        "eurosat: satellite": load_split("eurosat", "test"),
        "houses: fronts": houses.select_classes(["frontal"]),
        "scene8: outdoors": load_split("scene8", "test"),
        "intel: outdoors": intel,
    }.items():
        region_maps = veduta.load_regions().shares(test_set.photos)
        ood_rate = np.mean([region_map.unfamiliar for region_map in region_maps])
        rows.append([title, f"{100 * ood_rate:.0f}"])
    matches = veduta.SceneIndex.build(intel.photos).search(k=20, concepts={"water": 0})
    sea_count = sum(intel.labels[match.row] == "sea" for match in matches)
    return (
        f"{format_table(['Test photos', 'Flagged as unfamiliar, %'], rows)}\n\n"
        f"Of intel's 20 test photos with most water, {sea_count} are labelled as sea."
    )


def measure_latency() -> str:
    """Return the milliseconds per photo on one thread, including decoding."""
    region_model, scene_model = veduta.load_regions(), train_cached_model("scene8", "default")

    def measure_photos(paths: Sequence[Path], map_path: Path) -> list[str]:
        durations = measure_median_seconds(
            lambda: list(region_model.shares(paths, n_jobs=1)),
            lambda: scene_model.predict(paths, n_jobs=1),
            lambda: [region_model.map(path) for path in paths],
            lambda: [region_model.map(path).save(map_path) for path in paths],
            budget_seconds=5,
        )
        return [f"{1e3 * seconds / len(paths):.3g}" for seconds in durations]

    samples = {
        "320×240": load_stanford_pairs()[0][:64],
        "770×510": load_split("houses", "test").photos[:64],
        "4000×2250": veduta.find_photos(locate_data("drone"))[:4],
    }
    with tempfile.TemporaryDirectory() as work_directory:
        map_path = Path(work_directory, "map")
        rows = [[title, *measure_photos(paths, map_path)] for title, paths in samples.items()]
    header = "JPEGs", "Area fractions", "`default` classifying", "Full-size map", "And its PNG"
    return format_table(header, rows)


def build_mosaic(
    block_side: int, seed: int, classes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and class indices of a random crop from 12×12 tiles of rsscn7.

    Each block of `block_side`×`block_side` tiles has one random class.
    """
    rng, tiles = np.random.default_rng(seed), load_split("rsscn7", "test")
    block_labels = rng.integers(len(classes), size=(12 // block_side,) * 2)
    tile_labels = block_labels.repeat(block_side, 0).repeat(block_side, 1)
    unused_paths = [list(rng.permutation(tiles.select_classes([name]).photos)) for name in classes]
    pixels = np.vstack(
        [
            np.hstack([veduta.read_image(unused_paths[label].pop()) for label in row])
            for row in tile_labels
        ]
    )
    pixel_labels = tile_labels.astype(np.uint8).repeat(TILE_SIZE, 0).repeat(TILE_SIZE, 1)
    top, left = rng.integers(20, 80, 2) + 100 * rng.integers(4, size=2)
    crop = np.s_[top : top + 11 * TILE_SIZE, left : left + 11 * TILE_SIZE]
    return pixels[crop], pixel_labels[crop]


def format_range(values: Sequence[float]) -> str:
    return f"{np.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def measure_mosaics() -> str:
    model, rows = train_cached_model("rsscn7", "default"), []
    for block_side, title in (1, "Every tile of a random class"), (3, "Squares of 3×3 tiles"):
        for quick in False, True:
            accuracies, max_errors = [], []
            for seed in range(MOSAIC_SEED_COUNT):
                pixels, true_labels = build_mosaic(block_side, seed, model.classes)
                region_map = veduta.map_mosaic(pixels, model, TILE_SIZE, quick=quick)
                true_counts = np.bincount(true_labels.ravel(), minlength=len(model.classes))
                errors = list(region_map.shares.values()) - true_counts / true_labels.size
                accuracies.append(100 * (region_map.labels == true_labels).mean())
                max_errors.append(100 * np.abs(errors).max())
            suffix = ", `--quick`" if quick else ""
            rows.append([title + suffix, format_range(accuracies), format_range(max_errors)])
            print(rows[-1], flush=True)
    header = "Mosaic", "Pixel accuracy, %", "Maximum error of an area fraction, points"
    return format_table(header, rows)


def write_geotiff(path: Path, side: int) -> None:
    """Write a diamond of real pixels, with no-data corners, in strips to keep memory low."""
    import rasterio

    transform = rasterio.Affine(0.25, 0, 500_000, 0, -0.25, 4_200_000)
    strip = build_tiled_photo(side, 512).transpose(2, 0, 1).clip(1)
    with (
        rasterio.Env(GDAL_CACHEMAX=1 << 26),
        rasterio.open(
            path, "w", "GTiff", side, side, 3, "EPSG:32633", transform, "uint8", 0, tiled=True
        ) as raster,
    ):
        for top in range(0, side, 512):
            bottom = min(side, top + 512)
            y_distances = np.abs(np.arange(top, bottom) - side // 2)[:, None]
            is_valid = np.abs(np.arange(side) - side // 2) < 0.7 * side - y_distances
            raster.write(strip[:, : bottom - top] * is_valid, window=((top, bottom), (0, side)))


def measure_large_geotiff() -> str:
    """Needs Unix. A child's peak memory starts from its parent's, so this section runs first."""
    import rasterio

    with tempfile.TemporaryDirectory() as work_directory:
        model_path, input_path, output_directory = (
            Path(work_directory, name) for name in ("model", "mosaic.tif", "out")
        )
        measure_command("train", locate_data("rsscn7/train"), "-o", model_path)
        write_geotiff(input_path, GEOTIFF_SIDE)
        options = "-o", output_directory, "--model", model_path, "--tile", TILE_SIZE
        result = measure_command("map", input_path, *options)
        with (
            rasterio.open(input_path) as source,
            rasterio.open(output_directory / input_path.name) as output,
        ):
            for attribute in "crs", "transform", "shape":
                assert getattr(source, attribute) == getattr(output, attribute)
    return (
        f"A GeoTIFF of {GEOTIFF_SIDE:,}×{GEOTIFF_SIDE:,} pixels, a fifth of them no-data, takes "
        f"{result.seconds / 60:.1f} minutes on two cores at `--tile {TILE_SIZE}`, "
        f"and {result.peak_megabytes:,.0f} MB."
    )


def predict_with_discovered_concepts() -> np.ndarray:
    """Return the area fractions of fold 0, from concepts discovered on the other folds.

    Each concept is assigned to the annotated class that it overlaps most in those folds.
    """
    photos, masks, folds = load_stanford_folds()
    concept_model = veduta.discover_concepts(photos[folds > 0])
    extractor, concept_count = concept_model.extractor, len(concept_model.names)
    source = PhotoSource.from_collection(photos)
    results = extractor.loader.map_batches(extractor.label_sectors, source, ExecutionContext())
    overlaps, held_out_fractions = np.zeros((concept_count, 256)), []
    for sectors, mask_path, fold in zip(collect_results(results), masks, folds, strict=True):
        if fold == 0:
            held_out_fractions.append(sectors.compute_area_fractions(concept_count))
        else:
            mask = np.asarray(Image.open(mask_path).resize((64, 64), Image.Resampling.NEAREST))
            scale = 64 // len(sectors.labels)
            np.add.at(overlaps, (sectors.labels.repeat(scale, 0).repeat(scale, 1), mask), 1)
    assignment = np.eye(CLASS_COUNT)[overlaps[:, :CLASS_COUNT].argmax(axis=1)]
    return np.array(held_out_fractions) @ assignment


def measure_concept_supervision() -> str:
    """Compare discovered with supervised concepts: area fractions on Stanford's fold 0, and
    nearest-centroid accuracy on scene8's natural classes.
    """
    *_, folds = load_stanford_folds()
    true_counts, predicted_counts, _ = count_held_out_pixels()[:, folds == 0]
    train_set, test_set = (
        load_split("scene8", name).select_classes(NATURAL_CLASSES) for name in ("train", "test")
    )
    train_fractions, test_fractions = (
        predict_area_fractions(veduta.load_regions(), photos) for photos, _ in (train_set, test_set)
    )
    results = {
        "Discovered, each named as well as it can be": (
            predict_with_discovered_concepts(),
            veduta.SceneClassifier("perina2010").fit(*train_set).predict(test_set.photos),
        ),
        "Learnt from people's masks": (
            normalise_counts(predicted_counts),
            NearestCentroid().fit(train_fractions, train_set.labels).predict(test_fractions),
        ),
    }
    rows = [
        [
            title,
            *format_fraction_errors(fractions, true_counts, CLASS_GROUPS.values()),
            format_percent(compute_balanced_accuracy(test_set.labels, predicted)),
        ]
        for title, (fractions, predicted) in results.items()
    ]
    return format_table(["Concepts", *CLASS_GROUPS, "Natural four, %"], rows)


SECTIONS = {
    "geotiff": measure_large_geotiff,
    "accuracy": measure_pixel_accuracy,
    "strangers": measure_ood_detection,
    "speed": measure_latency,
    "mosaics": measure_mosaics,
    "concepts": measure_concept_supervision,
}

if __name__ == "__main__":
    for name, text in run_sections(__doc__, SECTIONS):
        write_block("papers.md" if name == "concepts" else "maps.md", f"regions-{name}", text)
