"""The supervised baseline of Vogel and Schiele: one SVM per annotated background region.

It is trained on the Stanford background set (Gould, Fulton and Koller 2009), whose regions people
labelled. The same annotations show which regions the discovered concepts correspond to.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import veduta
from PIL import Image
from veduta.encoders.concepts.encoders import fit_concept_svms
from veduta.features.feature_maps import HistogramGridSpec
from veduta.features.preprocessing import PhotoLoader
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields

from benches.common.datasets import STANFORD_CLASSES

BACKGROUND_REGIONS = STANFORD_CLASSES[:-1]
REGION_NAMES = *BACKGROUND_REGIONS, "foreground object"
# A sector is assigned to a region that covers more than this fraction of it.
MAJORITY_FRACTION = 0.6
EXAMPLES_PER_REGION = 150


@dataclass
class AnnotatedRegions:
    """The annotations in `directory`, as encoder settings that ignore the training sample."""

    directory: Path
    cells: HistogramGridSpec = field(default=HistogramGridSpec(10, texture_levels=(0, 1)))

    @cached_property
    def paths(self) -> list[Path]:
        return veduta.find_photos(self.directory / "images")

    def label_sectors(self, side: int) -> np.ndarray:
        """Return each sector's region index, or −1 if it has no majority: (photos, side, side)."""
        grids = []
        for path in self.paths:
            with Image.open(self.directory / "regions" / f"{path.stem}.png") as image:
                mask = np.asarray(image.resize((8 * side, 8 * side), Image.Resampling.NEAREST))
            in_region = mask.reshape(side, 8, side, 8, 1) == np.arange(len(REGION_NAMES))
            fractions = in_region.mean(axis=(1, 3))
            has_majority = fractions.max(axis=2) > MAJORITY_FRACTION
            grids.append(np.where(has_majority, fractions.argmax(axis=2), -1))
        return np.stack(grids)

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        histograms, regions = self._examples
        rows = np.concatenate(
            [
                rng.permutation(np.flatnonzero(regions == region))[:EXAMPLES_PER_REGION]
                for region in range(len(BACKGROUND_REGIONS))
            ]
        )
        encoder = fit_concept_svms(self.cells, histograms[rows], regions[rows])
        return encoder | {"names": BACKGROUND_REGIONS}

    @cached_property
    def _examples(self) -> tuple[np.ndarray, np.ndarray]:
        """The histogram and the region index of every sector."""
        loader = PhotoLoader(veduta.PRESETS["perina2010-svm"].preprocessing)
        grids = np.concatenate(
            [self.cells.compute_grids(loader.load_batch([path])) for path in self.paths]
        )
        return grids.reshape(-1, grids.shape[-1]), self.label_sectors(self.cells.side).ravel()
