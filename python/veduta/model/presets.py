"""Presets: named configurations of preprocessing, encoders and linear head."""

from dataclasses import dataclass, field, replace

from veduta.encoders import fisher
from veduta.encoders.concepts.encoders import ConceptSvmSettings, SoftConceptSettings
from veduta.encoders.concepts.quadtree import ConceptTreeSettings
from veduta.encoders.patches.detectors import (
    ExemplarDetectorSettings,
    JointTrainingSettings,
    WhitenedDetectorSettings,
)
from veduta.encoders.patches.mining import PatchSettings
from veduta.encoders.pooling import MeanPoolingSettings
from veduta.features.feature_maps import HistogramGridSpec, NetworkCells, PixelCells
from veduta.features.fitting import EncoderSettings
from veduta.features.preprocessing import OCTAVE_PREPROCESSING, Preprocessing
from veduta.runtime.errors import DataError
from veduta.runtime.validation import (
    validate_choice,
    validate_integer,
    validate_number,
    validate_positive,
)

CLASSIFIERS = ("ridge", "nearest mean", "summed score")


@dataclass(frozen=True)
class Part:
    """One encoder of a `Preset`.

    Parameters
    ----------
    settings : dataclass
        The encoder's settings. Start from those of a preset's part.
    weight : float
        The encoder's weight in the variance of the feature vector, relative to the other parts'.
    needs_colour : bool
        Whether to drop the encoder if the photos are grey.

    Examples
    --------
    >>> from dataclasses import replace
    >>> (part,) = veduta.PRESETS["patches"].parts
    >>> veduta.Part(replace(part.settings, n_patches=20)).settings.n_patches
    20
    """

    settings: EncoderSettings
    weight: float = 1.0
    needs_colour: bool = False

    def __post_init__(self) -> None:
        validate_positive("weight", self.weight)
        if not hasattr(self.settings, "fit_encoder"):
            raise ValueError(f"settings is {self.settings!r}; use those of a preset's part")

    @property
    def needs_backbone(self) -> bool:
        return isinstance(self.settings.cells, NetworkCells)


@dataclass(frozen=True)
class Preset:
    """The encoders and linear head of a model. `SceneClassifier` takes one in place of a name.

    Parameters
    ----------
    name : str
        The name in the model's training record.
    parts : tuple of Part
        The encoders. Those whose cells are `NetworkCells()` read the backbone. If a backbone is
        given and none reads it, a part that averages its feature map is added.
    classifier : {"ridge", "nearest mean", "summed score"}
        The linear head. The last sums the responses of each class's patch detectors.
    penalty : float
        Ridge regression's λ, for vectors whose total variance is one. Past 15 classes, up to
        0.45 is added.
    standardise : bool
        Whether to equalise the variances of the features.
    mined_share : float
        The fraction of the photos that encoders are fitted on. The others give unbiased statistics.
    n_augmented : int
        The number of photos that also get a slightly degraded copy.
    augmented_weight : float
        The sample weight of each degraded copy.
    preprocessing : Preprocessing
        How photos are resized.
    n_rotated : int
        The number of photos that also get rotated copies, if the classes are rotation-invariant.
    unsure_share : float
        The fraction of ordinary photos to flag as unsure, which sets the out-of-distribution
        thresholds.

    Examples
    --------
    >>> from dataclasses import replace
    >>> custom = replace(veduta.PRESETS["fast"], name="custom", penalty=0.2)
    >>> veduta.SceneClassifier(custom).fit(photos, labels).model_
    SceneModel('custom', 3 classes)
    """

    name: str
    parts: tuple[Part, ...]
    classifier: str = "ridge"
    penalty: float = 0.06
    standardise: bool = False
    mined_share: float = 0.5
    n_augmented: int = 0
    augmented_weight: float = 0.15
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    n_rotated: int = 0
    unsure_share: float = 0.25

    def __post_init__(self) -> None:
        validate_choice("classifier", self.classifier, CLASSIFIERS)
        validate_number("penalty", self.penalty, 0.001, 1000)
        validate_number("mined_share", self.mined_share, 0, 1)
        validate_number("unsure_share", self.unsure_share, 0, 0.9)
        validate_integer("n_augmented", self.n_augmented, 0)
        validate_integer("n_rotated", self.n_rotated, 0)
        validate_positive("augmented_weight", self.augmented_weight)
        if not self.parts or not all(isinstance(part, Part) for part in self.parts):
            raise ValueError("parts must be one or more of Part(settings, weight)")

    def without_colour(self) -> Preset:
        """Return the preset for grey photos, without the parts that need colour."""
        if not (parts := tuple(part for part in self.parts if not part.needs_colour)):
            raise DataError(f"the {self.name} preset needs colour, and the photos are grey")
        return replace(self, parts=parts)


def _index_by_name(*presets: Preset) -> dict[str, Preset]:
    return {preset.name: preset for preset in presets}


# On training photos, impurity ranking beat entropy-rank, and cell seeding tied with gradients.
_PATCHES = PatchSettings(
    PixelCells("hog", cell_size=8, noise=3.0),
    window=5,
    seeding="cells",
    detector=WhitenedDetectorSettings(norm_floor_ratio=0.5),
    criterion="impurity",
)
_FEW_PATCHES = replace(
    _PATCHES,
    cells=fisher.HOG.cells,
    detector=WhitenedDetectorSettings(96, norm_floor_ratio=0.5),
    n_candidates=100,
    n_patches=24,
    max_patches=400,
)
_JOINT_PATCHES = replace(
    _PATCHES, n_candidates=240, n_patches=120, max_patches=1500, joint=JointTrainingSettings()
)
_HISTOGRAMS = HistogramGridSpec(
    side=16, bins=(16, 7, 8), colour_weight=0.25, texture_levels=(0, 1, 3)
)
# A high `min_deviation` gives prototypes that classify better, and clearer peculiarity maps.
_TREE = ConceptTreeSettings(min_deviation=0.12)

PRESETS = _index_by_name(
    Preset(
        "default",
        (
            Part(fisher.DENSE_SIFT),
            Part(fisher.COARSE_SIFT, 0.9),
            Part(fisher.HOG, 0.65),
            Part(fisher.RIDGES, 0.5),
            Part(fisher.SOFT_LBP, 0.6),
            Part(fisher.COLOURS, 1.0, needs_colour=True),
            Part(fisher.COLOUR_GRADIENTS, 0.8, needs_colour=True),
            Part(_FEW_PATCHES, 0.3),
            Part(SoftConceptSettings(replace(_HISTOGRAMS, side=12, texture_levels=(1,)), 32), 0.08),
        ),
        n_augmented=750,
        preprocessing=OCTAVE_PREPROCESSING,
        n_rotated=1500,
    ),
    Preset(
        "fast",
        (
            Part(fisher.DENSE_SIFT),
            Part(fisher.HOG, 0.5),
            Part(replace(fisher.COLOURS, stride=2), 0.7, needs_colour=True),
        ),
        n_augmented=750,
        preprocessing=OCTAVE_PREPROCESSING,
        n_rotated=1500,
    ),
    Preset("patches", (Part(_JOINT_PATCHES),), penalty=0.6, standardise=True, mined_share=0.8),
    Preset(
        "concepts",
        (
            Part(SoftConceptSettings(_HISTOGRAMS, n_prototypes=192)),
            # A second vocabulary ignores hue and saturation.
            Part(
                SoftConceptSettings(
                    replace(_HISTOGRAMS, bins=(1, 1, 8), texture_levels=(0, 1, 2, 3)), 128
                )
            ),
        ),
        penalty=0.5,
        mined_share=0.8,
    ),
    Preset(
        "yang2016",
        (
            Part(
                PatchSettings(
                    window=8,
                    n_candidates=320,
                    seeding="contour",
                    detector=ExemplarDetectorSettings(),
                    max_similarity=0.5,
                    threshold=None,
                )
            ),
        ),
        "summed score",
        mined_share=0.8,
        preprocessing=Preprocessing(300_000, enlarge=False, per_octave=3, colour_gradients=True),
    ),
    Preset(
        "perina2010",
        (Part(_TREE),),
        "nearest mean",
        mined_share=1,
        preprocessing=Preprocessing(levels=1),
    ),
    Preset(
        "perina2010-svm",
        (Part(ConceptSvmSettings(_TREE)),),
        "nearest mean",
        mined_share=1,
        preprocessing=Preprocessing(levels=3, per_octave=1),
    ),
)

_MEAN_POOLING = Part(MeanPoolingSettings(NetworkCells()))
_NETWORK_PATCHES = Part(
    replace(
        _FEW_PATCHES,
        cells=NetworkCells(),
        window=1,
        detector=WhitenedDetectorSettings(),
        n_candidates=150,
    ),
    0.5,
)
_NETWORK_CONCEPTS = Part(
    SoftConceptSettings(NetworkCells(), 48, bands=2, min_deviation=0.03, n_dimensions=48), 0.1
)
# A network's large cells miss fine texture.
_TEXTURES = (
    Part(fisher.DENSE_SIFT, 0.7),
    Part(fisher.COARSE_SIFT, 0.6),
    Part(fisher.COLOURS, 0.6, needs_colour=True),
)

# The presets of the same names with a backbone. Augmentation would cost another network pass.
BACKBONE_PRESETS = _index_by_name(
    Preset(
        "default",
        (_MEAN_POOLING, _NETWORK_PATCHES, _NETWORK_CONCEPTS, *_TEXTURES),
        penalty=0.15,
        preprocessing=OCTAVE_PREPROCESSING,
    ),
    Preset(
        "fast", (_MEAN_POOLING,), penalty=0.5, mined_share=1, preprocessing=OCTAVE_PREPROCESSING
    ),
    Preset("patches", (_NETWORK_PATCHES,), penalty=0.4, standardise=True, mined_share=0.8),
    Preset("concepts", (_NETWORK_CONCEPTS,), penalty=1.0),
)

# The student of distillation classifies the collection that it was trained on, so it needs no
# augmentation. Each photo that it flags as unsure costs a pass of the teacher.
STUDENT_PRESET = replace(PRESETS["default"], n_augmented=0, n_rotated=0, unsure_share=0.04)
BACKBONE_STUDENT_PRESET = replace(
    STUDENT_PRESET, parts=(*STUDENT_PRESET.parts, replace(_MEAN_POOLING, weight=4)), penalty=0.15
)
STUDENT_BACKBONE = "mobilenetv4"


def resolve_preset(preset: str | Preset, has_backbone: bool) -> Preset:
    """Return the preset for a name or a built-in preset. A custom preset keeps all its parts."""
    if isinstance(preset, Preset) and preset != PRESETS.get(preset.name):
        needs_backbone = any(part.needs_backbone for part in preset.parts)
        if needs_backbone and not has_backbone:
            raise ValueError(f"the {preset.name} preset reads a network's cells: give a backbone")
        if has_backbone and not needs_backbone:
            return replace(preset, parts=(*preset.parts, _MEAN_POOLING))
        return preset
    name = preset.name if isinstance(preset, Preset) else preset
    validate_choice("preset", name, PRESETS)
    if has_backbone and name not in BACKBONE_PRESETS:
        names = ", ".join(BACKBONE_PRESETS)
        raise ValueError(f"the {name} preset takes no backbone: use one of {names}")
    return (BACKBONE_PRESETS if has_backbone else PRESETS)[name]


def get_first_stage_preset(preset: Preset) -> Preset | None:
    """Return the preset of the stage before `preset` in a cascade, or `None` if it has none."""
    has_first_stage = preset.name in ("default", "fast") and preset == BACKBONE_PRESETS[preset.name]
    return PRESETS[preset.name] if has_first_stage else None
