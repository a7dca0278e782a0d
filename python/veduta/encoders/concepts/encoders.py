"""Fitting soft concepts and concept SVMs. The crate's `soft_concepts` and `concept_svms` run them.

Soft concepts are prototypes of sectors, with a likelihood threshold for outlier sectors.

Concept SVMs are the variant of Perina et al. 2010 with one RBF SVM per discovered concept. Its
positives are the sectors nearest its prototype, and the other concepts' are its negatives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from veduta import _native
from veduta.encoders.concepts.mixture import BackgroundSettings
from veduta.encoders.concepts.quadtree import ConceptTreeSettings
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import FeatureMapSpec, HistogramGridSpec
from veduta.features.pca import fit_pca, sample_windows
from veduta.features.preprocessing import PhotoLoader, Preprocessing
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Float32Array, IndexArray, to_float32

# Soft prototypes are generic, and gain nothing from more photos, sectors or iterations.
_MAX_PHOTOS = 640
_SECTORS_PER_PROTOTYPE = 150
_MAX_ITERATIONS = 10
# A sector has weight ½ at this quantile of the training sectors' likelihoods.
_OUTLIER_QUANTILE = 0.1
# These two are from the paper.
_SVM_GRID_SIDE = 10
_SVM_POSITIVES_PER_CONCEPT = 15
_SVM_PARAMETER_GRID: Mapping[str, Sequence[float]] = {"C": [1, 10, 100], "gamma": [0.5, 2, 8]}


@dataclass(frozen=True)
class SoftConceptSettings:
    """`cells` must be a single grid. With `n_dimensions`, as for a network's many channels, PCA
    first reduces its cells to that length, at unit total variance.
    """

    cells: FeatureMapSpec
    n_prototypes: int = 96
    bands: int = 4
    temperature: float = 4.0
    min_deviation: float = BackgroundSettings.min_deviation
    use_masks: bool = True
    n_dimensions: int | None = None

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        sample, projection = sample.take_first(_MAX_PHOTOS), None
        if self.n_dimensions:
            photo_cells = sample.collect_items(
                lambda batch: self.cells.extract_windows(batch, 1), "Learning concepts"
            )
            basis = fit_pca(sample_windows(photo_cells, rng), None)
            components = np.arange(min(self.n_dimensions, len(basis.variances)))
            gain = 1 / max(np.sqrt(basis.variances[components].sum()), 1e-6)
            projection = basis.build_projection(components, gain)
            rows = np.concatenate(projection.to_native(1).project_windows(photo_cells))
        else:
            grids = sample.collect_rows(self.cells.compute_grids, "Learning concepts")
            rows = grids.reshape(-1, grids.shape[3])
        rows = rows[rng.permutation(len(rows))[: _SECTORS_PER_PROTOTYPE * self.n_prototypes]]
        settings = BackgroundSettings(
            min(self.n_prototypes, len(rows)),
            max_iter=_MAX_ITERATIONS,
            tol=1e-3,
            n_init=1,
            use_masks=self.use_masks,
            min_deviation=self.min_deviation,
        )
        mixture = settings.fit_mixture(rows, rng).mixture
        max_log_joints = _native.compute_log_joint(mixture, rows).max(axis=1)
        return {
            "$type": "soft concepts",
            "cells": self.cells.to_fields(),
            "projection": projection and projection.to_fields(),
            "mixture": mixture,
            "temperature": self.temperature,
            "doubt": float(np.quantile(max_log_joints, _OUTLIER_QUANTILE)),
            "doubt_width": max(float(max_log_joints.std()) / 4, 1.0),
            "bands": self.bands,
        }


@dataclass(frozen=True)
class ConceptSvmSettings:
    """`tree` discovers the concepts from colour alone. The SVMs also read the gradients of
    `texture_levels`, since Vogel and Schiele's regions have edges and texture.
    """

    tree: ConceptTreeSettings
    texture_levels: tuple[int, ...] = (0, 1)

    @property
    def cells(self) -> HistogramGridSpec:
        return replace(self.tree.cells, side=_SVM_GRID_SIDE, texture_levels=self.texture_levels)

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        histograms = self.tree.compute_histograms(sample)
        tree = self.tree.fit_tree(histograms, rng)
        extractor = FeatureExtractor.from_encoders(PhotoLoader(Preprocessing()), [tree])
        (concepts,) = extractor.vocabularies
        rows, bin_mask = histograms.reshape(-1, histograms.shape[3]), concepts.varying_bins
        distances = _native.compute_intersection_distances(
            to_float32(rows[:, bin_mask]), to_float32(concepts.prototypes[:, bin_mask])
        )
        nearest = np.argsort(distances.T, axis=1, stable=True)[:, :_SVM_POSITIVES_PER_CONCEPT]
        labels = np.arange(len(nearest)).repeat(nearest.shape[1])
        tree_grid = replace(self.cells, side=histograms.shape[1])
        grids = sample.collect_rows(tree_grid.compute_grids, "Measuring textures")
        return fit_concept_svms(self.cells, grids.reshape(len(rows), -1)[nearest.ravel()], labels)


def fit_concept_svms(
    cells: HistogramGridSpec,
    rows: Float32Array,
    labels: IndexArray,
    parameter_grid: Mapping[str, Sequence[float]] = _SVM_PARAMETER_GRID,
) -> SerialisedFields:
    """Fit a one-versus-rest SVM per concept, with C and γ chosen by cross-validation."""
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    concept_count = labels.max() + 1
    duals, biases, gamma = np.zeros((len(rows), concept_count)), np.zeros(concept_count), 1.0
    if concept_count > 1:
        search = GridSearchCV(SVC(), parameter_grid, cv=3, refit=False).fit(rows, labels)
        gamma = float(search.best_params_["gamma"])
        for concept in range(concept_count):
            svm = SVC(**search.best_params_).fit(rows, labels == concept)
            duals[svm.support_, concept], biases[concept] = svm.dual_coef_[0], svm.intercept_[0]
    return {
        "$type": "concept svms",
        "cells": cells.to_fields(),
        "support": to_float32(rows),
        "duals": to_float32(duals),
        "biases": to_float32(biases),
        "gamma": gamma,
    }
