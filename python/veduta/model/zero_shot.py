"""Zero-shot classification with SigLIP: the head's weights are the embeddings of class captions.

A photo fits no class if generic captions match it nearly as well as its best class does.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from veduta import _native
from veduta.backbones.cache import load_backbone
from veduta.backbones.registry import BackboneName
from veduta.backbones.text_encoder import TextEncoder
from veduta.data.class_names import validate_classes
from veduta.encoders.pooling import serialise_attention_pooling
from veduta.features.extractor import serialise_extractor
from veduta.features.preprocessing import PhotoLoader, Preprocessing
from veduta.runtime.arrays import to_float32

_GENERIC_CAPTIONS = [
    f"a photo of {subject}." for subject in ("a place", "something", "a scene", "an object")
]
# In logits. On training photos it rejected 90% of unrelated scenes, and up to 5% of the others.
_BACKGROUND_MARGIN = 0.75
# Above this, 96% of predictions were correct on training photos with unambiguous class names.
_MIN_CONFIDENCE = 0.7
_MIN_STRUCTURE = 2.0


class ZeroShotHead:
    """The `descriptions` of classes in the given order, their (classes, features) `weights`, and
    the `backbone` whose image embeddings those score.
    """

    def __init__(self, classes: Iterable[str] | Mapping[str, str], backbone: BackboneName) -> None:
        self.descriptions = validate_classes(classes)
        encoder = TextEncoder(backbone)
        embeddings = encoder.embed_texts([*self.descriptions.values(), *_GENERIC_CAPTIONS])
        self.weights, generic = np.split(encoder.scale * embeddings, [len(self.descriptions)])
        self._background_weights, self._bias = generic.mean(axis=0), encoder.bias
        self.backbone = load_backbone(backbone)

    def build_stage(
        self, preprocessing: Preprocessing, unseen_classes: Sequence[int] = ()
    ) -> _native.Stage:
        """Build the stage. It flags every prediction of `unseen_classes` as unsure."""
        loader = PhotoLoader.from_backbone(preprocessing, self.backbone)
        encoders = [serialise_attention_pooling(self.backbone)]
        stage = _native.Stage(
            _native.Document(serialise_extractor(loader, encoders)),
            weights=self.weights,
            biases=to_float32([self._bias] * len(self.weights)),
            inverse_temperature=1.0,
            min_confidence=_MIN_CONFIDENCE,
            min_structure=_MIN_STRUCTURE,
            feature_mean=np.zeros_like(self._background_weights),
        )
        stage = stage.with_background(self._background_weights, self._bias + _BACKGROUND_MARGIN)
        return stage.with_unseen_classes(unseen_classes)

    def build_record(self, seed: int) -> dict[str, Any]:
        """Return the training record of a model that has only this head."""
        return {
            "preset": "words",
            "seed": seed,
            "words": list(self.descriptions.values()),
            "photos": 0,
            "class_photos": [0] * len(self.descriptions),
            "held_out_accuracy": None,
            "held_out_agreement": None,
            "handed_share": None,
            "unreadable": 0,
            "backbone": self.backbone.record,
        }
