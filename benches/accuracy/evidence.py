"""Confidence, search precision, robustness, quantisation error and evidence faithfulness.

Each section writes the block of its name in docs/benchmarks.md.
"""

import io
from dataclasses import replace

import numpy as np
import veduta
from PIL import Image, ImageFilter

from benches.common.baselines import MOBILENET_V3, embed_photos, fit_classifier
from benches.common.datasets import load_split
from benches.common.doc_tables import format_percent, format_table, run_sections, write_block
from benches.common.feature_cache import cache_network_outputs
from benches.common.float_patches import FloatPatchEncoder
from benches.common.models import compute_balanced_accuracy, train_cached_model, train_model

# Pairs of preset and backbone.
EXPLAINED_MODELS = (
    ("default", None),
    ("fast", None),
    ("patches", None),
    ("concepts", None),
    ("default", "mobilenetv4"),
    ("default", "siglip"),
)
BLURRED_PHOTO_COUNT = 100
BLUR_RADIUS = 8


def recompress_jpeg(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return Image.open(buffer)


def add_noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image) + np.random.default_rng(0).normal(0, 1.5, image.size[::-1])
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def measure_robustness() -> str:
    unaugmented_preset = replace(veduta.PRESETS["default"], n_augmented=0)
    unaugmented_model = train_model(load_split("scene15", "train"), preset=unaugmented_preset)
    baseline = fit_classifier(MOBILENET_V3, "scene15")
    predictors = {
        "`default`": train_cached_model("scene15", "default").predict,
        "`default` without augmentation": unaugmented_model.predict,
        f"{MOBILENET_V3} + logistic regression": lambda images: baseline.predict(
            embed_photos(MOBILENET_V3, images, 2)
        ),
    }
    paths, labels = load_split("scene15", "test")
    variants = [
        [transform(Image.open(path).convert("L")).copy() for path in paths]
        for transform in (Image.Image.copy, recompress_jpeg, add_noise)
    ]
    rows = []
    for method, predict in predictors.items():
        accuracies = (compute_balanced_accuracy(labels, predict(images)) for images in variants)
        rows.append([method, *map(format_percent, accuracies)])
    header = "Method", "As published", "All saved at JPEG quality 75", "Noise of 1.5 grey levels"
    return format_table(header, rows)


def measure_confidence() -> str:
    metrics = {
        "Accuracy": "mean_class_accuracy",
        "mAP": "mean_average_precision",
        "Not `unsure`": "coverage",
        "Accuracy on those": "accuracy_when_sure",
    }
    rows = []
    for dataset_name in "scene15", "scene8":
        model = train_cached_model(dataset_name, "default")
        summary = veduta.evaluate(model, *load_split(dataset_name, "test")).summary()
        fractions = model.training["held_out_accuracy"], *(summary[key] for key in metrics.values())
        calibration_error = f"{summary['calibration_error']:.3f}"
        rows.append([dataset_name, *map(format_percent, fractions), calibration_error])
    return format_table(["Dataset", "Held-out estimate", *metrics, "Calibration error"], rows)


def select_top_pixels(evidence: np.ndarray) -> np.ndarray:
    """Return a mask of the 10% of pixels with the highest `evidence`."""
    ranks = np.argsort(np.argsort(-evidence, axis=None)).reshape(evidence.shape)
    return ranks < evidence.size // 10


def select_top_squares(evidence: np.ndarray) -> np.ndarray:
    """Return a mask of the 10 squares of a 10×10 grid with the highest total `evidence`."""
    rows, columns = (np.arange(side) * 10 // side for side in evidence.shape)
    squares = 10 * rows[:, None] + columns
    return np.isin(squares, np.argsort(np.bincount(squares.ravel(), evidence.ravel()))[-10:])


def measure_faithfulness() -> str:
    """Compare the score drop from blurring the top evidence with that from shifted masks."""
    rows, paths = [], load_split("scene15", "test").photos
    for preset, backbone in EXPLAINED_MODELS:
        with cache_network_outputs():
            model = train_cached_model("scene15", preset, backbone).without_hand_over()
        rng, score_drops, sum_errors = np.random.default_rng(0), [], []
        for path in rng.choice(paths, BLURRED_PHOTO_COUNT, replace=False):
            explanation, image = model.explain(path), Image.open(path).convert("L")
            evidence = explanation.evidence_map
            sum_errors.append(abs(evidence.sum() + explanation.bias - explanation.score))
            masks = [select_top_pixels(evidence), select_top_squares(evidence)]
            masks += [np.roll(mask, rng.integers(mask.shape), (0, 1)) for mask in masks]
            blurred = image.filter(ImageFilter.GaussianBlur(BLUR_RADIUS))
            scores = model.decision_function([np.where(mask, blurred, image) for mask in masks])
            class_index = model.classes.index(explanation.label)
            score_drops.append(explanation.score - scores[:, class_index])
        ratios = (
            f"{top_drop:.2f} / {random_drop:.2f} = {top_drop / random_drop:.1f}"
            for top_drop, random_drop in np.mean(score_drops, axis=0).reshape(2, 2).T
        )
        title = f"`{preset}` with `{backbone}`" if backbone else f"`{preset}`"
        rows.append([title, *ratios, f"{max(sum_errors):.0e}"])
    return format_table(["Model", "Best pixels", "Best squares", "Maximum error of the sum"], rows)


def measure_quantisation_loss() -> str:
    model, (paths, labels) = train_cached_model("scene15", "patches"), load_split("scene15", "test")
    encoder, head = FloatPatchEncoder(model.extractor), model.document.get("/stages/0/head")
    vectors = [
        encoder.encode_grids(photo.get_grids(encoder.cells))
        for path in paths
        for photo in model.loader.load_batch([path])
    ]
    scores = np.stack(vectors) @ model.native.get_weights(0).T + head["biases"]
    if head.get("offsets") is not None:
        scores += head["offsets"]
    predictions = {
        "int8, as shipped": model.predict(paths),
        "f32 throughout": model.classes_[scores.argmax(axis=1)],
    }
    rows = [
        (title, f"{100 * compute_balanced_accuracy(labels, predicted):.2f}")
        for title, predicted in predictions.items()
    ]
    return format_table(["Scoring", "Accuracy"], rows)


def measure_search_precision() -> str:
    database, queries = load_split("scene8", "train"), load_split("scene8", "test")

    def mark_relevant_matches(model: veduta.SceneModel | None) -> np.ndarray:
        """Return (queries, 10): whether each match has its query's label."""
        results = veduta.SceneIndex.build(database.photos, model).search_each(queries.photos)
        match_rows = [[match.row for match in matches] for matches in results]
        return database.labels[match_rows] == queries.labels[:, None]

    default_model = train_cached_model("scene8", "default")
    relevance = {
        "No labels": mark_relevant_matches(None),
        "`default`, trained on those labels": mark_relevant_matches(default_model),
    }
    for train_classes in np.unique(database.labels).reshape(4, 2).T:
        model = train_model(database.select_classes(train_classes))
        title = f"Trained on {', '.join(train_classes)}; queries of the other four"
        relevance[title] = mark_relevant_matches(model)[~np.isin(queries.labels, train_classes)]

    database_vectors = embed_photos(MOBILENET_V3, database.photos, 2)
    centre = database_vectors.mean(axis=0)
    query_vectors = embed_photos(MOBILENET_V3, queries.photos, 2) - centre
    database_vectors -= centre
    database_vectors /= np.linalg.norm(database_vectors, axis=1, keepdims=True)
    match_rows = np.argsort(-query_vectors @ database_vectors.T)[:, :10]
    title = f"{MOBILENET_V3}, cosine of centred features"
    relevance[title] = database.labels[match_rows] == queries.labels[:, None]
    rows = [(title, f"{is_relevant.mean():.3f}") for title, is_relevant in relevance.items()]
    return format_table(["Index", "Precision at 10"], rows)


SECTIONS = {
    "confidence": measure_confidence,
    "search": measure_search_precision,
    "robustness": measure_robustness,
    "precision": measure_quantisation_loss,
    "faithfulness": measure_faithfulness,
}

if __name__ == "__main__":
    for name, text in run_sections(__doc__, SECTIONS):
        write_block("benchmarks.md", name, text)
