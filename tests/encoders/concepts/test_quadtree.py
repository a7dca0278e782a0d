import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from support.synthetic import COLOURS, LAYOUTS, generate_landscape, generate_landscapes
from veduta import ConceptTree, SceneClassifier, _native, load
from veduta.encoders.concepts.encoders import fit_concept_svms
from veduta.encoders.concepts.quadtree import ConceptTreeSettings
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import HistogramGridSpec
from veduta.features.preprocessing import PhotoLoader, Preprocessing

LOADER = PhotoLoader(Preprocessing(levels=1))


def generate_checkerboards(photo_count, seed):
    """Return photos of random materials on 1×1, 2×2 and 4×4 grids."""
    rng, photos = np.random.default_rng(seed), []
    for side in np.resize([1, 2, 4], photo_count):
        colours = rng.choice(list(COLOURS.values()), (side, side))
        pixels = colours.repeat(64 // side, axis=0).repeat(64 // side, axis=1)
        photos.append(rng.normal(pixels, 8).clip(0, 255).astype(np.uint8))
    return photos


def compute_histograms(photos):
    return ConceptTreeSettings().cells.compute_histograms(LOADER.load_batch(photos))


def label_recursively(tree, block, depth=0):
    """Return the labels and levels of a square `block` of histograms, as in the paper."""
    histogram = block.mean(axis=(0, 1))
    prototypes = tree.prototypes_[tree.levels_ <= depth + 1]
    distances = 1 - np.minimum(histogram, prototypes).sum(axis=1) / histogram.sum()
    if len(block) == 1 or (distances < tree.tau_).any():
        return np.multiply.outer([distances.argmin(), depth], np.ones(block.shape[:2], int))
    quarters = [np.split(half, 2, axis=1) for half in np.split(block, 2)]
    return np.block(
        [[label_recursively(tree, quarter, depth + 1) for quarter in half] for half in quarters]
    )


@pytest.fixture(scope="module")
def fitted_tree():
    return ConceptTree(3, tau=0.1).fit(generate_checkerboards(90, 0))


def test_sector_labels_match_the_recursion_of_the_paper(fitted_tree):
    photos = generate_checkerboards(18, 1)
    labels, depths = fitted_tree.predict(photos), fitted_tree.label_levels(photos) - 1
    assert set(depths.ravel()) == {0, 1, 2}
    for photo, block in enumerate(compute_histograms(photos)):
        assert np.array_equal([labels[photo], depths[photo]], label_recursively(fitted_tree, block))


def test_vectors_are_the_area_fractions_of_the_label_grid(fitted_tree):
    photos = generate_checkerboards(6, 2)
    grids, vectors = fitted_tree.predict(photos), fitted_tree.transform(photos)
    assert grids.shape == fitted_tree.label_levels(photos).shape == (6, 4, 4)
    fractions = (grids[..., None] == np.arange(len(fitted_tree.prototypes_))).mean(axis=(1, 2))
    assert np.allclose(vectors, fractions)
    assert fitted_tree.prototypes_.sum(axis=1) == pytest.approx(1)


def test_a_label_never_covers_two_materials(fitted_tree):
    rng = np.random.default_rng(3)
    materials = np.array(["sky", "grass", "sand", "sky"])
    (grid,) = fitted_tree.predict([generate_landscape(materials, rng)])
    assert all(len(set(materials[(grid == label).any(axis=1)])) == 1 for label in np.unique(grid))


def test_sectors_inherit_the_prototypes_of_whole_photos():
    rng = np.random.default_rng(0)
    photos = [generate_landscape([name], rng) for name in ["sky", "grass"] * 8]
    tree = ConceptTree(2).fit(photos)
    assert tree.levels_.tolist() == [1, 1]
    mixed = [generate_landscape(["sky", "grass"], rng)]
    assert (tree.label_levels(mixed) == 2).all()
    assert np.array_equal(tree.predict(mixed)[0, ::2, 0], tree.predict(photos[:2])[:, 0, 0])


@pytest.mark.parametrize(("rare_count", "level"), [(5, 2), (6, 1)])
def test_a_prototype_must_label_more_than_five_items(rare_count, level):
    rng = np.random.default_rng(0)
    photos = [generate_landscape([name], rng) for name in ["sky"] * 12 + ["sand"] * rare_count]
    assert (ConceptTree(2).fit(photos).label_levels(photos[-1:]) == level).all()


def test_grey_photos_are_separated_by_the_value_histogram():
    rng = np.random.default_rng(0)
    photos = [rng.normal(grey, 5, (64, 64)).astype(np.uint8) for grey in [48, 208] * 8]
    # With their constant hue and saturation counted, no distance could reach a third.
    tree = ConceptTree(2).fit(photos)
    (concepts,) = tree.model_.extractor.vocabularies
    tables = compute_histograms(photos[:2])[:, 0, 0], concepts.prototypes
    distances = _native.compute_intersection_distances(
        *(table[:, concepts.varying_bins].copy() for table in tables)
    )
    assert np.sort(distances) == pytest.approx(np.array([[0, 1], [0, 1]]), abs=0.05)


def test_back_projection_excludes_an_occluder():
    rng = np.random.default_rng(0)
    tree = ConceptTree(1).fit([generate_landscape(["grass"], rng) for _ in range(12)])
    photo = generate_landscape(["grass"], rng, side=96)[:64]
    photo[2:14, 2:10] = 230, 20, 200
    salience = tree.back_project(photo)
    assert salience.shape == (64, 96)
    assert salience[4:12, 4:8].max() < 0.1 < 0.9 < salience[32:].mean()
    with pytest.raises(ValueError, match="concept"):
        tree.back_project(photo, 7)


def test_cross_validation_rejects_an_uninformative_tau():
    photos, labels = generate_landscapes(12, 0)
    # With tau above every distance, one prototype labels every photo, so all vectors are equal.
    assert ConceptTree(1, tau=[1.5, 0.2]).fit(photos, labels).tau_ == 0.2
    with pytest.raises(ValueError, match="labels"):
        ConceptTree(tau=[0.1, 0.2]).fit(photos)


@pytest.mark.parametrize(
    "settings", [{}, {"texture": True, "use_masks": False, "max_level": 2, "tau": 0.1}]
)
def test_concept_tree_works_in_a_pipeline_and_after_pickling(settings):
    pipeline = make_pipeline(ConceptTree(**settings), SVC()).fit(*generate_landscapes(10, 0))
    assert pipeline.score(*generate_landscapes(3, 1)) == 1
    assert pickle.loads(pickle.dumps(pipeline)).score(*generate_landscapes(3, 1)) == 1


@pytest.mark.parametrize("preset", ["perina2010", "perina2010-svm"])
@pytest.mark.filterwarnings("ignore:.*zero standard deviation", "ignore:.*divide")
def test_perina_presets_match_nearest_centroid_and_have_additive_evidence(preset, tmp_path):
    photos, held_out = generate_checkerboards(45, 0), generate_checkerboards(20, 1)
    labels = [list(LAYOUTS)[photo.mean(axis=(0, 1)).argmax()] for photo in photos]
    SceneClassifier(preset).fit(photos, labels).save(tmp_path / "model.veduta")
    model = load(tmp_path / "model.veduta")
    vectors = model.transform(photos + held_out)
    expected = NearestCentroid().fit(vectors[:45], labels).predict(vectors[45:])
    assert model.predict(held_out).tolist() == expected.tolist()
    explanation = model.explain(held_out[2])
    assert explanation.evidence_map.sum() + explanation.bias == pytest.approx(
        explanation.score, abs=1e-3
    )


def test_concept_svm_labels_match_scikit_learn():
    cells, batch = HistogramGridSpec(10), LOADER.load_batch(generate_checkerboards(6, 0))
    rows = cells.compute_grids(batch).reshape(600, -1)
    labels = rows[::5, :18].argmax(axis=1) // 5
    svms = fit_concept_svms(cells, rows[::5], labels, {"C": [3], "gamma": [2]})
    grids = FeatureExtractor.from_encoders(LOADER, [svms]).label_sectors(batch)
    scores = [
        SVC(C=3, gamma=2).fit(rows[::5], labels == label).decision_function(rows)
        for label in range(3)
    ]
    assert np.array_equal(np.ravel([grid.labels for grid in grids]), np.argmax(scores, axis=0))


@pytest.mark.parametrize(
    "photos",
    [
        [np.full((40, 30, 3), (10, 200, 30), np.uint8)] * 9,
        [np.zeros((1, 1), np.uint8)],
        [np.full((5, 300), grey, np.uint8) for grey in (0, 100, 255)],
        generate_checkerboards(2, 0),
    ],
    ids=["one colour", "one pixel", "flat greys", "two photos"],
)
@pytest.mark.parametrize("max_level", [1, 3])
def test_area_fractions_of_degenerate_photos_sum_to_one(photos, max_level):
    tree = ConceptTree(max_level=max_level).fit(photos)
    assert tree.transform(photos + generate_checkerboards(2, 1)).sum(axis=1) == pytest.approx(1)
    assert np.isfinite(tree.back_project(photos[0])).all()


@pytest.mark.parametrize("setting", [{"n_prototypes": 0}, {"max_level": 9}, {"tau": np.nan}])
def test_concept_tree_rejects_invalid_parameters(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ConceptTree(**setting).fit(generate_checkerboards(2, 0))


def test_transform_requires_a_fitted_tree():
    with pytest.raises(NotFittedError):
        ConceptTree().transform(generate_checkerboards(1, 0))
