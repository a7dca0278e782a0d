"""The papers' experiment scripts, on small substitutes for datasets that cannot be shipped."""

from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support.synthetic import generate_landscapes, generate_shape_photos
from veduta import DataError

from benches.common.datasets import NATURAL_CLASSES
from benches.common.models import compute_balanced_accuracy, train_model
from benches.papers import perina2010, yang2016
from benches.papers.protocols import split_dataset
from benches.papers.topic_model import fit_topic_model

pytestmark = pytest.mark.slow


def write_class_directories(directory, photos, labels):
    """Save `photos` as JPEGs, and return their paths relative to `directory`."""
    names = [f"{label}/photo {index}.jpg" for index, label in enumerate(labels)]
    for name, photo in zip(names, photos, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(directory / name, quality=95)
    return names


def run_script(script, *arguments):
    result = CliRunner().invoke(script.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_table_rows(path):
    """Return the body rows of a Markdown table, keyed by their first cell."""
    lines = [line for line in path.read_text("utf-8").splitlines()[2:] if line.startswith("|")]
    return {name: cells for name, *cells in (line[2:-2].split(" | ") for line in lines)}


def test_yang2016_runs_on_lists_in_the_indoor67_format(tmp_path):
    photo_directory, output_directory = tmp_path / "Images", tmp_path / "out"
    names = write_class_directories(photo_directory, *generate_shape_photos(12, seed=0)[:2])
    # Some of the real files are GIFs, and the real lists end without a newline.
    Image.open(photo_directory / names[1]).save(photo_directory / "cross/hall_gif.jpg", "GIF")
    names[1] = "cross/hall_gif.jpg"
    (tmp_path / "TestImages.txt").write_text("\n".join(names[::4]))
    (tmp_path / "TrainImages.txt").write_text("\n".join(sorted(set(names) - set(names[::4]))))
    options = "--protocol", "indoor67", "--lists", tmp_path, "--candidates", 20
    run_script(
        yang2016, photo_directory, *options, "--out", output_directory, "--only", "published"
    )
    accuracy, mean_precision = map(float, read_table_rows(output_directory / "yang-sweep.md")["10"])
    assert accuracy > 85 and mean_precision > 85
    figure_names = {path.stem for path in output_directory.glob("*.png")}
    assert figure_names == {"confusion", "seeds", "entropy-rank", "patches"}


def test_indoor67_protocol_reproduces_the_official_split(data, tmp_path):
    list_directory = data("indoor67-lists")
    for name in ("TrainImages.txt", "TestImages.txt"):
        for line in (list_directory / name).read_text().splitlines():
            (tmp_path / line).parent.mkdir(exist_ok=True)
            (tmp_path / line).touch()
    train_set, test_set = split_dataset(tmp_path, "indoor67", 0, list_directory)
    assert (len(train_set.photos), len(test_set.photos)) == (5360, 1340)
    assert len(set(test_set.labels)) == 67
    assert all(path.exists() for path in train_set.photos + test_set.photos)


def test_sports_and_scene15_protocols_draw_seeded_disjoint_splits(tmp_path):
    labels = np.repeat(["RockClimbing", "bocce"], [137, 150])
    write_class_directories(tmp_path, [np.zeros((2, 2), np.uint8)] * len(labels), labels)
    for protocol, train_size, test_sizes in ("sports", 70, [60, 60]), ("scene15", 100, [37, 50]):
        train_set, test_set = split_dataset(tmp_path, protocol, 0)
        assert list(Counter(train_set.labels).values()) == [train_size] * 2
        assert list(Counter(test_set.labels).values()) == test_sizes
        assert not set(train_set.photos) & set(test_set.photos)
        assert train_set.photos == split_dataset(tmp_path, protocol, 0)[0].photos
        assert train_set.photos != split_dataset(tmp_path, protocol, 1)[0].photos
    write_class_directories(tmp_path, [np.zeros((2, 2), np.uint8)], ["polo"])
    with pytest.raises(DataError, match="polo has 1 photos, and sports needs 130"):
        split_dataset(tmp_path, "sports", 0)


def test_yang2016_runs_the_sports_protocol_on_class_directories(tmp_path):
    photos, labels, _ = generate_shape_photos(130, seed=0, side=96)
    write_class_directories(tmp_path / "event_img", photos[:260], labels[:260])
    options = "--protocol", "sports", "--candidates", 10, "--only", "published", "--out", tmp_path
    run_script(yang2016, tmp_path / "event_img", *options)
    assert float(read_table_rows(tmp_path / "yang-sweep.md")["10"][0]) > 85


def test_perina2010_writes_table_2_for_any_class_directories(data, tmp_path):
    write_class_directories(tmp_path / "photos", *generate_landscapes(16, 0))
    options = "--seeds", 1, "--only", "table", "--stanford", data("stanford-background")
    run_script(perina2010, tmp_path / "photos", *options, "--out", tmp_path)
    rows = read_table_rows(tmp_path / "perina-table.md")
    assert float(rows["Quadtree, S_max 3 (`perina2010`)"][0]) == 100
    assert {"Topic model", "Vogel and Schiele"} < set(rows)
    assert (tmp_path / "photos-categories.png").exists()


def test_topic_model_approaches_the_oracle_accuracy():
    rng = np.random.default_rng(0)
    topics, labels = rng.dirichlet([0.2] * 40, 4), np.arange(300) % 3
    proportions = np.array([rng.dirichlet(0.5 + 6 * np.eye(4)[label]) for label in labels])
    counts = rng.multinomial(150, proportions @ topics)
    model = fit_topic_model(counts[:200], labels[:200], 6, rng)
    oracle_accuracy = np.mean(proportions[200:, :3].argmax(axis=1) == labels[200:])
    accuracy = np.mean(model.compute_elbos(counts[200:]).argmax(axis=1) == labels[200:])
    assert accuracy > oracle_accuracy - 0.05


def test_perina2010_preset_reaches_its_accuracy_and_uses_coarse_tree_levels(data):
    splits = split_dataset(data("scene8"), "halves", 0)
    train_set, test_set = (split.select_classes(NATURAL_CLASSES) for split in splits)
    accuracies = []
    for seed in range(3):
        model = train_model(perina2010.decode_dataset(train_set), preset="perina2010", seed=seed)
        predicted = model.predict(test_set.photos)
        accuracies.append(compute_balanced_accuracy(test_set.labels, predicted))
    assert np.mean(accuracies) >= 0.5
    assert perina2010.measure_coarse_fraction(model.extractor, test_set.photos) >= 0.1
