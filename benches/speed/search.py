"""Fisher vectors against VLFeat and scikit-image, and index queries against NumPy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import veduta
from skimage.feature import fisher_vector
from sklearn.mixture import GaussianMixture
from veduta import _native
from veduta.features.pca import Projection
from veduta.search.catalogue import Catalogue

from benches.common.baselines import MOBILENET_V4, embed_photos
from benches.common.datasets import build_tiled_photo, load_split
from benches.common.timing import Comparison
from benches.speed import vlfeat

INDEX_SIZE = 100_000
SIFT_STEP = 6


def compare_fisher_vectors(train_paths: list[Path]) -> Iterator[Comparison]:
    encoder = veduta.FisherEncoder(mirror=False, bands=1, n_jobs=1).fit(train_paths)
    image, (fields,) = build_tiled_photo(256, 256), encoder.extractor_.serialise_encoders()
    batch = encoder.extractor_.loader.load_batch([image])
    windows = _native.extract_windows(batch, fields["cells"], fields["window"], fields["stride"], 1)
    projection = Projection(**fields["projection"]).to_native(fields["window"])
    (descriptors,) = projection.project_windows(windows)
    mixture = GaussianMixture(len(encoder.weights_), covariance_type="diag")
    mixture.weights_ = encoder.weights_
    mixture.means_ = encoder.means_
    mixture.covariances_ = encoder.deviations_**2
    mixture.precisions_cholesky_ = 1 / encoder.deviations_
    gaussians = mixture.weights_, mixture.means_, mixture.covariances_
    job_name, run_veduta = "`FisherEncoder.transform`, 256×256", partial(encoder.transform, [image])
    for library, run_baseline in {
        "scikit-image": partial(fisher_vector, descriptors, mixture, improved=True),
        "VLFeat": partial(vlfeat.compute_fisher_vector, descriptors, *gaussians),
    }.items():
        yield Comparison(job_name, run_veduta, f"{library}, given our descriptors", run_baseline)

    def compute_sift() -> np.ndarray:
        grey_pixels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
        return vlfeat.compute_dense_sift(grey_pixels, SIFT_STEP)

    basis = np.linalg.svd(compute_sift(), full_matrices=False).Vh[: descriptors.shape[1]].T.copy()
    yield Comparison(
        job_name,
        run_veduta,
        "VLFeat's dense SIFT and Fisher vector",
        lambda: vlfeat.compute_fisher_vector(compute_sift() @ basis, *gaussians),
        quality=f"{len(descriptors):,} descriptors against {len(compute_sift()):,}",
        is_headline=True,
    )


def build_large_index(paths: list[Path]) -> veduta.SceneIndex:
    """Index `paths`, and repeat the rows up to `INDEX_SIZE`."""
    index = veduta.SceneIndex.build(paths, veduta.bundled())
    rows, records = np.arange(INDEX_SIZE) % len(index), index.catalogue.list_records()
    return replace(
        index,
        catalogue=Catalogue.from_records([records[row] for row in rows]),
        vectors=index.vectors[rows],
        concept_sectors=index.concept_sectors[rows],
        region_shares=index.region_shares[rows],
        region_unfamiliar=index.region_unfamiliar[rows],
    )


def compare_queries(paths: list[Path]) -> Iterator[Comparison]:
    index = build_large_index(paths)
    norms = np.linalg.norm(index.vectors, axis=1, keepdims=True).astype(np.float32)
    unit_vectors = index.vectors / norms
    yield Comparison(
        f"Comparing {INDEX_SIZE:,} vectors",
        partial(_native.compute_cosines, index.vectors, index.vectors[0]),
        "NumPy in f32",
        lambda: unit_vectors @ unit_vectors[0],
    )

    # The baseline's vectors are cut to our length, since a user would reduce them at this scale.
    def run_baseline_query() -> np.ndarray:
        query = embed_photos(MOBILENET_V4, paths[:1], 1)[0, : unit_vectors.shape[1]]
        return np.argpartition(unit_vectors @ query, -10)[-10:]

    yield Comparison(
        f"`search`, one photo among {INDEX_SIZE:,}",
        partial(index.search, paths[0]),
        f"{MOBILENET_V4}, then NumPy",
        run_baseline_query,
        quality="[Precision](#search)",
        is_headline=True,
    )


def generate_comparisons() -> Iterator[Comparison]:
    paths = load_split("scene8", "train").photos[::4]
    yield from compare_fisher_vectors(paths)
    yield from compare_queries(paths)
