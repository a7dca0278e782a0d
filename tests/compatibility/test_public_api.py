"""The public API: its docstrings and their examples, and the conventions that it shares."""

import doctest
import inspect
import pkgutil
import shutil
from importlib import import_module

import numpy as np
import pytest
import veduta
from numpydoc.docscrape import NumpyDocString
from sklearn.base import TransformerMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import FeatureUnion
from support.patterns import generate_patterns
from write_api import list_members

PUBLIC = {name: target for name in veduta.__all__ if callable(target := getattr(veduta, name))}
MAIN_METHODS = {"fit", "predict", "transform", "classify", "explain", "build", "search"}
TRANSFORMERS = [
    veduta.SceneClassifier("perina2010"),
    veduta.FisherEncoder(2, n_dimensions=8),
    veduta.PatchMiner(2, n_candidates=10),
    veduta.ConceptTree(2),
    veduta.SketchTokens(grid=(1, 2)),
]
PHOTOS, LABELS = generate_patterns(2)


def find_doctests():
    for module in pkgutil.walk_packages(veduta.__path__, "veduta."):
        if module.name != "veduta.__main__":
            tests = doctest.DocTestFinder().find(import_module(module.name))
            yield from (test for test in tests if test.examples)


CALLABLES = PUBLIC | {
    f"{class_name}.{name}": member
    for class_name, owner in PUBLIC.items()
    if inspect.isclass(owner)
    for name, member in list_members(owner)
    if callable(member)
}


def list_parameters(target):
    if inspect.isclass(target) and not inspect.isfunction(target.__init__):
        return []
    return [
        parameter
        for parameter in inspect.signature(target).parameters.values()
        if parameter.name != "self"
    ]


@pytest.fixture(scope="module")
def doctest_environment(stripes, siglip_directory, tmp_path_factory):
    """The global names that a doctest may consume, and its working directory."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(stripes, directory / "labelled")
    (directory / "survey").mkdir()
    shutil.copy(stripes / "level" / "00.jpg", directory / "survey" / "0012.jpg")
    data = veduta.read_labelled(directory / "labelled")
    model = veduta.SceneClassifier().fit(data.paths, data.labels).model_
    return {
        "veduta": veduta,
        "photos": data.paths,
        "labels": data.labels,
        "model": model,
        "siglip_directory": siglip_directory,
    }, directory


@pytest.mark.parametrize("example", list(find_doctests()), ids=lambda example: example.name)
@pytest.mark.slow
def test_docstring_example_runs(example, doctest_environment, tmp_path, monkeypatch):
    global_names, directory = doctest_environment
    example.globs |= global_names
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "work"))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    output = []
    assert not runner.run(example, out=output.append).failed, "".join(output)


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example(name):
    assert ">>>" in "".join(NumpyDocString(inspect.getdoc(PUBLIC[name]))["Examples"])


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_matches_signature(name):
    target, (owner, _, method) = CALLABLES[name], name.partition(".")
    parameters = list_parameters(target)
    assert not [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    text = inspect.getdoc(target)
    assert text, "it has no docstring"
    sections = NumpyDocString(text)
    if not sections["Parameters"] and parameters:
        if inspect.isclass(target):
            # A result type, which users do not construct.
            assert sections["Attributes"] and not hasattr(target, "fit")
        else:
            assert method, "it has no Parameters"
            others = [other for other in dir(PUBLIC[owner]) if f"`{other}`" in text]
            assert method not in MAIN_METHODS or others, "it has no Parameters, and names no method"
        return
    documented = [part for row in sections["Parameters"] for part in row.name.split(", ")]
    assert documented == [parameter.name for parameter in parameters]
    if not inspect.isclass(target) and (parameters or not method):
        returns = inspect.signature(target).return_annotation not in (None, "None")
        assert bool(sections["Returns"] or sections["Yields"]) == returns


def capture_report(report):
    def write_and_read(model, path):
        report(model, path)
        return path.read_bytes()

    return write_and_read


MODEL_CONSUMERS = {
    "evaluate": ("scenes", lambda model, _: veduta.evaluate(model, PHOTOS, LABELS).summary()),
    "explanation_report": (
        "scenes",
        capture_report(lambda model, path: veduta.explanation_report(model, PHOTOS[:1], path)),
    ),
    "model_report": ("scenes concepts contours", capture_report(veduta.model_report)),
    "concept_report": (
        "concepts",
        capture_report(lambda model, path: veduta.concept_report(model, PHOTOS[:2], path)),
    ),
    "contours": ("contours", lambda model, _: veduta.contours(PHOTOS[0], model=model)),
    "SketchTokens": (
        "contours",
        lambda model, _: veduta.SketchTokens(model=model).fit_transform(PHOTOS[:1]),
    ),
    "map_mosaic": ("scenes", lambda model, _: veduta.map_mosaic(PHOTOS[0], model, 90).labels),
    "SceneIndex.build": (
        "scenes concepts",
        lambda model, _: [
            match.similarity
            for match in veduta.SceneIndex.build(PHOTOS, model).search(PHOTOS[0], 3)
        ],
    ),
}


@pytest.fixture(scope="module")
def estimators():
    unfitted = {
        "scenes": veduta.SceneClassifier("fast"),
        "concepts": veduta.ConceptTree(2),
        "contours": veduta.SketchTokens(),
    }
    return {kind: estimator.fit(PHOTOS, LABELS) for kind, estimator in unfitted.items()}


def test_model_consumer_list_is_complete():
    consumers = {
        name
        for name, target in CALLABLES.items()
        if any(parameter.name == "model" for parameter in list_parameters(target))
    }
    assert consumers - {"Evaluation", "SceneIndex", "Review"} == set(MODEL_CONSUMERS)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name, (kinds, _) in MODEL_CONSUMERS.items() for kind in kinds.split()],
)
@pytest.mark.slow
def test_model_consumer_accepts_a_fitted_estimator(name, kind, estimators, tmp_path):
    (_, consume), estimator, path = MODEL_CONSUMERS[name], estimators[kind], tmp_path / "page.html"
    np.testing.assert_equal(consume(estimator, path), consume(estimator.model_, path))
    with pytest.raises(ValueError, match="not fitted"):
        consume(clone(estimator), path)


def test_transformer_list_is_complete():
    kinds = {kind for kind in PUBLIC.values() if inspect.isclass(kind)}
    assert {kind for kind in kinds if issubclass(kind, TransformerMixin)} == set(
        map(type, TRANSFORMERS)
    )


@pytest.mark.parametrize(
    "transformer", TRANSFORMERS, ids=lambda estimator: type(estimator).__name__
)
@pytest.mark.slow
def test_a_transformer_names_its_columns(transformer):
    with pytest.raises(NotFittedError):
        transformer.get_feature_names_out()
    fitted_transformer = clone(transformer).fit(PHOTOS, LABELS)
    vectors, columns = (
        fitted_transformer.transform(PHOTOS),
        fitted_transformer.get_feature_names_out().tolist(),
    )
    assert len(set(columns)) == vectors.shape[1]
    fitted_transformer.set_output(transform="pandas")
    for table in (
        fitted_transformer.transform(iter(PHOTOS)),
        clone(fitted_transformer).fit_transform(PHOTOS, LABELS),
    ):
        assert table.columns.tolist() == columns
        np.testing.assert_array_equal(table, vectors)


@pytest.mark.parametrize(
    "transformer", TRANSFORMERS, ids=lambda estimator: type(estimator).__name__
)
@pytest.mark.slow
def test_fit_transform_takes_a_generator(transformer):
    expected = clone(transformer).fit_transform(PHOTOS, LABELS)
    np.testing.assert_array_equal(clone(transformer).fit_transform(iter(PHOTOS), LABELS), expected)


@pytest.mark.slow
def test_feature_union_gives_one_table_with_the_input_index(stripes):
    import pandas as pd

    data = veduta.read_labelled(stripes)
    photos = pd.DataFrame({"path": data.paths})[::6]
    union = FeatureUnion(
        [(type(estimator).__name__, clone(estimator)) for estimator in TRANSFORMERS]
    )
    table = union.set_output(transform="pandas").fit_transform(photos, data.labels[::6])
    assert table.index.equals(photos.index)
    assert table.columns.tolist() == union.get_feature_names_out().tolist()
    for name, transformer in union.transformer_list:
        np.testing.assert_array_equal(table.filter(like=f"{name}__"), transformer.transform(photos))
