"""Native functions never panic on generated arguments: they return, or raise `ValueError`."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import veduta
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from veduta import _native

SIZES = st.sampled_from([0, 1, 2, 3, 4, 16, 32])
COUNTS = st.sampled_from([0, 1, 2, 3, 8, 65, 2**31, 2**63])
NUMBERS = st.floats(width=32) | st.floats(0.125, 0.875, width=32)
PIXELS = arrays(np.uint8, st.tuples(SIZES, SIZES, st.integers(0, 4)))
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "formats" / "1"
KINDS = ["hog", "gradients", "ridges", "patterns", "colours", "colour gradients", ""]
PREPROCESSING = {
    "area": 4096,
    "enlarge": True,
    "levels": 4,
    "per_octave": 2,
    "colour_gradients": False,
    "grey": False,
}
SECTORS = {
    "$type": "sectors",
    "side": 2,
    "bins": (2, 1, 1),
    "colour_weight": 1,
    "texture_levels": (),
}
HOG = {"$type": "pixels", "kind": "hog", "levels": (0, 3), "cell_size": 8, "noise": 0}
NETWORK = {"$type": "network", "name": "given", "size": (8, 8)}
BACKGROUND = {
    "n_prototypes": 2,
    "max_iter": 3,
    "tol": 1e-4,
    "n_init": 1,
    "use_masks": True,
    "min_deviation": 0.05,
    "robust_start": False,
}
many_examples = settings(max_examples=200)

pytestmark = pytest.mark.slow


def ignore_progress(*_):
    return None


def corrupt_fields(fields, **strategies):
    """Return a strategy for `fields` with up to two replaced by any value of their type."""
    by_type = {
        bool: st.booleans(),
        int: COUNTS,
        float: NUMBERS,
        tuple: st.lists(COUNTS, max_size=3),
    }
    choices = {name: by_type.get(type(value), st.just(value)) for name, value in fields.items()}
    changes = st.one_of(
        st.tuples(st.just(name), strategy) for name, strategy in (choices | strategies).items()
    )
    return st.lists(changes, max_size=2).map(lambda changes: fields | dict(changes))


@st.composite
def generate_photo(draw, cells=None):
    """A prepared photo whose mock network returns `cells`."""
    shape = st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]))
    networks = {"given": SimpleNamespace(run=lambda _: cells)}
    return _native.Photo(draw(arrays(np.uint8, shape)), PREPROCESSING, networks)


@cache
def load_fixture(name="every-encoder"):
    return veduta.load(FIXTURE_DIRECTORY / f"{name}.veduta")


def generate_array(*shape):
    """Return a strategy for float32 arrays, usually of `shape`, in which `None` is any length."""
    expected_shape = st.tuples(*(SIZES if side is None else st.just(side) for side in shape))
    return arrays(
        np.float32,
        st.one_of(expected_shape, expected_shape, expected_shape, st.tuples(*[SIZES] * len(shape))),
        elements=NUMBERS,
    )


@many_examples
@given(
    PIXELS,
    COUNTS,
    st.tuples(COUNTS, COUNTS),
    st.tuples(COUNTS, COUNTS, COUNTS),
    st.booleans(),
)
def test_image_functions_never_panic(pixels, count, grid, bins, flag):
    with suppress(ValueError):
        assert _native.compute_hog(pixels, count).shape[2] == 31
    with suppress(ValueError):
        assert _native.resize_image(pixels, 5, count % 9).shape[:2] == (max(count % 9, 1), 5)
    with suppress(ValueError):
        assert _native.compute_hsv_histograms(pixels, grid, bins, flag).shape[:2] == grid
    with suppress(ValueError):
        assert _native.compute_fingerprint(pixels).dtype == np.uint8
    with suppress(ValueError):
        assert (
            _native.find_same_views(np.tile(_native.compute_thumbnail(pixels), (3, 1))).shape[1]
            == 2
        )
    with suppress(ValueError):
        assert _native.find_same_views(pixels.reshape(-1, 1024)).shape[1] == 2
    with suppress(ValueError):
        assert _native.find_near_duplicates(pixels.reshape(-1, 256)).ndim == 1


@many_examples
@given(st.data())
def test_photo_and_feature_maps_never_panic(data):
    draw = data.draw
    boxes = st.lists(st.tuples(*[NUMBERS] * 4), max_size=2)
    with suppress(ValueError):
        photo = _native.Photo(draw(PIXELS), draw(corrupt_fields(PREPROCESSING, ignore=boxes)), {})
        assert photo.copy_pixels().size and photo.measure_structure() >= 0
        assert len(load_fixture().native.classify_batch([photo])) == 1
    photo = draw(generate_photo(draw(generate_array(None, None, 4))))
    for source in (
        corrupt_fields(HOG, kind=st.sampled_from(KINDS), noise=NUMBERS),
        corrupt_fields(SECTORS, colour_weight=NUMBERS),
        corrupt_fields(NETWORK, size=st.tuples(COUNTS, COUNTS)),
    ):
        cells = draw(source)
        with suppress(ValueError):
            assert len(photo.get_grids(cells)) == len(cells.get("levels", [0]))
            assert len(_native.extract_windows([photo], cells, draw(COUNTS), draw(COUNTS), 1)) == 1
        with suppress(ValueError):
            assert photo.get_histograms(cells).shape[:2] == (cells["side"],) * 2
    photo.release_grids()


TREES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | generate_array(None, 2),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.dictionaries(st.sampled_from(["$type", "$tensor", "$bytes", "a", "a.0", ""]), parts)
    ),
    max_leaves=6,
)


@many_examples
@given(TREES, st.sampled_from(["", "/a", "/0", "a", "/a/0", "/~"]), st.booleans())
def test_arbitrary_documents_are_rejected_as_models(tree, pointer, flag):
    try:
        document = _native.Document(tree, flag)
    except OverflowError:
        return
    with suppress(ValueError):
        document.get(pointer, flag)
    for operation in (
        document.to_bytes,
        lambda: _native.SceneModel(document),
        lambda: _native.FeatureExtractor(document, pointer),
    ):
        with pytest.raises(ValueError):
            operation()


@many_examples
@given(st.data(), st.lists(generate_photo(), max_size=3), st.none() | COUNTS, st.none() | COUNTS)
def test_fitted_model_and_extractor_never_panic(data, batch, index, versus):
    model, extractor = load_fixture().native, load_fixture().extractor.native
    assert len(model.classify_batch(batch)) == len(extractor.encode_batch(batch)) == len(batch)
    with suppress(ValueError):
        assert len(extractor.label_sectors(batch, index or 0)) == len(batch)
    with suppress(ValueError):
        assert model.compute_probabilities(data.draw(generate_array(1, extractor.length))).sum(
            axis=1
        ) == pytest.approx(1)
    for photo in batch[:1]:
        with suppress(ValueError):
            assert np.isfinite(model.explain_photo(photo, index, versus)["score"])
        for name in ("every-encoder", "perina2010"):
            with suppress(ValueError):
                salience = load_fixture(name).extractor.native.back_project(photo, index)
                assert salience.shape == photo.copy_pixels().shape[:2]


@many_examples
@given(st.data())
def test_arbitrary_network_output_never_panics(data):
    model = load_fixture("backbone")
    cells = data.draw(generate_array(None, None, model.extractor.encoders[0].length))
    networks = dict.fromkeys(model.loader.networks, SimpleNamespace(run=lambda _: cells))
    photo = _native.Photo(np.zeros((9, 9, 3), np.uint8), PREPROCESSING, networks)
    with suppress(ValueError):
        assert np.isfinite(model.native.explain_photo(photo, None, None)["score"])


@many_examples
@given(st.data(), st.integers(0, 3), st.integers(0, 3), st.integers(0, 17))
def test_windows_and_detectors_never_panic(data, size, stride, odd):
    draw, depth = data.draw, size * size * 4
    with suppress(ValueError):
        values = st.floats(-1e30, 1e30).map(np.float32)
        cells = draw(arrays(np.float32, st.tuples(SIZES, SIZES, st.just(4)), elements=values))
        (windows,) = _native.extract_windows(
            [draw(generate_photo(cells))], NETWORK, size, stride, 1
        )
        assert len(windows.compute_energies()) == len(windows.get_boxes()) == len(windows)
        with suppress(ValueError):
            assert (
                _native.paint_boxes(
                    windows.get_boxes(),
                    draw(generate_array(len(windows))),
                    draw(SIZES),
                    draw(COUNTS),
                ).ndim
                == 2
            )
        projection = None
        with suppress(ValueError):
            projection = _native.Projection(
                draw(generate_array(depth, 16)),
                draw(generate_array(3, 16)),
                size,
                draw(st.none() | NUMBERS),
            )
            assert len(projection.project_windows([windows])[0]) == len(windows)
        with suppress(ValueError):
            assert windows.dequantise_windows([draw(COUNTS)]).shape == (1, depth)
        (photo,) = _native.compute_descriptors([windows], projection, draw(NUMBERS))
        bank = _native.Detectors(
            draw(generate_array(3, 16 if projection else depth)),
            1 if projection else size,
            odd if projection else 0,
        )
        assert bank.find_best_in_photo([photo])[1].max() < len(photo)
        assert bank.find_top_matches([photo], draw(COUNTS), draw(NUMBERS))[1].max() < len(photo)
        assert len(photo.dequantise_windows([draw(COUNTS)])) == 1


@many_examples
@given(st.data(), st.booleans())
def test_mixture_functions_never_panic(data, masks):
    draw = data.draw
    foreground = {
        "peculiarity": generate_array(2, 4),
        "means": generate_array(4),
        "deviations": generate_array(4),
    }
    valid_fields = {
        "peculiarity": np.full((2, 4), 0.5, "f"),
        "means": np.ones(4, "f"),
        "deviations": np.ones(4, "f"),
    }
    mixture = draw(
        corrupt_fields(
            {
                "weights": np.ones(2, "f"),
                "means": np.eye(2, 4, dtype="f"),
                "deviations": np.ones((2, 4), "f"),
            },
            weights=generate_array(2),
            means=generate_array(2, 4),
            deviations=generate_array(2, 4),
        )
    ) | {"occlusion": draw(corrupt_fields(valid_fields, **foreground)) if masks else None}
    rows, seed = draw(generate_array(None, 4)), draw(COUNTS)
    # Any index of iterations is valid, and takes as long as it asks for.
    runs = st.integers(0, 3)
    fit = SimpleNamespace(**draw(corrupt_fields(BACKGROUND, max_iter=runs, n_init=runs)))
    with suppress(ValueError):
        assert (
            len(_native.compute_log_joint(mixture, rows))
            == len(_native.compute_masks(mixture, rows))
            == len(rows)
        )
    for start in (None, mixture):
        with suppress(ValueError):
            assert _native.fit_background(rows, fit, seed, ignore_progress, start)["free_energy"]
    with suppress(ValueError):
        assert _native.estimate_deviation_floor(rows, draw(COUNTS), masks, seed) > 0
    with suppress(ValueError):
        vocabulary = _native.fit_vocabulary(
            rows, draw(COUNTS), count := draw(COUNTS), seed, ignore_progress
        )
        assert vocabulary["means"].shape == (count, rows.shape[1])
    with suppress(ValueError):
        histograms, sectors = (
            draw(generate_array(3, 2, 2, 4)),
            draw(corrupt_fields(SECTORS, colour_weight=NUMBERS)),
        )
        assert _native.fit_concept_tree(
            histograms, sectors, draw(NUMBERS), fit, seed, ignore_progress
        )["levels"]


@many_examples
@given(st.data())
def test_vector_store_and_ridge_never_panic(data):
    draw = data.draw
    block = corrupt_fields(
        {"length": 2, "weight": 1.0, "equalise_variance": False, "supervised": False}
    )
    with suppress(ValueError):
        store = _native.VectorStore([draw(block), draw(block)], draw(COUNTS))
        store.extend(draw(generate_array(4, 4)))
        assert len(store.compute_standardisation()["mean"]) == store.read_rows([]).shape[1]
        with suppress(ValueError):
            assert len(store.read_rows([draw(COUNTS)])) == 1
        with suppress(ValueError):
            folds = draw(st.lists(st.integers(-1, 2), min_size=4, max_size=5))
            similarities = store.compute_held_out_similarities(folds, draw(COUNTS))
            assert (
                _native.compute_in_distribution_scores(
                    draw(generate_array(4, 2)), similarities, [0, 0], [1], 0
                ).ndim
                == 1
            )

        def generate_row_values(values):
            return st.lists(values, min_size=len(store), max_size=len(store)) | st.lists(values)

        valid_fields = {
            "class_count": 2,
            "labels": [0, 1, 0, 1],
            "penalties": [0.1] * 4,
            "folds": [0, 0, 1, 1],
            "is_mined": [False] * 4,
        }
        problem = draw(
            corrupt_fields(
                valid_fields,
                labels=generate_row_values(COUNTS),
                penalties=generate_row_values(NUMBERS),
                folds=generate_row_values(st.integers(-1, 2**62)),
                is_mined=generate_row_values(st.booleans()),
            )
        )
        fit = store.fit_ridge(
            **problem, max_exact_rows=draw(COUNTS), seed=0, on_progress=ignore_progress
        )
        assert fit["held_out_scores"].shape == (len(store), problem["class_count"])


@many_examples
@given(st.data())
def test_products_and_solvers_never_panic(data):
    draw = data.draw
    left, right = draw(generate_array(None, 4)), draw(generate_array(4, None))
    assert _native.compute_gram(left).shape == (len(left),) * 2
    with suppress(ValueError):
        assert (
            _native.multiply_matrices(left, right).shape
            == _native.PackedMatrix(right).multiply(left).shape
        )
    with suppress(ValueError):
        assert len(
            _native.compute_intersection_distances(left, draw(generate_array(None, 4)))
        ) == len(left)
    with suppress(ValueError):
        assert len(
            _native.suppress_non_maxima(
                left, draw(generate_array(len(left))), draw(NUMBERS), draw(COUNTS)
            )
        ) <= len(left)
    with suppress(ValueError):
        vectors, query = (draw(arrays(np.int8, st.tuples(*[SIZES] * axes))) for axes in (2, 1))
        assert len(_native.compute_cosines(vectors, query)) == len(vectors)
    with suppress(ValueError):
        problem = np.array([0], np.uintp), np.array([1, draw(SIZES)], np.uintp)
        assert len(_native.fit_exemplars(left, [problem], (draw(NUMBERS), 0.01), 1e-3)) == 1
