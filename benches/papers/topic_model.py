"""The topic-model baseline, after Fei-Fei and Perona as Perina et al. describe them.

A photo is a bag of visual words. It draws topic proportions θ from its class's Dirichlet prior α_c,
and each word from a topic. All classes use the same topics. Variational EM fits the priors and the
topics, and a photo is assigned to the class with the highest evidence lower bound (ELBO).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import veduta
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import digamma, gammaln, polygamma
from sklearn.cluster import MiniBatchKMeans
from veduta.features.preprocessing import PhotoLoader

from benches.common.datasets import Dataset

WORD_COUNT = 200
TOPIC_COUNT = 40
EM_ITERATION_COUNT = 25
INFERENCE_STEP_COUNT = 25


@dataclass(frozen=True)
class TopicModel:
    """`topics` is (topics, words) and `priors` is (classes, topics)."""

    topics: np.ndarray
    priors: np.ndarray

    def infer_posterior(
        self, counts: np.ndarray, priors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Dirichlet posterior of each photo's θ, and E[log θ] under it."""
        posterior = priors + counts.sum(axis=1, keepdims=True) / len(self.topics)
        for _ in range(INFERENCE_STEP_COUNT):
            # The normaliser is common to all of a photo's topics, so it cancels.
            weights = np.exp(digamma(posterior))
            posterior = priors + weights * (counts / (weights @ self.topics) @ self.topics.T)
        return posterior, digamma(posterior) - digamma(posterior.sum(axis=1, keepdims=True))

    def compute_elbos(self, counts: np.ndarray) -> np.ndarray:
        """Return lower bounds on the log-likelihood of word `counts`: (photos, classes)."""
        elbos = []
        for prior in self.priors:
            posterior, log_theta = self.infer_posterior(counts, prior)
            word_term = (counts * np.log(np.exp(log_theta) @ self.topics)).sum(axis=1)
            prior_term = ((prior - posterior) * log_theta).sum(axis=1)
            elbos.append(
                word_term + prior_term + _compute_log_beta(posterior) - _compute_log_beta(prior)
            )
        return np.transpose(elbos)


def fit_topic_model(
    counts: np.ndarray, labels: np.ndarray, topic_count: int, rng: np.random.Generator
) -> TopicModel:
    """`labels` are class indices. Each topic is initialised from a random photo's word counts."""
    initial_counts = counts[rng.integers(len(counts), size=topic_count)]
    topic_words = initial_counts + rng.uniform(0.5, 1, initial_counts.shape)
    priors = np.ones((labels.max() + 1, topic_count))
    for _ in range(EM_ITERATION_COUNT):
        model = TopicModel(topic_words / topic_words.sum(axis=1, keepdims=True), priors)
        _, log_theta = model.infer_posterior(counts, priors[labels])
        weights = np.exp(log_theta)
        topic_words = 0.01 + model.topics * (weights.T @ (counts / (weights @ model.topics)))
        means = np.stack([log_theta[labels == label].mean(axis=0) for label in range(len(priors))])
        for _ in range(10):
            priors = _invert_digamma(digamma(priors.sum(axis=1, keepdims=True)) + means)
    return model


def extract_descriptors(pixels: np.ndarray) -> np.ndarray:
    """Return non-overlapping blocks of 2×2 HOG cells at the working size, one per row."""
    (photo,) = PhotoLoader(veduta.Preprocessing(levels=1)).load_batch([pixels])
    cells = veduta.hog(photo.copy_pixels())
    return sliding_window_view(cells, (2, 2), axis=(0, 1))[::2, ::2].reshape(-1, 4 * 31)


def classify_by_topics(
    train_set: Dataset, test_photos: Sequence[np.ndarray], seed: int
) -> np.ndarray:
    """Fit a vocabulary and a topic model to `train_set`, and return each test photo's label."""
    rng = np.random.default_rng(seed)
    train_descriptors = list(map(extract_descriptors, train_set.photos))
    sample = rng.permutation(np.concatenate(train_descriptors))[: 100 * WORD_COUNT]
    vocabulary = MiniBatchKMeans(WORD_COUNT, n_init=1, random_state=seed).fit(sample)

    def count_words(descriptors: np.ndarray) -> np.ndarray:
        return np.bincount(vocabulary.predict(descriptors), minlength=WORD_COUNT)

    classes, class_indices = np.unique(train_set.labels, return_inverse=True)
    train_counts = np.stack(list(map(count_words, train_descriptors)))
    model = fit_topic_model(train_counts, class_indices, TOPIC_COUNT, rng)
    test_counts = np.stack([count_words(extract_descriptors(photo)) for photo in test_photos])
    return classes[model.compute_elbos(test_counts).argmax(axis=1)]


def _compute_log_beta(alphas: np.ndarray) -> np.ndarray:
    return gammaln(alphas).sum(axis=-1) - gammaln(alphas.sum(axis=-1))


def _invert_digamma(values: np.ndarray) -> np.ndarray:
    """Use Newton's method, initialised from the function's two asymptotes."""
    roots = np.where(values > -2.22, np.exp(values) + 0.5, -1 / (values - digamma(1)))
    for _ in range(3):
        roots -= (digamma(roots) - values) / polygamma(1, roots)
    return roots
