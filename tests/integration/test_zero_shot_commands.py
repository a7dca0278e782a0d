"""Zero-shot sorting, its cascade and text search, with a tiny network that recognises colours."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import veduta
from support.commands import run_veduta
from support.tiny_siglip import generate_swatch, write_swatches
from veduta.data.class_names import read_classes

CLASSES = "red,green,blue,yellow"

pytestmark = pytest.mark.slow


def parse_rows(text):
    return list(csv.DictReader(text.splitlines()))


def read_rows(path):
    return parse_rows(path.read_text("utf-8-sig"))


def parse_colour(path):
    return Path(path).name.partition("-")[0]


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    counts = {"red": 150, "green": 130, "blue": 100, "grey": 40}
    return write_swatches(tmp_path_factory.mktemp("zero_shot") / "photos", counts)


@pytest.fixture(scope="module")
def sort_stderr(collection, siglip_directory):
    """The messages of `veduta sort`, whose outputs are written beside `collection`."""
    outputs = "-o", "out.csv", "--link-to", "sorted", "--save", "model"
    options = "--classes", CLASSES, "--backbone", siglip_directory
    return run_veduta("sort", "photos", *outputs, *options, cwd=collection.parent).stderr


def test_small_collection_is_classified_by_the_network(siglip_directory, tmp_path):
    directory = write_swatches(tmp_path / "photos", {"red": 2, "blue": 2, "grey": 1})
    (directory / "broken.jpg").write_text("no photo")
    classes = "sky=a very blue thing; red"
    result = run_veduta("sort", directory, "--classes", classes, "--backbone", siglip_directory)
    rows = parse_rows(result.stdout)
    assert [row["label"] for row in rows if not row["reason"]] == ["sky", "sky", "", "red", "red"]
    assert [row["reason"] for row in rows if row["unsure"] == "true"] == ["fits no class"]
    assert {row["answered_by"] for row in rows if not row["error"]} == {"network"}
    assert "veduta review" in result.stderr.splitlines()[-1]


def test_large_collection_is_mostly_classified_by_the_student(collection, sort_stderr):
    rows = read_rows(collection.parent / "out.csv")
    coloured = [row for row in rows if parse_colour(row["path"]) != "grey"]
    assert all(row["label"] == parse_colour(row["path"]) for row in coloured)
    assert all(row["unsure"] == "false" for row in coloured)
    assert Counter(row["answered_by"] for row in coloured)["quick model"] > 0.8 * len(coloured)
    assert {row["reason"] for row in rows if row not in coloured} == {"fits no class"}
    assert len(list((collection.parent / "sorted" / "red").glob("*.png"))) == 150
    assert "agree with the network" in sort_stderr and "no accuracy" in sort_stderr


def test_pseudo_labels_are_never_reported_as_user_labels(collection, sort_stderr):
    model_path = collection.parent / "model"
    assert {row["labelled_by"] for row in read_rows(collection.parent / "out.csv")} == {"model"}
    record = json.loads(run_veduta("inspect", model_path, "--json").stdout)["training"]
    assert record["held_out_accuracy"] is None and record["held_out_agreement"] > 0.98
    assert "accuracy is unknown" in run_veduta("inspect", model_path).stdout


def test_class_absent_from_the_sample_is_unsure(collection, sort_stderr):
    assert "sampled photos was of 'yellow'" in sort_stderr
    rng, model = np.random.default_rng(0), veduta.load(collection.parent / "model")
    predictions = model.classify(generate_swatch("yellow", rng) for _ in range(5))
    assert {(item.label, item.reason) for item in predictions} == {("yellow", "untaught class")}


def test_saved_model_works_with_every_command(collection, sort_stderr, tmp_path):
    model_path, page = collection.parent / "model", tmp_path / "page.html"
    output = run_veduta("predict", "photos", "-m", model_path, cwd=collection.parent).stdout
    assert parse_rows(output) == read_rows(collection.parent / "out.csv")
    photos = collection / "red-0-0.png", collection / "grey-0-0.png"
    output = run_veduta("predict", *photos, "-m", model_path, "--no-hand-over").stdout
    assert output.count(",network") == 2
    run_veduta("explain", *photos, "-m", model_path, "-o", page)
    assert "The quick model answered" in page.read_text("utf-8")
    assert "The network answered" in page.read_text("utf-8")
    run_veduta("inspect", model_path, "-o", page, "--overwrite", "--training-photos", collection)
    assert "agreement with the network" in page.read_text("utf-8")
    index = veduta.SceneIndex.build(sorted(collection.iterdir())[::8], veduta.load(model_path))
    assert {parse_colour(match.path) for match in index.search(photos[0], 5)} == {"red"}


def test_attribution_is_exact_for_either_stage(collection, sort_stderr):
    cascade = veduta.load(collection.parent / "model")
    teacher = cascade.without_hand_over()
    half_red = np.hstack(
        [generate_swatch(name, np.random.default_rng(0)) for name in ("red", "grey")]
    )
    for model, photo, stage in (
        (cascade, collection / "red-0-0.png", "quick model"),
        (cascade, collection / "grey-0-0.png", "network"),
        (teacher, half_red, "network"),
    ):
        explanation = model.explain(photo)
        assert explanation.answered_by == stage
        assert explanation.score == model.decision_function([photo]).max()
        total = explanation.evidence_map.sum() + explanation.bias
        assert total == pytest.approx(explanation.score, abs=1e-3)
    margin = teacher.explain(half_red, "red", versus="blue")
    left, right = (half.sum() for half in np.hsplit(margin.evidence_map, 2))
    # The tiny network's constant terms are near zero, so nearly all of the margin is spatial.
    assert left > 3 * abs(right) and abs(margin.bias) < 0.1 * margin.score


def test_resume_keeps_the_model_and_user_edits(collection, sort_stderr, siglip_directory, tmp_path):
    directory = shutil.copytree(collection.parent, tmp_path / "copy", symlinks=True)
    table = directory / "out.csv"
    table.write_text(
        table.read_text("utf-8").replace("red-0-1.png,red,", "red-0-1.png,rust,"), "utf-8"
    )
    write_swatches(directory / "photos", {"blue": 3}, seed=1)
    command = "sort", "photos", "-o", "out.csv", "--resume", "--backbone", siglip_directory
    result = run_veduta(*command, "--classes", CLASSES, "--save", "resumed", cwd=directory)
    assert "Keeping 420 rows" in result.stderr
    assert veduta.load(directory / "resumed").digest == veduta.load(directory / "model").digest
    labels = {Path(row["path"]).name: row["label"] for row in read_rows(table)}
    assert (labels["red-0-1.png"], labels["blue-1-2.png"]) == ("rust", "blue")
    (directory / "resumed").write_text("another model")
    result = run_veduta(*command, "--classes", CLASSES, "--save=resumed", cwd=directory, status=1)
    assert "not the model of this run" in result.stderr
    assert (directory / "resumed").read_text() == "another model"
    result = run_veduta(*command, "--classes", "red,green,blue", cwd=directory, status=1)
    assert "began with other classes" in result.stderr


def test_model_is_invariant_to_thread_count(collection, sort_stderr, siglip_directory):
    photos, classes = veduta.find_photos(collection), CLASSES.split(",")
    model = veduta.learn_from_words(photos, classes, backbone=siglip_directory, n_jobs=1)
    assert model.digest == veduta.load(collection.parent / "model").digest


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("red", "at least two"),
        ("red,blue,Red", "given twice"),
        ("red,,blue", "class 2 has no name"),
        ("red,x=red", "described alike"),
        ("red,???", "has no words"),
        ("red=bright, like a fire,blue", "semicolons"),
        ("missing.txt", "check the path"),
        ("red,blue=" + "very " * 20, "shorten it"),
    ],
)
def test_invalid_classes_give_a_one_line_error(classes, message, stripes, siglip_directory):
    options = "--classes", classes, "--backbone", siglip_directory
    result = run_veduta("sort", stripes, *options, status=1)
    (line,) = result.stderr.splitlines()
    assert message in line and not result.stdout


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        (None, 'café, "front=a house, from the street"'),
        (None, "café; front = a house, from the street"),
        ("a.txt", "\ufeff# rooms\r\ncafé\r\n\r\nfront: a house, from the street\r\n"),
        ("a.tsv", "café\t\nfront\ta house, from the street"),
        ("a.csv", 'class,description\ncafé,\nfront,"a house, from the street"\n,\n'),
        ("a.csv", "sep=;\nName;Text\ncafé;\nfront;a house, from the street\n"),
        ("a.csv", "café\nfront=a house, from the street\n"),
    ],
)
def test_classes_option_accepts_every_list_format(file_name, text, tmp_path):
    if file_name:
        (tmp_path / file_name).write_bytes(text.encode())
    actual = read_classes(str(tmp_path / file_name) if file_name else text)
    assert actual == {"café": "café", "front": "a house, from the street"}


def test_text_search_needs_an_index_with_siglip(siglip_directory, tmp_path):
    directory = write_swatches(tmp_path / "photos", {"red": 4, "green": 4})
    index_path = tmp_path / "index"
    run_veduta("index", directory, "-o", index_path, "--backbone", siglip_directory)
    run_veduta("index", write_swatches(directory, {"blue": 9}), "-o", index_path, "--add")
    options = "--index", index_path, "--backbone", siglip_directory, "-k4"
    for colour in ("red", "blue"):
        rows = parse_rows(run_veduta("similar", "--text", f"={colour}", *options).stdout)
        assert [parse_colour(row["path"]) for row in rows] == [colour] * 4
        assert rows[0]["query"] == f"'={colour}" and 0.8 < float(rows[0]["similarity"]) <= 1
    run_veduta("index", directory, "-o", index_path, "--overwrite")
    result = run_veduta("similar", "--text=red", "--index", index_path, status=1)
    assert "--backbone siglip" in result.stderr
