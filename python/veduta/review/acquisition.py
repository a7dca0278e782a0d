"""Active learning: which photos to label next, and how accurate the predictions are so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.model.evaluation import compute_wilson_interval
from veduta.model.scene import Prediction
from veduta.review.learner import RidgeLearner
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32
from veduta.runtime.parallel import map_ordered

# Neighbours are searched among this many photos, so that time is linear in the collection's size.
_MAX_ANCHOR_COUNT = 2000
_MAX_NEIGHBOUR_COUNT = 14
# The weight of a photo's vector beside the mean of its neighbours.
_SELF_WEIGHT = 1.2
_ROWS_PER_TASK = 512
_REPRESENTATIVE_COUNT = 40
# With fewer labels, cluster representatives are more informative than low-margin photos.
_MIN_LABELS_FOR_MARGIN_SAMPLING = 20
# One suggestion in this many explores: its cosine with every labelled photo is below the maximum.
_EXPLORATION_PERIOD = 8
_MAX_EXPLORATION_COSINE = 0.3
_MIN_RANDOM_LABEL_COUNT = 20
_TARGET_ACCURACY = 0.9
# Predictions have converged if the latest labels, this many, changed at most this fraction of them.
_CONVERGENCE_WINDOW = 40
_CONVERGENCE_TOLERANCE = 0.015
# A prediction with less confidence is unsure, and is not used as a pseudo-label.
_MIN_CONFIDENCE = 0.8
_MAX_PSEUDO_LABELS_PER_CLASS = 150
_MAX_PSEUDO_LABELS = 2000


class Estimate(NamedTuple):
    """The accuracy of the predictions, from the `checked` randomly drawn labels. With too few,
    `accuracy` and its 95% `interval` are None. `advice` is "go on", "good enough" or "settled".
    """

    checked: int
    accuracy: float | None
    interval: list[float] | None
    advice: str


class EmbeddingSpace:
    """`points` has a unit row per photo: its vector, then the smoothed mean of its neighbours among
    the random `anchor_rows`, which propagates a label along the data manifold.
    """

    def __init__(self, vectors: Float32Array, seed: int) -> None:
        self._seed = seed
        shuffled_rows = np.random.default_rng(seed).permutation(len(vectors))
        self.anchor_rows = np.sort(shuffled_rows[:_MAX_ANCHOR_COUNT])
        neighbour_count = min(_MAX_NEIGHBOUR_COUNT, max(1, len(self.anchor_rows) // 8))
        graph = _native.NeighbourGraph(vectors[self.anchor_rows], neighbour_count)
        self.points = np.empty((len(vectors), 2 * vectors.shape[1]), np.float32)

        def smooth_block(start: int) -> None:
            block = slice(start, start + _ROWS_PER_TASK)
            self.points[block] = graph.smooth_over_neighbours(vectors[block], _SELF_WEIGHT)

        list(map_ordered(smooth_block, range(0, len(vectors), _ROWS_PER_TASK)))

    def __len__(self) -> int:
        return len(self.points)

    def compute_cosines(self, row: int) -> Float32Array:
        return _native.multiply_matrices(self.points, self.points[row][:, None])[:, 0]

    def cluster_anchors(self, cluster_count: int) -> list[IndexArray]:
        """Return the rows of each k-means cluster: largest first, and each by distance from its
        centroid.
        """
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        points = self.points[self.anchor_rows]
        cluster_count = min(cluster_count, len(np.unique(points, axis=0)))
        with threadpool_limits(1):  # KMeans' rounding depends on its thread count
            kmeans = KMeans(cluster_count, n_init=1, random_state=self._seed)
            distances = to_float32(kmeans.fit_transform(points))
        order = np.argsort(distances.min(axis=1), stable=True)
        rows, assignments = self.anchor_rows[order], distances.argmin(axis=1)[order]
        clusters = [rows[assignments == cluster] for cluster in range(cluster_count)]
        return sorted(filter(len, clusters), key=len, reverse=True)

    def find_representatives(self, cluster_count: int) -> IndexArray:
        """Return the row nearest to the centroid of each cluster."""
        return np.array([cluster[0] for cluster in self.cluster_anchors(cluster_count)])

    @cached_property
    def representative_rows(self) -> IndexArray:
        """Those of enough clusters that a class with no label yet would be among them."""
        return self.find_representatives(_REPRESENTATIVE_COUNT)


@dataclass(frozen=True, eq=False)
class ActiveLearningState:
    """A snapshot of a review, in which photos are rows of `space` and classes are indices.

    `labelled_rows` and `labels` are oldest first. `priors` has each photo's initial prediction, or
    −1. `random_order` is a permutation of the rows that does not depend on the labels.
    """

    space: EmbeddingSpace
    classes: Sequence[str]
    labelled_rows: IndexArray
    labels: IndexArray
    priors: IndexArray
    is_skipped: Array
    random_order: IndexArray

    @cached_property
    def learner(self) -> RidgeLearner | None:
        """`None` until labels and priors include two classes."""
        known_classes = np.setdiff1d(np.r_[self.labels, self.priors], [-1])
        return self._fit_learner(len(self.labels)) if len(known_classes) > 1 else None

    @cached_property
    def predictions(self) -> IndexArray:
        """Each photo's label, or else its predicted class, which is −1 while none is known."""
        if self.learner:
            predictions = self.learner.predictions.copy()
        else:
            predictions = np.full(len(self.space), np.r_[self.labels, self.priors].max(initial=-1))
        predictions[self.labelled_rows] = self.labels
        return predictions

    @cached_property
    def is_unlabelled(self) -> Array:
        """Whether each photo is neither labelled nor skipped."""
        return ~self.is_skipped & ~np.isin(np.arange(len(self.space)), self.labelled_rows)

    def filter_unlabelled(self, rows: IndexArray) -> IndexArray:
        return rows[self.is_unlabelled[rows]]

    def select_unexplored(self, count: int) -> IndexArray:
        """Return up to `count` cluster representatives that are far from every labelled photo."""
        rows, points = self.filter_unlabelled(self.space.representative_rows), self.space.points
        if not (len(rows) and len(self.labels)):
            return rows[:count]
        cosines = _native.multiply_matrices(points[rows], points[self.labelled_rows].T)
        max_cosines = cosines.max(axis=1)
        order = np.argsort(max_cosines, stable=True)[:count]
        return rows[order[max_cosines[order] < _MAX_EXPLORATION_COSINE]]

    def sort_by_margin(self) -> IndexArray:
        """Return the unlabelled rows by ascending margin, or without a learner, at random."""
        if not self.learner:
            return self.filter_unlabelled(self.random_order)
        return self.filter_unlabelled(np.argsort(self.learner.compute_margins(), stable=True))

    def suggest_rows(self, count: int) -> IndexArray:
        """Return up to `count` rows to label next: exploratory ones, then informative ones."""
        has_few_labels = len(self.labels) < _MIN_LABELS_FOR_MARGIN_SAMPLING
        if not len(self.labels) and not self.learner:
            exploratory = self.filter_unlabelled(self.space.find_representatives(count))
        elif not self.learner or (has_few_labels and self.priors.max() < 0):
            exploratory = self.select_unexplored(count)
        else:
            exploratory = self.select_unexplored(count // _EXPLORATION_PERIOD)
        rows = self.sort_by_margin()
        rows = rows[~np.isin(rows, exploratory)]
        if self.learner:
            rows = self.learner.select_informative_batch(rows, count)
        return np.r_[exploratory, rows][:count]

    def estimate_accuracy(self) -> Estimate:
        """Score the labelled prefix of `random_order` by leave-one-out. It is an unbiased sample,
        for whatever reason its photos were labelled.
        """
        is_unlabelled = self.is_unlabelled[self.random_order]
        prefix = self.random_order[: is_unlabelled.argmax() if is_unlabelled.any() else None]
        is_random = np.isin(self.labelled_rows, prefix)
        sample_size = int(is_random.sum())
        if not self.learner or sample_size < _MIN_RANDOM_LABEL_COUNT:
            return Estimate(sample_size, None, None, "go on")
        is_correct = self.learner.held_out_scores.argmax(axis=1) == self.labels
        correct_count = int(is_correct[is_random].sum())
        interval, advice = compute_wilson_interval(correct_count, sample_size), "go on"
        if interval[0] >= _TARGET_ACCURACY:
            advice = "good enough"
        elif len(self.labels) >= 2 * _CONVERGENCE_WINDOW:
            earlier_learner = self._fit_learner(len(self.labels) - _CONVERGENCE_WINDOW)
            has_changed = earlier_learner.predictions != self.learner.predictions
            max_change_count = _CONVERGENCE_TOLERANCE * self.is_unlabelled.sum()
            if has_changed[self.is_unlabelled].sum() <= max_change_count:
                advice = "settled"
        return Estimate(sample_size, correct_count / sample_size, interval, advice)

    def classify_rows(self) -> list[Prediction]:
        """Return each row's `Prediction`, with its label as `given_label`. It needs a learner."""
        assert self.learner
        probabilities = self.learner.compute_probabilities()
        top_classes = np.argsort(-probabilities, axis=1, stable=True)[:, :2].tolist()
        confidences, names = probabilities.max(axis=1).tolist(), self.classes
        label_by_row = dict(zip(self.labelled_rows.tolist(), self.labels.tolist(), strict=True))
        return [
            Prediction(
                names[first],
                confidences[row],
                confidences[row] < _MIN_CONFIDENCE,
                names[second],
                given_label=names[label_by_row[row]] if row in label_by_row else None,
            )
            for row, (first, second) in enumerate(top_classes)
        ]

    def select_pseudo_labelled(self, predictions: Sequence[Prediction]) -> IndexArray:
        """Return random unlabelled rows of each class, among those with sure `predictions`."""
        is_sure = [not predictions[row].unsure for row in self.random_order]
        rows, class_count = self.filter_unlabelled(self.random_order[is_sure]), len(self.classes)
        limit = min(_MAX_PSEUDO_LABELS_PER_CLASS, _MAX_PSEUDO_LABELS // class_count)
        return np.concatenate(
            [rows[self.predictions[rows] == index][:limit] for index in range(class_count)]
        )

    def _fit_learner(self, label_count: int) -> RidgeLearner:
        """Fit the oldest `label_count` labels."""
        return RidgeLearner(
            self.space.points,
            self.labelled_rows[:label_count],
            self.labels[:label_count],
            self.priors,
            len(self.classes),
            self.space.anchor_rows,
        )
