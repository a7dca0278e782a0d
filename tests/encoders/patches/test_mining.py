import pickle

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from support.synthetic import generate_shape_photos
from veduta import PatchMiner, SceneClassifier, contours, load
from veduta.encoders.patches.corpus import Corpus, PatchSpace, PhotoSplit, WindowIndices
from veduta.encoders.patches.detectors import ExemplarDetectorSettings
from veduta.encoders.patches.seeding import score_contour_density
from veduta.features.feature_maps import PixelCells
from veduta.features.preprocessing import PhotoLoader, Preprocessing

HOG = PixelCells("hog", cell_size=8)
WINDOW_SIZE = 8
PHOTOS, LABELS, BOXES = generate_shape_photos(10, seed=0)
HELD_OUT = generate_shape_photos(5, seed=1)[:2]


def create_miner(**settings):
    return PatchMiner(**{"n_patches": 4, "n_candidates": 30, "n_negatives": 300, **settings})


def compute_intersection_area(boxes, other):
    sides = np.minimum(boxes[..., 2:], other[..., 2:]) - np.maximum(boxes[..., :2], other[..., :2])
    return sides.clip(0).prod(axis=-1)


@pytest.mark.parametrize("detector", ["whitened", "exemplar"])
@pytest.mark.parametrize("seeding", ["contour", "gradient"])
@pytest.mark.slow
def test_patch_miner_localises_discriminative_shapes(detector, seeding):
    patches = create_miner(detector=detector, seeding=seeding)
    assert make_pipeline(patches, LinearSVC()).fit(PHOTOS, LABELS).score(*HELD_OUT) > 0.9
    assert patches.detector_classes_.tolist() == np.unique(LABELS).repeat(4).tolist()
    photos, boxes = patches.example_photos_[::4, :4], patches.example_boxes_[::4, :4]
    assert (LABELS[photos] == patches.classes_[:, None]).all()
    assert (compute_intersection_area(boxes, BOXES[photos]) > 0).all()


@pytest.mark.parametrize("detector", ["whitened", "exemplar"])
@pytest.mark.parametrize("seeding", ["cells", "random"])
@pytest.mark.slow
def test_contrast_invariant_seeding_separates_textures(detector, seeding):
    rng, labels = np.random.default_rng(0), np.arange(16) % 2
    stripes = 128 + 40 * np.sin(np.arange(64) / 2)
    photos = [
        rng.normal(stripes[:, None] if label else stripes, 9, (64, 64)).astype(np.uint8)
        for label in labels
    ]
    pipeline = make_pipeline(create_miner(detector=detector, seeding=seeding), LinearSVC())
    assert pipeline.fit(photos[:10], labels[:10]).score(photos[10:], labels[10:]) == 1


def test_contour_seeds_maximise_contour_pixel_count():
    batch = PhotoLoader(Preprocessing()).load_batch(PHOTOS[-1:])
    pixels, (windows,) = batch[0].copy_pixels(), HOG.extract_windows(batch, WINDOW_SIZE)
    boxes, is_contour = windows.get_boxes(), contours(pixels) > 0.7
    corners = np.rint(boxes * 256).astype(int)
    counts = np.array(
        [is_contour[top:bottom, left:right].sum() for left, top, right, bottom in corners]
    )
    scores = score_contour_density(pixels, windows)
    assert np.array_equal(np.isfinite(scores), counts > 0)
    seeds = ExemplarDetectorSettings().select_seeds(boxes, scores, 20, np.random.default_rng(0))
    assert (corners[seeds, 2:] - corners[seeds, :2] == 64).all()
    assert counts[seeds[0]] == counts[corners[:, 2] - corners[:, 0] == 64].max()
    assert (np.diff(counts[seeds]) <= 0).all()
    intersections = compute_intersection_area(corners[seeds, None], corners[seeds])[
        np.triu_indices(len(seeds), 1)
    ]
    assert len(seeds) > 1 and (intersections / (2 * 64 * 64 - intersections) <= 0.5).all()


def test_hard_negative_mining_approaches_the_svm_of_all_windows():
    batch = PhotoLoader(Preprocessing(area=96 * 96, levels=4)).load_batch(PHOTOS)
    space = PatchSpace(WINDOW_SIZE)
    indices = np.arange(30)
    descriptors = space.compute_descriptors(HOG.extract_windows(batch, WINDOW_SIZE))
    corpus = Corpus(space, descriptors, indices // 10, indices, PhotoSplit(indices, indices))
    seed = WindowIndices(
        np.array([0]),
        np.array([HOG.extract_windows(batch, WINDOW_SIZE)[0].compute_energies().argmax()]),
    )
    negatives = [photo.dequantise_windows(range(len(photo))) for photo in descriptors[10:]]
    rows = np.vstack([corpus.gather_descriptors(seed), *negatives])
    svm = SVC(kernel="linear", class_weight={1: 0.5, 0: 0.01}).fit(rows, np.arange(len(rows)) < 1)

    def compute_cosine(settings):
        (weights,) = settings.train_detectors(corpus, 0, seed, np.random.default_rng(0)).weights
        return weights @ svm.coef_[0] / np.linalg.norm(weights) / np.linalg.norm(svm.coef_)

    assert compute_cosine(ExemplarDetectorSettings(30)) + 0.02 < compute_cosine(
        ExemplarDetectorSettings(30, n_mining_rounds=1)
    )
    assert compute_cosine(ExemplarDetectorSettings(8000)) > 0.99


@pytest.mark.slow
def test_yang2016_sums_the_standardised_best_scores_of_a_class(tmp_path):
    photos, labels, _ = generate_shape_photos(10, seed=0)
    held_out, expected_labels, _ = generate_shape_photos(4, seed=1)
    SceneClassifier("yang2016").fit(photos, labels).save(tmp_path / "model.veduta")
    model = load(tmp_path / "model.veduta")
    (patches,) = model.extractor.serialise_encoders()
    cells = PixelCells(**{key: value for key, value in patches["cells"].items() if key != "$type"})
    descriptors = PatchSpace(WINDOW_SIZE).compute_descriptors(
        cells.extract_windows(model.loader.load_batch(held_out), WINDOW_SIZE)
    )
    best = np.array(
        [
            (photo.dequantise_windows(range(len(photo))) @ patches["detectors"].T).max(axis=0)
            for photo in descriptors
        ]
    )
    membership, pooling = patches["classes"][:, None] == np.arange(3), patches["pooling"]
    sums = (best - pooling["means"]) / pooling["deviations"] @ membership / len(membership) ** 0.5
    assert np.allclose(model.decision_function(held_out), sums, atol=0.1)
    assert (model.predict(held_out) == expected_labels).mean() > 0.9
    explanation = model.explain(held_out[0])
    assert explanation.evidence_map.sum() + explanation.bias == pytest.approx(
        explanation.score, abs=1e-3
    )


@pytest.mark.parametrize("settings", [{}, {"detector": "exemplar", "n_mining_rounds": 1}])
@pytest.mark.slow
def test_patch_miner_is_invariant_to_thread_count_and_pickling(settings):
    serial, parallel = (
        create_miner(n_jobs=n_jobs, **settings).fit(PHOTOS[::2], LABELS[::2]) for n_jobs in (1, 2)
    )
    vectors = serial.transform(PHOTOS[:3])
    assert np.array_equal(vectors, parallel.transform(PHOTOS[:3]))
    assert np.array_equal(vectors, pickle.loads(pickle.dumps(serial)).transform(PHOTOS[:3]))


def test_patch_miner_uses_a_custom_seed_scorer():
    def score_top_left(pixels, windows):
        return np.where(windows.get_boxes()[:, :2].max(axis=1) < 0.1, 0, -np.inf)

    patches = create_miner(detector="exemplar", seeding=score_top_left).fit(
        PHOTOS[::5], LABELS[::5]
    )
    assert patches.example_boxes_[:, 0, :2].max() < 0.1


@pytest.mark.parametrize("detector", ["whitened", "exemplar"])
@pytest.mark.parametrize(
    ("photos", "labels"),
    [
        ([np.zeros((50, 50), np.uint8)] * 4, [0, 0, 1, 1]),
        ([np.full((1, 1), 9, np.uint8), PHOTOS[0][:3]], [0, 1]),
        (PHOTOS[:11], LABELS[:11]),
    ],
    ids=["flat", "tiny", "single-photo class"],
)
@pytest.mark.slow
def test_degenerate_photos_give_finite_vectors(detector, photos, labels):
    patches = create_miner(detector=detector, seeding="contour", n_mining_rounds=1).fit(
        photos, labels
    )
    assert np.isfinite(patches.transform(PHOTOS[:2])).all()
    assert set(patches.detector_classes_) == set(labels)


@pytest.mark.parametrize(
    "setting",
    [
        {"n_patches": 0},
        {"seeding": "corners"},
        {"seeding": lambda pixels, windows: [1.0]},
        {"detector": "deep"},
        {"criterion": None},
        {"window": 30},
    ],
)
def test_patch_miner_rejects_invalid_parameters(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        create_miner(**setting).fit(PHOTOS[::10], LABELS[::10])


def test_patch_miner_rejects_a_single_class():
    with pytest.raises(ValueError, match="only one class"):
        create_miner().fit(PHOTOS[:3], LABELS[:3])
