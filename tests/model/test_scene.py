"""The outputs of a fitted model."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import veduta
from PIL import Image
from support.patterns import generate_patterns, get_fitted_classifier
from veduta.images.loading import load_photo
from veduta.images.sources import PhotoSource
from veduta.model.scene import map_predictions
from veduta.runtime.parallel import ExecutionContext

PHOTOS, LABELS = generate_patterns(3, seed=1)


def test_scores_are_linear_in_the_output_of_transform():
    classifier = get_fitted_classifier("fast")
    vectors, head = classifier.transform(PHOTOS), classifier.model_.document.get("/stages/0/head")
    assert vectors.shape == (len(PHOTOS), len(classifier.get_feature_names_out()))
    scores = vectors @ classifier.model_.native.get_weights(0).T + head["biases"] + head["offsets"]
    np.testing.assert_allclose(scores, classifier.decision_function(PHOTOS), atol=1e-4)


@pytest.mark.slow
def test_probabilities_agree_with_labels_and_confidences():
    classifier = get_fitted_classifier()
    probabilities = classifier.predict_proba(PHOTOS)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert list(classifier.classes_[probabilities.argmax(axis=1)]) == LABELS
    confidences = [prediction.confidence for prediction in classifier.classify(PHOTOS)]
    assert confidences == list(probabilities.max(axis=1))
    assert classifier.predict([]).shape == (0,)


@pytest.mark.parametrize(
    "photo", [PHOTOS[0], PHOTOS[0][:, :, 0], "photo.jpg", Image.fromarray(PHOTOS[0])]
)
def test_single_photo_is_rejected_as_a_collection(photo):
    with pytest.raises(TypeError, match="single photo"):
        get_fitted_classifier("fast").predict(photo)


@pytest.mark.parametrize("preset", ["default", "perina2010-svm"])
def test_prediction_imports_neither_scikit_learn_nor_scipy(preset, tmp_path):
    get_fitted_classifier(preset).save(tmp_path / "model")
    program = (
        "import sys, numpy, veduta; model = veduta.load(sys.argv[1]); photo = numpy.eye(99);"
        "model.predict([photo]); model.explain(photo).evidence_map;"
        "assert not {'sklearn', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)


@pytest.mark.parametrize("compute_digests", [False, True])
def test_map_predictions_pairs_digests_with_results_on_a_pickling_executor(compute_digests):
    def map_pickled(function, batches):
        return map(pickle.loads(pickle.dumps(function)), batches)

    model, (photos, _) = veduta.bundled(), generate_patterns(4)
    source = PhotoSource.from_stream([b"not a photo", *photos])
    context = ExecutionContext(1, map_pickled)
    error, *predictions = map_predictions(model, source, context, compute_digests=compute_digests)
    assert isinstance(error, veduta.PhotoError)
    scores = [prediction.scores for prediction in predictions]
    np.testing.assert_array_equal(scores, model.decision_function(photos))
    expected = [load_photo(photo).digest if compute_digests else None for photo in photos]
    assert [prediction.digest for prediction in predictions] == expected
