"""Write one file of every kind from generated images, and record its results.

Run it once per released format, with that release installed. Existing files are never replaced.

    PYTHONPATH=tests python tests/compatibility/formats/generate.py VERSION

Models and indexes are plain files. workspace.tar.xz holds the outputs that refer to photos on disk
(CSVs, class directories, review state), because git does not keep modification times.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import veduta
from onnx import helper, numpy_helper
from PIL import Image
from support import file_results
from support.commands import run_veduta
from support.patterns import generate_patterns
from support.tiny_siglip import generate_swatch, write_tiny_siglip

PHOTO_TIMESTAMP = 1_700_000_000
# A backbone of over 20 MB gets a cascade.
CASCADE_PADDING_BYTES = 21_000_000
# Exits where a finished journal would become the CSV.
KILLED_RUN = """
import os, pathlib, sys, veduta.cli
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, target: (
    os._exit(9) if str(target).endswith("killed.csv") else replace(path, target)
)
veduta.cli.main()
"""


def write_network(path, padding_bytes=0):
    """Write an ONNX backbone of 16 random filters."""
    filters = np.random.default_rng(0).normal(size=(16, 3, 8, 8)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["photo", "filters"], ["sums"], strides=[8, 8]),
            helper.make_node("Relu", ["sums"], ["cells"]),
        ],
        "filters",
        [helper.make_tensor_value_info("photo", onnx.TensorProto.FLOAT, (1, 3, 64, 64))],
        [helper.make_tensor_value_info("cells", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(filters, "filters")],
        doc_string=" " * padding_bytes,
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def save_photo(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    os.utime(path, (PHOTO_TIMESTAMP, PHOTO_TIMESTAMP))


def write_inputs():
    for index, (photo, label) in enumerate(zip(*generate_patterns(8), strict=True)):
        save_photo(photo, f"labelled/{label}/{index // 3:02}.jpg")
    for index, (photo, label) in enumerate(zip(*generate_patterns(3, seed=1), strict=True)):
        save_photo(photo, f"survey/{label}-{index // 3:02}.jpg")
    Path("survey/empty.jpg").touch()
    rng = np.random.default_rng(0)
    for colour in ("red", "green", "blue"):
        for index in range(140):
            save_photo(generate_swatch(colour, rng)[::8, ::8], f"swatches/{colour}-{index:03}.png")
    write_tiny_siglip(Path("siglip-weights"))


def fit_models():
    """Yield each fixture's name, its model, and the function that describes it."""
    photos, labels = generate_patterns(8, kinds=("bars", "dots"))
    configurations = {name: {"preset": name} for name in veduta.PRESETS} | {
        "onnx-backbone": {"preset": "fast", "backbone": write_network("filters.onnx")},
        "siglip-backbone": {"preset": "patches", "backbone": "siglip-weights"},
    }
    for name, parameters in configurations.items():
        model = veduta.SceneClassifier(**parameters).fit(photos, labels).model_
        yield name, model, file_results.describe_scene_model
    for name, hand_over in {"zero-shot": False, "zero-shot-cascade": True}.items():
        model = veduta.learn_from_words(
            veduta.find_photos("swatches"),
            ["red", "green", "blue", "yellow"],
            backbone="siglip-weights",
            hand_over=hand_over,
        )
        yield name, model, file_results.describe_scene_model

    concept_model = veduta.discover_concepts(photos).named({1: "sky", 2: "sky"})
    yield "concept-model", concept_model, file_results.describe_concept_model
    masks = [(np.indices(photo.shape[:2])[0] > 40).astype(np.uint8) for photo in photos]
    region_model = veduta.train_regions(photos[:6], masks[:6], ["top", "bottom"])
    yield "region-model", region_model, file_results.describe_region_model
    boundaries = [np.indices(photo.shape[:2]).sum(axis=0) == 90 for photo in photos]
    sketch_tokens = veduta.SketchTokens(
        n_tokens=2, n_trees=2, positives_per_token=50, negatives_per_photo=50, random_state=0
    )
    contour_model = sketch_tokens.fit(photos[:4], boundaries[:4]).model_
    yield "contour-model", contour_model, file_results.describe_contour_model
    index = veduta.SceneIndex.build(photos[:9], concept_model)
    yield "index-of-concepts", index, lambda index: file_results.describe_index(index, Path())


def edit_table(path, edit_rows):
    with Path(path).open(newline="") as file:
        rows = [row | {"note": ""} for row in csv.DictReader(file)]
    edit_rows(rows)
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_outputs(format_directory):
    """Run each command that leaves state, and edit its outputs as a user would."""
    shutil.copy(format_directory / "perina2010-svm.veduta", "scenes.veduta")
    shutil.copy(format_directory / "region-model.veduta", "regions.veduta")
    predict = ["predict", "survey", "-m", "scenes.veduta", "-o"]
    run_veduta(*predict, "edited.csv", "--copy-to", "sorted")
    edit_table("edited.csv", lambda rows: rows[1].update(label="rings", note="checked, twice"))
    moved_path = next(Path("sorted").rglob("dots-00.jpg"))
    Path("sorted/bars").mkdir(exist_ok=True)
    moved_path.rename("sorted/bars/dots-00.jpg")

    subprocess.run([sys.executable, "-c", KILLED_RUN, *predict, "killed.csv"])
    (journal_path,) = Path().glob("killed.csv.*.partial")
    journal = journal_path.read_bytes()
    journal_path.write_bytes(journal[: len(journal) * 2 // 3])

    run_veduta("sort", "swatches", *file_results.ZERO_SHOT_OPTIONS, "-o", "swatches.csv")
    run_veduta("map", "survey", "-m", "regions.veduta", "-o", "maps")
    edit_table("maps/shares.csv", lambda rows: rows[0].update(note="north site"))
    run_veduta("index", "survey", "-o", "survey.index")
    run_veduta("index", "survey", "-o", "text.index", "--backbone", "siglip-weights")

    review = veduta.Review("labelled", "review.csv", classes=["bars", "unused"])
    review.ignore((0.8, 0.9, 1, 1))
    list(review.encode())
    for path in veduta.find_photos("labelled")[::4]:
        review.label(path, path.parent.name)
    review.rename("rings", "circles")
    review.skip([Path("labelled/bars/01.jpg")])

    backbone = Path(write_network("padded.onnx", CASCADE_PADDING_BYTES))
    veduta.SceneClassifier("fast", backbone=backbone).fit(*generate_patterns(8)).save(
        "cascade.veduta"
    )
    backbone.unlink()


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_json(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def generate_fixtures(format_directory):
    format_directory.mkdir(exist_ok=True)
    results_path = format_directory / "results.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    write_inputs()
    for name, model, describe_model in fit_models():
        if name not in results:
            model.save(format_directory / f"{name}.veduta")
            results[name] = describe_model(model)
    write_json(results_path, results)

    write_outputs(format_directory)
    archive_path = format_directory / "workspace.tar.xz"
    with tarfile.open(archive_path, "x:xz") as archive:
        archive.add(".", filter=clear_owner)
    write_json(
        format_directory / "workspace.json",
        {
            name: file_results.run_scenario(name, archive_path, tempfile.mkdtemp(dir=Path.cwd()))
            for name in file_results.WORKSPACE_SCENARIOS
        },
    )


if __name__ == "__main__":
    output_directory = Path(__file__).resolve().parent / sys.argv[1]
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        generate_fixtures(output_directory)
