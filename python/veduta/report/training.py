"""The report of `veduta train --report`.

It has no evidence maps, because those would come from the final model, which was fitted to the
held-out photos too.
"""

from typing import Any

import numpy as np

from veduta.model.cross_validation import HeldOutPredictions
from veduta.model.evaluation import Evaluation
from veduta.model.scene import SceneModel
from veduta.report.evaluation import PhotoGroup, build_metric_variables, rank_mistakes
from veduta.report.inspection import build_class_cards
from veduta.report.patch_examples import build_patch_examples
from veduta.report.rendering import StrPath, write_page
from veduta.runtime.arrays import IndexArray
from veduta.runtime.parallel import ExecutionContext

# On flipped labels, the odds against the label had higher recall than the prediction's confidence
# at equal precision: a wrong label is improbable even when two other classes split the remainder.
_MIN_ODDS_AGAINST_LABEL = 15
_MAX_THUMBNAILS = 150
_MAX_NAMES = 2000
_DETECTORS_PER_CLASS = 4


def write_training_report(
    model: SceneModel, held_out: HeldOutPredictions, path: StrPath, context: ExecutionContext
) -> None:
    """Write held-out metrics, each class's patches, likely label errors and other mistakes.

    `held_out` comes from the training of `model`. It may lack some classes, or be empty.
    """
    tested_classes = set(held_out.labels.tolist())
    variables = _build_held_out_variables(model, held_out, context) if tested_classes else {}
    training_photos = dict(enumerate(held_out.training_photos))
    cards = build_class_cards(model, _DETECTORS_PER_CLASS) if training_photos else []
    detectors = [detector for card in cards for detector in card.detectors]
    write_page(
        path,
        "training.html",
        source_photos=[*training_photos.values(), *held_out.photos],
        **variables,
        class_cards=[card for card in cards if card.detectors],
        examples=build_patch_examples(model, detectors, training_photos, context) if cards else {},
        held_out_count=len(held_out.labels),
        untested_classes=[
            name for index, name in enumerate(model.classes) if index not in tested_classes
        ],
        accuracy=model.training.get("held_out_accuracy"),
        interval=model.training.get("held_out_interval"),
        min_odds=_MIN_ODDS_AGAINST_LABEL,
    )


def find_improbable_labels(held_out: HeldOutPredictions) -> IndexArray:
    """Return the rows where the odds against the label are at least `_MIN_ODDS_AGAINST_LABEL`, in
    descending order of those odds.
    """
    probabilities = held_out.probabilities
    label_probabilities = probabilities[np.arange(len(probabilities)), held_out.labels]
    ratios = label_probabilities / probabilities.max(axis=1)
    rows = np.flatnonzero(ratios <= 1 / _MIN_ODDS_AGAINST_LABEL)
    return rows[np.argsort(ratios[rows], stable=True)]


def _build_held_out_variables(
    model: SceneModel, held_out: HeldOutPredictions, context: ExecutionContext
) -> dict[str, Any]:
    evaluation = Evaluation(
        model,
        held_out.photos,
        truth=held_out.labels,
        scores=held_out.probabilities,
        probabilities=held_out.probabilities,
        unsure=held_out.unsure,
        seen_in_training=np.zeros(len(held_out.labels), bool),
        unreadable=[],
    )
    mislabelled_rows = find_improbable_labels(held_out).tolist()
    excluded_rows = set(mislabelled_rows)
    mistake_rows = [row for row in rank_mistakes(evaluation) if row not in excluded_rows]
    mislabelled = PhotoGroup.from_rows(mislabelled_rows, _MAX_THUMBNAILS, _MAX_NAMES)
    mistakes = PhotoGroup.from_rows(mistake_rows, _MAX_THUMBNAILS, _MAX_NAMES)
    variables = build_metric_variables(evaluation, [mislabelled, mistakes], context, "rgb")
    return variables | {"mislabelled": mislabelled, "mistakes": mistakes}
