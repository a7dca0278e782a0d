"""Training a region model from masks, and estimating its accuracy.

The network is fitted to four fifths of the photos and evaluated on the rest. It is then fine-tuned
on all of them, so the held-out estimate is slightly pessimistic.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veduta import _native
from veduta.data.annotations import Annotation
from veduta.data.duplicates import merge_groups_by_key
from veduta.data.mask_orientation import OrientationEvidence, align_mask, validate_orientations
from veduta.data.mask_pairing import pair_masks
from veduta.data.masks import Legend, Palette
from veduta.data.scan import DatasetScan, scan_photos
from veduta.data.splits import assign_folds
from veduta.files.serialisation import SerialisedFields
from veduta.images.bands import resize_mask
from veduta.images.formats import DecodeOptions
from veduta.images.loading import LoadedPhoto, collect_results, map_photos
from veduta.images.palettes import UNKNOWN_LABEL, count_labels, generate_colours
from veduta.images.sources import Photo, PhotoSource, list_photos
from veduta.runtime.arrays import Array, UInt8Array, to_float32
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext, limit_training_threads, map_ordered
from veduta.runtime.progress import track_percentage
from veduta.runtime.validation import validate_integer
from veduta.segmentation.model import RegionModel, fill_invalid_pixels
from veduta.segmentation.ood import fit_ood_detector

# An example takes about 250 kB, and the longest fit would sample further ones only a few times.
MAX_PHOTO_COUNT = 5000
_MIN_AREA = 96 * 96
_FOLD_COUNT = 5
_BOOTSTRAP_SAMPLE_COUNT = 400
# Fine-tuning uses these fractions of the first fit's step count and learning rate.
_FINE_TUNING_STEP_FRACTION = 0.4
_FINE_TUNING_RATE_FRACTION = 0.4
# Logit adjustment: dividing each probability by this power of its class prior doubles the recall
# of rare classes, at no cost in pixel accuracy.
_PRIOR_EXPONENT = 0.3
# The constant logit of a class that no mask has, so that it is never predicted.
_UNUSED_CLASS_LOGIT = -60.0
# A pooling radius that spans any grid.
_GLOBAL_RADIUS = 999


@dataclass(frozen=True)
class RegionSettings:
    """The architecture and training hyperparameters for `train_regions`.

    Parameters
    ----------
    area : int
        The maximum number of pixels at the working size.
    hidden_width : int
        The channel count of the residual stream: a multiple of 16.
    block_count : int
        The number of residual blocks.
    pooling_radii : tuple of (int, int, int)
        Each entry gives a block 16 hidden units, which are averaged over that many 8×8-pixel cells
        above, below and to each side.
    views_per_photo : int
        The number of augmented views of each photo that training samples.
    min_view_count, max_view_count : int
        Bounds on the total number of views.
    batch_size : int
        The number of views per step.
    learning_rate, weight_decay : float
        AdamW's peak learning rate and decoupled weight decay.
    dropout : float
        The fraction of hidden units that each view drops.

    Examples
    --------
    >>> settings = veduta.RegionSettings(hidden_width=32, block_count=2)
    >>> settings.hidden_width, settings.batch_size
    (32, 8)
    """

    area: int = 256 * 192
    hidden_width: int = 64
    block_count: int = 3
    pooling_radii: tuple[tuple[int, int, int], ...] = (
        (0, 0, 0),
        (0, 0, 0),
        (1, 1, 1),
        (3, 3, 3),
        (1, 1, _GLOBAL_RADIUS),
        (8, 0, 2),
        (0, 8, 2),
        (_GLOBAL_RADIUS, _GLOBAL_RADIUS, _GLOBAL_RADIUS),
    )
    views_per_photo: int = 40
    min_view_count: int = 1600
    max_view_count: int = 40_000
    batch_size: int = 8
    learning_rate: float = 0.006
    weight_decay: float = 0.1
    dropout: float = 0.03


@dataclass(frozen=True)
class _RegionDataset:
    """The `examples` that have labelled pixels. `pixel_counts` has shape (examples, classes)."""

    legend: Legend
    area: int
    is_grey: bool
    white_level: int | None
    examples: list[_native.RegionExample]
    pixel_counts: Array
    is_held_out: Array


class _LoadedExample(NamedTuple):
    """An example, and the properties of its mask that are validated against the other masks."""

    example: _native.RegionExample
    mask_name: str
    palette: Palette | None
    orientation: OrientationEvidence | None


def train_regions(
    photos: str | os.PathLike[str] | Iterable[Photo],
    masks: str | os.PathLike[str] | Iterable[Any],
    classes: Iterable[str] | Mapping[str, str],
    *,
    settings: RegionSettings | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    channel_order: str = "rgb",
) -> RegionModel:
    """Train a semantic segmentation model on photos with masks, which may be partly labelled.

    Parameters
    ----------
    photos : path, or iterable of photos
        If `masks` is a path, paths of files and directories.
    masks : path, or iterable
        A directory of PNGs or TIFFs with the photos' stems; an export of labelme, CVAT or Label
        Studio; or one file, Pillow image or array per photo. Value n is class n, from 0, and 255 is
        unlabelled.
    classes : iterable of str, mapping from str to str, or str
        The class names, or the path of a class list. For colour masks, a mapping from each name to
        its "#rrggbb". The name "unlabelled" marks a value or colour that is not a class.
    settings : RegionSettings, optional
        The network's size, and the training schedule.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    seed : int
        The same seed gives the same model for any thread count.
    channel_order : {"rgb", "bgr"}
        For photos given as arrays.

    Returns
    -------
    RegionModel
        Its `training` holds the held-out accuracy.

    Examples
    --------
    >>> level, upright = (veduta.read_image(photos[n])[:64] for n in (0, -1))
    >>> halves, mask = np.vstack([level, upright]), np.repeat([0, 1], 64 * 128).reshape(128, 128)
    >>> regions = veduta.train_regions([halves], [mask], ["level", "upright"])
    >>> round(regions.map(halves).shares["level"], 1)
    0.5
    """
    validate_integer("seed", seed, 0, 2**64 - 1)
    legend, rng = Legend.from_classes(classes), np.random.default_rng(seed)
    photo_list, mask_list = _sample_pairs(photos, masks, rng)
    source, settings = PhotoSource(photo_list, channel_order), settings or RegionSettings()
    with limit_training_threads(n_jobs):
        dataset = _load_dataset(
            source, mask_list, legend, settings.area, ExecutionContext(n_jobs), rng
        )
        return _fit_model(dataset, replace(settings, area=dataset.area), int(seed), rng)


def _sample_pairs(
    photos: Any, masks: Any, rng: np.random.Generator
) -> tuple[list[Photo], list[Any]]:
    """Return at most `MAX_PHOTO_COUNT` photos and their masks, in their original order."""
    if isinstance(masks, str | os.PathLike):
        paths = [photos] if isinstance(photos, str | os.PathLike) else photos
        masks_by_photo, unmasked_count = pair_masks(list(map(Path, paths)), Path(masks))
        photos, masks = list(masks_by_photo), masks_by_photo.values()
        if unmasked_count:
            warnings.warn(f"photos with no mask are left out ({unmasked_count:,})", stacklevel=3)
    photos, masks = list_photos(photos), list(masks)
    if len(photos) != len(masks):
        raise DataError(f"there are {len(photos):,} photos and {len(masks):,} masks")
    if len(photos) > MAX_PHOTO_COUNT:
        warnings.warn(f"{MAX_PHOTO_COUNT:,} of the photos are used, drawn at random", stacklevel=3)
    indices = np.sort(rng.permutation(len(photos))[:MAX_PHOTO_COUNT])
    return [photos[index] for index in indices], [masks[index] for index in indices]


def _load_dataset(
    source: PhotoSource,
    masks: Sequence[Any],
    legend: Legend,
    max_area: int,
    context: ExecutionContext,
    rng: np.random.Generator,
) -> _RegionDataset:
    scan = scan_photos(source, context)
    source = source.select_photos(scan.readable_indices)
    photos, masks = list(source), [masks[index] for index in scan.readable_indices]
    is_grey = scan.is_greyscale(np.zeros_like(scan.readable_indices))
    # Enlarging small photos would only cost time.
    median_area = np.median([np.prod(attributes.size) for attributes in scan.attributes])
    area = min(max_area, int(median_area.clip(_MIN_AREA)))

    def build_example(photo: LoadedPhoto, index: int) -> _LoadedExample:
        is_named = isinstance(masks[index], str | os.PathLike | Annotation)
        name = str(masks[index] if is_named else index + 1)
        mask = legend.read_mask(masks[index], name)
        labels, evidence = align_mask(mask, name, photo, photos[index])
        if photo.valid_mask is not None:
            labels = np.where(resize_mask(photo.valid_mask, labels.shape), labels, UNKNOWN_LABEL)
        pixels = fill_invalid_pixels(photo.pixels, photo.valid_mask)
        example = _native.RegionExample(pixels, labels, area)
        return _LoadedExample(example, name, mask.palette, evidence)

    results = map_photos(
        build_example,
        source,
        context,
        range(len(source)),
        options=DecodeOptions(
            2 * area, grey=is_grey, white_level=scan.white_level, needs_mask=True
        ),
        description="Reading masks",
    )
    loaded = collect_results(results)
    legend.validate_palettes([(item.mask_name, item.palette) for item in loaded if item.palette])
    validate_orientations([item.orientation for item in loaded if item.orientation])
    examples = [item.example for item in loaded]
    class_count = len(legend.names)
    pixel_counts = np.array([count_labels(example.mask)[:class_count] for example in examples])
    _validate_class_usage(legend, pixel_counts.any(axis=0))
    is_held_out = _choose_held_out(scan, source, pixel_counts, rng)
    is_labelled = pixel_counts.any(axis=1)
    examples = list(compress(examples, is_labelled))
    return _RegionDataset(
        legend,
        area,
        is_grey,
        scan.white_level,
        examples,
        pixel_counts[is_labelled],
        is_held_out[is_labelled],
    )


def _validate_class_usage(legend: Legend, is_used: Array) -> None:
    """Warn about classes that no mask has, or raise `DataError` if that leaves fewer than two."""
    unused_names = ", ".join(map(repr, compress(legend.names, ~is_used)))
    if is_used.sum() < 2:
        raise DataError(
            f"no mask has the class {unused_names}, and training needs two classes: label some "
            "pixels, or give the colours of the masks, as in land=#000000,water=#ffffff, since the "
            f"value {UNKNOWN_LABEL} otherwise means unknown"
        )
    if unused_names:
        warnings.warn(f"classes that no mask has are never predicted: {unused_names}", stacklevel=4)


def _choose_held_out(
    scan: DatasetScan, source: PhotoSource, pixel_counts: Array, rng: np.random.Generator
) -> Array:
    """Return a mask of about a fifth of the photos that splits no burst or subdirectory.

    It is all false if every fold is too large, or has all the labelled pixels of some class.
    """
    labels = np.zeros(len(source), np.intp)
    group_ids = scan.find_burst_groups(labels, np.arange(len(source)))
    directories = [
        os.path.split(photo)[0] if isinstance(photo, str | os.PathLike) else "" for photo in source
    ]
    if len(set(directories)) >= _FOLD_COUNT:
        group_ids = merge_groups_by_key(group_ids, directories)
    folds = assign_folds(labels, None, group_ids, _FOLD_COUNT, rng)
    is_labelled, is_used = pixel_counts.any(axis=1), pixel_counts.any(axis=0)
    for fold in reversed(range(_FOLD_COUNT)):
        is_held_out = (folds == fold) & is_labelled
        keeps_every_class = pixel_counts[~is_held_out].any(axis=0)[is_used].all()
        if keeps_every_class and 0 < 3 * is_held_out.sum() <= is_labelled.sum():
            return is_held_out
    return np.zeros(len(source), bool)


def _fit_model(
    dataset: _RegionDataset, settings: RegionSettings, seed: int, rng: np.random.Generator
) -> RegionModel:
    class_count = len(dataset.legend.names)
    view_count = min(settings.max_view_count, settings.views_per_photo * len(dataset.examples))
    step_count = max(settings.min_view_count, view_count) // settings.batch_size
    record = {
        "photos": len(dataset.examples),
        "class_photos": (dataset.pixel_counts > 0).sum(axis=0).tolist(),
        "held_out_accuracy": None,
        "seed": seed,
        "version": _native.__version__,
    }
    training_examples = list(compress(dataset.examples, ~dataset.is_held_out))
    network = _native.initialise_region_network(
        training_examples, settings, class_count, rng.integers(1 << 63)
    )
    with track_percentage("Learning regions") as advance:
        network = _native.fit_region_network(
            network, training_examples, settings, step_count, rng.integers(1 << 63), advance
        )
    if not dataset.is_held_out.any():
        return _build_model(dataset, network, record, rng)
    model = _build_model(dataset, network, record, None)

    def evaluate_example(example: _native.RegionExample) -> Array:
        predicted = model.native.segment_pixels(example.pixels, True)["labels"]
        return count_class_pixels(example.mask, predicted, class_count)

    counts = list(map_ordered(evaluate_example, compress(dataset.examples, dataset.is_held_out)))
    record |= _compute_held_out_metrics(np.array(counts), rng)
    settings = replace(settings, learning_rate=_FINE_TUNING_RATE_FRACTION * settings.learning_rate)
    step_count = round(_FINE_TUNING_STEP_FRACTION * step_count)
    with track_percentage("Learning from all") as advance:
        network = _native.fit_region_network(
            network, dataset.examples, settings, step_count, rng.integers(1 << 63), advance
        )
    return _build_model(dataset, network, record, rng)


def _build_model(
    dataset: _RegionDataset,
    network: SerialisedFields,
    record: dict[str, Any],
    rng: np.random.Generator | None,
) -> RegionModel:
    """Return the model of `network`, with logit adjustment.

    Without `rng`, the model is only evaluated, so its out-of-distribution test uses one example.
    """
    examples = dataset.examples if rng else dataset.examples[:1]
    ood_detector = fit_ood_detector(
        network, examples, dataset.area, dataset.is_grey, rng or np.random.default_rng(0)
    )
    class_totals = dataset.pixel_counts.sum(axis=0)
    *hidden_layers, output_layer = network["layers"]
    is_used, log_priors = class_totals > 0, np.log(class_totals.clip(1) / class_totals.sum())
    biases = np.where(is_used, output_layer[-1] - _PRIOR_EXPONENT * log_priors, _UNUSED_CLASS_LOGIT)
    layers = [*hidden_layers, to_float32(np.vstack([output_layer[:-1] * is_used, biases]))]
    fields = {
        "$type": RegionModel.kind,
        "classes": dataset.legend.names,
        "colours": dataset.legend.colours or generate_colours(len(dataset.legend.names)),
        "area": dataset.area,
        "grey": dataset.is_grey,
        **({"white_level": dataset.white_level} if dataset.white_level else {}),
        "network": network | {"layers": layers},
        "novelty": ood_detector,
        "record": record,
    }
    return RegionModel(_native.Document(fields, identify=True))


def count_class_pixels(mask: UInt8Array, predicted: UInt8Array, class_count: int) -> Array:
    """Return the true, predicted and correct counts of labelled pixels, shape (3, classes)."""
    is_labelled = mask != UNKNOWN_LABEL
    selections = mask[is_labelled], predicted[is_labelled], mask[mask == predicted]
    return np.array([np.bincount(labels, minlength=class_count) for labels in selections])


def _compute_held_out_metrics(counts: Array, rng: np.random.Generator) -> dict[str, Any]:
    """Summarise one `count_class_pixels` per photo. The 95% interval is a bootstrap over photos."""
    true, predicted, correct = np.moveaxis(counts, 1, 0)
    photo_count, photo_totals = len(true), true.sum(axis=1)
    samples = rng.integers(photo_count, size=(_BOOTSTRAP_SAMPLE_COUNT, photo_count))
    accuracies = correct.sum(axis=1)[samples].sum(axis=1) / photo_totals[samples].sum(axis=1)
    interval = np.quantile(accuracies, [0.025, 0.975]).tolist() if photo_count > 4 else None
    class_counts = zip(correct.sum(axis=0).tolist(), true.sum(axis=0).tolist(), strict=True)
    fraction_errors = (np.abs(predicted - true) / photo_totals[:, None]).mean(axis=0)
    return {
        "held_out_photos": photo_count,
        "held_out_accuracy": float(correct.sum() / true.sum()),
        "held_out_interval": interval,
        "class_held_out_accuracy": [
            correct_count / total if total else None for correct_count, total in class_counts
        ],
        "class_share_errors": fraction_errors.tolist(),
    }
