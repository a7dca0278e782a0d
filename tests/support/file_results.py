"""The results that a saved file must keep giving in every later version.

formats/generate.py records them with the version that wrote the file, and test_formats.py computes
them again. Both run this module, which therefore uses only the public API and the command line.
"""

import csv
import json
import shutil
import tarfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import veduta

from support.commands import run_veduta
from support.patterns import generate_patterns

PHOTOS = generate_patterns(2, seed=9)[0]
ZERO_SHOT_OPTIONS = ["--classes=red,green,blue,yellow", "--backbone=siglip-weights"]


def round_values(values):
    return np.asarray(values, float).round(5).tolist()


def describe_scene_model(model, photos=PHOTOS):
    predictions, explanation = list(model.classify(photos)), model.explain(photos[1])
    best_patch = next(iter(explanation.patches), None)
    return {
        "digest": model.digest,
        "labels": [prediction.label for prediction in predictions],
        "scores": round_values([prediction.scores for prediction in predictions]),
        "confidence": round_values([prediction.confidence for prediction in predictions]),
        "unsure": [prediction.unsure for prediction in predictions],
        "reason": [prediction.reason for prediction in predictions],
        "answered_by": [prediction.answered_by for prediction in predictions],
        "shares": {family: round(value, 5) for family, value in explanation.shares.items()},
        "bias": round(explanation.bias, 5),
        "evidence": round_values(explanation.evidence_at(3, 2)),
        "best_patch": best_patch and [best_patch.detector, *best_patch.box],
        "training": model.training,
    }


def describe_concept_model(model):
    return {
        "names": list(model.names),
        "shares": {name: round_values(values) for name, values in model.shares(PHOTOS).items()},
        "salience": round_values(model.back_project(PHOTOS[0]).mean(axis=0)[::12]),
    }


def describe_contour_model(model):
    return {"strengths": round_values(veduta.contours(PHOTOS[2], model=model).mean(axis=0)[::6])}


def describe_region_model(model):
    region_map = model.map(PHOTOS[0])
    return {
        "regions": list(model.classes),
        "unfamiliar": region_map.unfamiliar,
        "map": region_map.labels[10::40, 10::40].tolist(),
        "shares": [round_values(list(result.shares.values())) for result in model.shares(PHOTOS)],
        "training": model.training,
    }


def describe_index(index, directory):
    matches = index.search(PHOTOS[0], 4)
    return {
        "rows": [match.row for match in matches],
        "similarities": round_values([match.similarity for match in matches]),
        "paths": [match.path and match.path.relative_to(directory).as_posix() for match in matches],
        "concept_names": list(index.concept_names),
        "first_concept": round_values(index.concept_share("1")),
    }


def read_table(path):
    """Return the rows of a CSV, header included, with decimal cells as floats."""

    def parse_cell(cell):
        with suppress(ValueError):
            return float(cell)
        return cell

    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [[parse_cell(cell) for cell in row] for row in csv.reader(file)]


def list_files(directory):
    return sorted(path.as_posix() for path in Path(directory).rglob("[!.]*.*"))


def describe_labels(source):
    data = veduta.read_labelled(source)
    return [[path.name for path in data.paths], data.labels, data.guessed]


def resume_edited_predictions():
    """A finished CSV and its class directories, both edited by a user, after photos changed."""
    labels = {"table": describe_labels("edited.csv"), "directories": describe_labels("sorted")}
    Path("survey/bars-01.jpg").rename("survey/renamed.jpg")
    Path("survey/rings-01.jpg").unlink()
    shutil.copy("labelled/dots/00.jpg", "survey/added.jpg")
    run_veduta(
        "predict", "survey", "-m", "scenes.veduta", "-o", "edited.csv", "--resume",
        "--copy-to", "sorted",
    )  # fmt: skip
    return {"labels": labels, "rows": read_table("edited.csv"), "files": list_files("sorted")}


def resume_killed_predictions():
    run_veduta("predict", "survey", "-m", "scenes.veduta", "-o", "killed.csv", "--resume")
    return {
        "rows": read_table("killed.csv"),
        "journals": list(map(str, Path().glob("killed.csv.*"))),
    }


def resume_zero_shot():
    """The CSV of `sort`, whose hidden file holds the first stage of its cascade."""
    Path("swatches/red-000.png").rename("swatches/renamed.png")
    shutil.copy("survey/dots-00.jpg", "swatches/added.jpg")
    run_veduta("sort", "swatches", *ZERO_SHOT_OPTIONS, "-o", "swatches.csv", "--resume")
    rows = read_table("swatches.csv")
    return {"row_count": len(rows), "rows": rows[::40], "last_row": rows[-1]}


def resume_region_maps():
    shutil.copy("labelled/dots/00.jpg", "survey/added.jpg")
    run_veduta("map", "survey", "-m", "regions.veduta", "-o", "maps", "--resume")
    return {"rows": read_table("maps/shares.csv"), "files": list_files("maps")}


def reopen_review():
    # Skipped photos are stored by absolute path, and the workspace has moved.
    notes_path = Path(".review.csv.review/notes.json")
    notes = json.loads(notes_path.read_text())
    notes["skipped"] = [
        str(Path.cwd().joinpath(*Path(path).parts[-3:])) for path in notes["skipped"]
    ]
    notes_path.write_text(json.dumps(notes))

    review = veduta.Review("labelled", "review.csv")
    suggestions = review.suggest(100)

    def format_path(path):
        return "/".join(path.parts[-2:])

    return {
        "classes": list(review.classes),
        "ignored": round_values(review.ignored),
        "labels": {format_path(path): label for path, label in review.labels().items()},
        "guesses": {format_path(path): label for path, label in review.guesses().items()},
        "unskipped": sorted(map(format_path, suggestions)),
        "rows": read_table("review.csv"),
    }


def update_index():
    """An index of paths, which must follow a rename and take a new photo."""
    Path("survey/bars-00.jpg").rename("survey/renamed.jpg")
    shutil.copy("labelled/dots/00.jpg", "survey/added.jpg")
    run_veduta("index", "survey", "-o", "survey.index", "--add")
    index = veduta.SceneIndex.load("survey.index")
    return describe_index(index, Path.cwd()) | {"sky": round_values(index.concept_share("sky"))}


def search_by_text():
    matches = veduta.SceneIndex.load("text.index").search_text(
        "green", 3, backbone="siglip-weights"
    )
    return [[match.path.name, round(match.similarity, 5)] for match in matches]


def open_cascade():
    """A two-stage trained model. Its network is padded to 20 MB, so it is kept in the archive."""
    model = veduta.load("cascade.veduta")
    photos = [*PHOTOS, PHOTOS[0].transpose(1, 0, 2), PHOTOS[1][:, :, ::-1]]
    return [describe_scene_model(stages, photos) for stages in (model, model.without_hand_over())]


WORKSPACE_SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        resume_edited_predictions,
        resume_killed_predictions,
        resume_zero_shot,
        resume_region_maps,
        reopen_review,
        update_index,
        search_by_text,
        open_cascade,
    )
}


def run_scenario(name, archive_path, directory):
    """Extract the workspace into `directory`, and return the results of scenario `name` there."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory)
    with chdir(directory):
        return WORKSPACE_SCENARIOS[name]()
