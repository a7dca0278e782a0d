"""Train the bundled segmentation model on the Stanford background set.

A logistic regression on its hidden units then detects out-of-distribution photos: indoor scenes,
aerial views, and rotated photos, which like the other two have no sky at the top.
"""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import veduta
from PIL import Image
from sklearn.linear_model import LogisticRegression
from veduta import _native
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import to_float32
from veduta.runtime.parallel import limit_threads
from veduta.segmentation.model import BUNDLED_REGION_MODEL_PATH

from benches.common.datasets import STANFORD_CLASSES, load_split, load_stanford_pairs, locate_data
from benches.common.doc_tables import build_parser

# Conventional map colours, in class order: blue for sky and water, and green for plants.
CLASS_COLOURS = "8ecdf5 1b7837 8a8a8a 9bd14b 1f5fbf d9603b 8c6d46 e85fc4"
INDOOR_CLASSES = """airport_terminal aquarium art_gallery assembly_line auditorium bakery_shop
ballroom banquet_hall bar bathroom beauty_salon bedroom bookstore bowling_alley boxing_ring
bus_interior butchers_shop candy_store classroom clothing_store cockpit coffee_shop conference_room
corridor dining_room food_court hospital_room kindergarden_classroom kitchen laundromat living_room
lobby locker_room martial_arts_gym museum_indoor office restaurant shower stage_indoor staircase
subway_station_platform supermarket"""
MINIPLACES_SAMPLE_SIZE = 16_000
INLIER_WEIGHT = 1.8


def generate_aerial_views(rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield satellite tiles, singly and in single-class mosaics, then crops of drone photos."""
    tiles = load_split("eurosat", "spare")
    for label in np.unique(tiles.labels):
        paths = np.array(tiles.select_classes([label]).photos)
        for side in [1] * 60 + [3] * 60 + [5] * 30:
            rows = [list(map(veduta.read_image, row)) for row in rng.choice(paths, (side, side))]
            yield np.vstack([np.hstack(row) for row in rows])
    for path in veduta.find_photos(locate_data("drone")):
        image = Image.open(path).reduce(2)
        for side in rng.integers(200, image.height, 40):
            x, y = rng.integers(image.width - side), rng.integers(image.height - side)
            crop = image.resize((256, 256), box=(x, y, x + side, y + side))
            yield np.rot90(np.asarray(crop), rng.integers(4))


def fit_ood_detector(model_fields: SerialisedFields, rng: np.random.Generator) -> SerialisedFields:
    network, area = model_fields["network"], model_fields["area"]

    def summarise_photos(photos: Iterable) -> np.ndarray:
        mask = np.zeros((1, 1), np.uint8)
        examples = (_native.RegionExample(veduta.read_image(photo), mask, area) for photo in photos)
        with limit_threads(None):
            batches = batched(examples, 256)
            return np.vstack(
                [_native.compute_region_summaries(network, batch, area) for batch in batches]
            )

    places = load_split("miniplaces", "spare")
    sample = places.select_rows(rng.permutation(len(places.photos))[:MINIPLACES_SAMPLE_SIZE])
    is_indoor = np.isin(sample.labels, INDOOR_CLASSES.split())
    indoor_paths, outdoor_paths = (
        sample.select_rows(mask).photos for mask in (is_indoor, ~is_indoor)
    )
    stanford_paths, _ = load_stanford_pairs()
    rotated_photos = (
        np.rot90(veduta.read_image(path), rng.integers(1, 4))
        for path in [*stanford_paths, *outdoor_paths[:1500]]
    )
    inliers = np.vstack(
        [summarise_photos(stanford_paths).repeat(4, axis=0), summarise_photos(outdoor_paths)]
    )
    outlier_groups = indoor_paths, generate_aerial_views(rng), rotated_photos
    outliers = np.vstack([summarise_photos(photos) for photos in outlier_groups])
    centre, deviation = inliers.mean(axis=0), inliers.std(axis=0) + 1e-3
    features = (np.vstack([inliers, outliers]) - centre) / deviation
    classifier = LogisticRegression(
        alpha=1 / 0.03, class_weight={0: INLIER_WEIGHT, 1: 1}, max_iter=2000
    ).fit(features, [0] * len(inliers) + [1] * len(outliers))
    return {
        "centre": centre,
        "scale": np.zeros_like(centre),
        "direction": to_float32(classifier.coef_[0] / deviation),
        "threshold": -float(classifier.intercept_[0]),
    }


def main() -> None:
    build_parser(__doc__).parse_args()
    fields = veduta.train_regions(*load_stanford_pairs(), STANFORD_CLASSES).document.get()
    fields["novelty"] = fit_ood_detector(fields, np.random.default_rng(0))
    fields["colours"] = [tuple(bytes.fromhex(colour)) for colour in CLASS_COLOURS.split()]
    veduta.RegionModel(_native.Document(fields, identify=True)).save(BUNDLED_REGION_MODEL_PATH)


if __name__ == "__main__":
    main()
