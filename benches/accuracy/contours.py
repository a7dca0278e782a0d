"""Contour accuracy on the 200 test photos of BSDS500, for docs/contours.md.

The paper's two forests, and every forest's scores, are cached in benches/out.
"""

import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import veduta
from veduta.images.formats import DecodeOptions
from veduta.images.loading import collect_results, load_photo, map_photos
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext
from veduta.sketch_tokens.ground_truth import find_bsds_pairs
from veduta.sketch_tokens.model import ContourModel, load_bundled_model, load_contour_model
from veduta.sketch_tokens.training import PRESETS, train_contour_model

from benches import OUTPUT_DIRECTORY
from benches.common.datasets import locate_data
from benches.common.doc_tables import build_parser, format_table, write_block
from benches.speed.peer_commands import detect_canny_edges

# ODS, OIS and AP from Lim, Zitnick and Dollár 2013.
PUBLISHED_SCORES = {"paper": ".727 / .746 / .780", "quick": ".721 / .739 / .768"}


def train_cached_forest(
    preset: str, bsds_directory: Path, context: ExecutionContext
) -> ContourModel:
    path = OUTPUT_DIRECTORY / f"contours-{preset}.veduta"
    if not path.exists():
        photos, ground_truths = find_bsds_pairs(bsds_directory)
        source = PhotoSource.from_collection(photos)
        train_contour_model(source, ground_truths, PRESETS[preset], context).save(path)
    return load_contour_model(path)


def score_forest(
    model: ContourModel,
    bsds_directory: Path,
    context: ExecutionContext,
    grey: bool = False,
    best: bool = False,
) -> list[float]:
    """Return ODS, OIS and AP."""
    model_digest = hashlib.sha256(model.document.to_bytes()).hexdigest()[:12]
    cache_path = OUTPUT_DIRECTORY / f"contours-{model_digest}-{grey:d}{best:d}.json"
    if not cache_path.exists():
        photos, ground_truths = find_bsds_pairs(bsds_directory, ["test"])
        results = map_photos(
            lambda photo: model.detect_contours(photo.pixels, thin=True, best=best),
            PhotoSource.from_collection(photos),
            context,
            options=DecodeOptions(grey=grey),
        )
        maps = collect_results(results)
        scores = veduta.score_contours(maps, ground_truths, suppress=False, n_jobs=context.n_jobs)
        cache_path.write_text(json.dumps([scores.ods, scores.ois, scores.ap]))
    return json.loads(cache_path.read_text())


def score_canny(bsds_directory: Path, n_jobs: int | None) -> list[float]:
    """A pixel's strength is the fraction of 33 thresholds at which Canny marks it as an edge."""
    photos, ground_truths = find_bsds_pairs(bsds_directory, ["test"])
    thresholds, maps = np.linspace(5, 165, 33), []
    for photo in photos:
        pixels = load_photo(photo, DecodeOptions(grey=True)).pixels
        edge_masks = [detect_canny_edges(pixels, threshold) > 0 for threshold in thresholds]
        maps.append(np.mean(edge_masks, axis=0, dtype=np.float32))
    scores = veduta.score_contours(
        maps, ground_truths, thresholds=32, suppress=False, n_jobs=n_jobs
    )
    return [scores.ods, scores.ois, scores.ap]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("bsds_directory", nargs="?", type=Path, default=locate_data("bsds500"))
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    directory, context, rows = arguments.bsds_directory, ExecutionContext(arguments.jobs), []

    def append_row(title: str, scores: list[float], published_scores: str = "") -> None:
        rows.append([title, *(f"{score:.4f}"[1:] for score in scores), published_scores])
        print(*rows[-1], flush=True)

    score_bundled_model = partial(score_forest, load_bundled_model(), directory, context)
    append_row("Bundled", score_bundled_model())
    append_row("Bundled, `--best`", score_bundled_model(best=True))
    append_row("Bundled, photos made grey", score_bundled_model(grey=True))
    for preset, published_scores in PUBLISHED_SCORES.items():
        scores = score_forest(train_cached_forest(preset, directory, context), directory, context)
        append_row(f"`--preset {preset}`", scores, published_scores)
    append_row("OpenCV's Canny, σ = 2", score_canny(directory, arguments.jobs))
    table = format_table(["Detector", "ODS", "OIS", "AP", "Published"], rows)
    write_block("contours.md", "accuracy", table)


if __name__ == "__main__":
    main()
