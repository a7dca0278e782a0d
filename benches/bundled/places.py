"""Train the bundled scene model on miniplaces, and evaluate it for docs/benchmarks.md."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import veduta
from PIL import Image, ImageEnhance, ImageFilter
from veduta.encoders.fisher import COARSE_SIFT, COLOUR_GRADIENTS, COLOURS, HOG, RIDGES
from veduta.model.scene import BUNDLED_MODEL_PATH

from benches.common.datasets import Dataset, load_split
from benches.common.doc_tables import build_parser, format_percent, format_table, write_block
from benches.common.models import classify_photos, train_model

# Each of the model's classes, and the miniplaces classes that it merges.
SOURCE_CLASSES = {
    "bathroom": "bathroom",
    "bedroom": "bedroom",
    "kitchen": "kitchen",
    "living room": "living_room",
    "office": "office",
    "restaurant": "restaurant bar coffee_shop food_court",
    "shop": "supermarket bookstore candy_store clothing_store",
    "corridor": "corridor",
    "theatre": "auditorium stage_indoor",
    "road": "highway",
    "car park": "parking_lot",
    "house": "chalet driveway",
    "historic building": "abbey church_outdoor monastery_outdoor palace temple_east_asia",
    "skyscraper": "skyscraper",
    "harbour": "harbor",
    "sports ground": "baseball_field stadium_football track_outdoor",
    "swimming pool": "swimming_pool_outdoor",
    "field": "corn_field",
    "forest": "bamboo_forest rainforest swamp",
    "coast": "coast",
    "mountain": "mountain",
    "desert": "desert_sand",
}
# Out-of-distribution miniplaces classes, which the model should flag as unsure.
OOD_CLASSES = """airport_terminal amphitheater amusement_park aquarium art_gallery assembly_line
boat_deck bowling_alley boxing_ring bus_interior campsite cemetery cockpit construction_site dam
fountain gas_station ice_skating_rink_outdoor laundromat locker_room martial_arts_gym
museum_indoor phone_booth playground railroad_track slum staircase subway_station_platform trench"""
PHOTOS_PER_CLASS = 850
# For other datasets: the model's class that corresponds to each of their labels.
LABEL_MAPPINGS = {
    "houses": {"bathroom": "bathroom", "bedroom": "bedroom", "kitchen": "kitchen"},
    "intel": {"forest": "forest", "sea": "coast", "mountain": "mountain"},
    "scene8": {"coast": "coast", "forest": "forest", "mountain": "mountain", "highway": "road"},
}


def build_preset() -> veduta.Preset:
    """Return most of `default`, one pyramid level lower, because miniplaces is 128×128 pixels.

    Augmented copies have full weight, because this model must generalise to any photo source.
    """
    default = veduta.PRESETS["default"]

    def build_part(settings, weight: float, **overrides: object) -> veduta.Part:
        cells = replace(settings.cells, levels=tuple(level - 1 for level in settings.cells.levels))
        return veduta.Part(replace(settings, cells=cells, **overrides), weight)

    *_, patches, concepts = default.parts
    concept_cells = replace(concepts.settings.cells, texture_levels=(0,))
    # The large training set supports more Gaussians than `default` has.
    parts = (
        build_part(COARSE_SIFT, 0.9, n_components=64),
        build_part(HOG, 0.65),
        build_part(RIDGES, 0.5, n_components=48),
        build_part(COLOURS, 1.0),
        build_part(COLOUR_GRADIENTS, 0.8, n_components=48),
        build_part(patches.settings, patches.weight),
        replace(concepts, settings=replace(concepts.settings, cells=concept_cells)),
    )
    return replace(
        default,
        name="places",
        parts=parts,
        preprocessing=replace(default.preprocessing, area=128 * 128, levels=2, draft=False),
        penalty=0.2,
        n_augmented=1500,
        augmented_weight=1.0,
        n_rotated=0,
    )


def sample_photos(class_names: str, max_count: int, split_name: str) -> list[Path]:
    """Return random miniplaces photos of the whitespace-separated `class_names`."""
    pool = load_split("miniplaces", split_name).select_classes(class_names.split())
    return pool.shuffle_rows().photos[:max_count]


def sample_merged_classes(photos_per_class: int, split_name: str) -> Dataset:
    paths, labels = [], []
    for label, class_names in SOURCE_CLASSES.items():
        class_paths = sample_photos(class_names, photos_per_class, split_name)
        paths += class_paths
        labels += [label] * len(class_paths)
    return Dataset(paths, np.array(labels))


def augment_photo(path: Path, seed: int) -> np.ndarray:
    """Randomise sharpness, saturation and contrast, which are unusually low in miniplaces."""
    rng = np.random.default_rng(seed)
    image = Image.open(path).convert("RGB")
    image = image.filter(ImageFilter.UnsharpMask(0.8, int(rng.uniform(0, 200)), 0))
    for enhancer in ImageEnhance.Color, ImageEnhance.Contrast:
        image = enhancer(image).enhance(rng.uniform(0.85, 1.25))
    return np.asarray(image)


def train_places_model() -> veduta.SceneModel:
    paths, labels = sample_merged_classes(PHOTOS_PER_CLASS, "spare")
    photos = [augment_photo(path, seed) for seed, path in enumerate(paths)]
    return train_model(Dataset(photos, labels), preset=build_preset())


def evaluate_model(model: veduta.SceneModel) -> str:
    def evaluate_photos(title: str, paths: list[Path], labels=None) -> list[str]:
        predicted, is_confident, _ = classify_photos(model, paths)
        accuracy_cells = "", ""
        if labels is not None:
            is_correct = predicted == labels
            accuracy_cells = format_percent(is_correct), format_percent(is_correct[is_confident])
        return [title, f"{len(paths):,}", format_percent(is_confident), *accuracy_cells]

    rows, all_paths, all_labels = [], [], []
    for dataset_name, mapping in LABEL_MAPPINGS.items():
        paths, source_labels = load_split(dataset_name, "test").select_classes(list(mapping))
        labels = [mapping[label] for label in source_labels]
        rows.append(evaluate_photos(f"{dataset_name}: {', '.join(mapping)}", paths, labels))
        all_paths += paths
        all_labels += labels
    rows += [
        evaluate_photos("All three", all_paths, all_labels),
        evaluate_photos("miniplaces: its own classes", *sample_merged_classes(99, "test")),
        evaluate_photos("miniplaces: other places", sample_photos(OOD_CLASSES, 999, "test")),
        evaluate_photos("rsscn7: aerial", load_split("rsscn7", "test").photos),
        evaluate_photos("eurosat: aerial", load_split("eurosat", "test").photos),
    ]
    header = "Photos", "Count", "Not `unsure`, %", "Accuracy, %", "Accuracy when not `unsure`, %"
    return format_table(header, rows)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--measure", action="store_true", help="evaluate without retraining")
    if not parser.parse_args().measure:
        train_places_model().save(BUNDLED_MODEL_PATH)
    print(text := evaluate_model(veduta.bundled()))
    write_block("benchmarks.md", "bundled", text)


if __name__ == "__main__":
    main()
