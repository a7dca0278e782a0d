"""`SketchTokens` as a scikit-learn estimator."""

import pickle

import numpy as np
import pytest
import veduta
from scipy.ndimage import distance_transform_edt
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support.contour_reference import generate_voronoi_photo

PHOTOS, BOUNDARIES = zip(*map(generate_voronoi_photo, range(8)), strict=True)


@pytest.fixture(scope="module")
def estimator():
    return veduta.SketchTokens(
        n_tokens=8, n_trees=4, positives_per_token=150, negatives_per_photo=300, random_state=0
    ).fit(PHOTOS[:6], BOUNDARIES[:6])


def test_fitted_forest_detects_held_out_boundaries(estimator):
    for strengths, boundaries in zip(estimator.predict(PHOTOS[6:]), BOUNDARIES[6:], strict=True):
        assert strengths[boundaries].mean() > 0.6
        assert strengths[distance_transform_edt(~boundaries) > 5].mean() < 0.1
    assert estimator.score(PHOTOS[6:], BOUNDARIES[6:]) > 0.6


def test_tokens_are_centred_and_their_probabilities_sum_to_1(estimator):
    assert estimator.tokens_.shape == (8, 35, 35)
    assert (estimator.tokens_[:, 17, 17] == 1).all()
    assert estimator.token_picture(columns=3).shape == (3 * 37, 3 * 37)
    [probabilities] = estimator.predict_proba(PHOTOS[:1], step=1)
    assert probabilities.shape == (90, 120, 9)
    np.testing.assert_allclose(probabilities.sum(axis=2), 1, atol=1e-5)


def test_pipeline_separates_vertical_from_horizontal_stripes():
    stripes = [np.tile(np.arange(64) // width % 2 * 1.0, (64, 1)) for width in range(14, 22)]
    photos = [photo for vertical in stripes for photo in (vertical, vertical.T)]
    labels = ["vertical", "horizontal"] * 8
    pipeline = clone(make_pipeline(veduta.SketchTokens(grid=(1, 2)), LogisticRegression()))
    pipeline = pickle.loads(pickle.dumps(pipeline.fit(photos[:8], labels[:8])))
    assert pipeline.score(photos[8:], labels[8:]) == 1
    features = pipeline[0].transform([np.zeros((1, 1))])
    assert features.shape == (1, len(pipeline[0].get_feature_names_out())) == (1, 300)
    assert np.isfinite(features).all()


def test_saved_forest_gives_the_same_predictions(estimator, tmp_path):
    estimator.save(tmp_path / "m.veduta")
    restored = veduta.SketchTokens(model=tmp_path / "m.veduta").fit(PHOTOS)
    np.testing.assert_array_equal(restored.predict(PHOTOS[:2]), estimator.predict(PHOTOS[:2]))


def test_incorrect_usage_raises_or_warns(estimator):
    with pytest.raises(NotFittedError):
        veduta.SketchTokens().predict(PHOTOS)
    with pytest.raises(TypeError, match="single photo"):
        estimator.predict(PHOTOS[0])
    with pytest.warns(UserWarning, match="no boundaries"):
        veduta.SketchTokens(n_trees=3).fit(PHOTOS, range(8))
