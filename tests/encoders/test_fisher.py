import numpy as np
import veduta
from skimage.feature import fisher_vector
from sklearn.datasets import load_sample_image
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from support.patterns import generate_patterns
from veduta.features.feature_maps import PixelCells
from veduta.features.pca import Projection

PHOTO = load_sample_image("china.jpg")


def test_fisher_vector_agrees_with_scikit_image():
    encoder = veduta.FisherEncoder(8, bands=1, mirror=False).fit([PHOTO, PHOTO[::2, ::2]])
    (fisher,) = encoder.extractor_.serialise_encoders()
    crop = PHOTO[100:, 200:]
    batch = encoder.extractor_.loader.load_batch([crop])
    windows = PixelCells("gradients").extract_windows(batch, fisher["window"], fisher["stride"])
    projection = Projection(**fisher["projection"]).to_native(fisher["window"])
    (descriptors,) = projection.project_windows(windows)
    mixture = GaussianMixture(8, covariance_type="diag")
    mixture.weights_, mixture.means_ = encoder.weights_, encoder.means_
    mixture.covariances_, mixture.precisions_cholesky_ = (
        encoder.deviations_**2,
        1 / encoder.deviations_,
    )
    # scikit-image starts with the weights' gradients, and negates those of the deviations.
    raw = fisher_vector(descriptors, mixture)[8:].reshape(2, 8, -1)
    raw = np.stack([raw[0], -raw[1]], axis=1).ravel()
    expected = np.sign(raw) * np.sqrt(np.abs(raw) / np.abs(raw).sum())
    assert encoder.transform([crop])[0] @ expected > 0.999


def test_fisher_vector_is_invariant_to_horizontal_flips():
    image = PHOTO[:256, :256]
    original, mirrored, other = (
        veduta.FisherEncoder(16).fit([PHOTO]).transform([image, image[:, ::-1], image[::-1]])
    )
    assert original @ mirrored > 0.9 > original @ other


def test_fisher_encoder_works_in_a_pipeline():
    pipeline = make_pipeline(veduta.FisherEncoder(4), LogisticRegression()).fit(
        *generate_patterns(4)
    )
    assert pipeline.score(*generate_patterns(3, seed=1)) == 1
