"""Decoding photos and building their image pyramids, which `Photo` in the crate `veduta` holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from veduta import _native
from veduta.backbones.session import Backbone, Network
from veduta.files.serialisation import SerialisedFields
from veduta.images.bands import resize_mask
from veduta.images.bit_depth import FULL_RANGE
from veduta.images.boxes import Box, validate_boxes
from veduta.images.formats import DecodeOptions
from veduta.images.loading import LoadedPhoto, load_photo, map_photo_batches
from veduta.images.sources import Photo, PhotoSource, list_photos
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import validate_integer

# Prepared photos. Each caches the feature maps that have been computed from it.
type Batch = Sequence[_native.Photo]
# Maps a batch to one result per photo.
type BatchFunction[Result] = Callable[[Batch], Iterable[Result]]

# A prepared photo keeps its validity mask at this size, for area fractions.
_MASK_SHAPE = 128, 128


@dataclass(frozen=True)
class Preprocessing:
    """How a `Preset` resizes each photo to an image pyramid. Photos are never cropped.

    Parameters
    ----------
    area : int
        The pixel count of the pyramid's first level, at least 4,096. The aspect ratio is kept.
    enlarge : bool
        Upsample photos that are smaller than `area`.
    levels, per_octave : int
        The number of pyramid levels, and how many of them halve the side length.
    colour_gradients : bool
        Compute HOG from the colour channels instead of from luminance.
    grey : bool
        Convert every photo to greyscale. Training sets it if its photos are greyscale.
    ignore : sequence of (left, top, right, bottom)
        Boxes to blank, in fractions of the upright photo.
    halving : bool
        Compute each level as the 2×2 means of the previous one. It requires `per_octave=1`.
    draft : bool
        Decode large files at about `area` pixels instead of at twice as many.
    network_input : (int, int), optional
        The backbone's input size, which training sets. That input is resized from the photo, since
        resizing from the pyramid would blur it more.
    white_level : int, optional
        The value of white in photos of more than 8 bits that do not declare their depth, from 255
        to 65535. By default, training estimates it from its photos.

    Examples
    --------
    >>> from dataclasses import replace
    >>> small = veduta.Preprocessing(area=128 * 128, levels=3, per_octave=1)
    >>> replace(veduta.PRESETS["fast"], name="small", preprocessing=small).preprocessing.area
    16384
    """

    area: int = 256 * 256
    enlarge: bool = True
    levels: int = 4
    per_octave: int = 2
    colour_gradients: bool = False
    grey: bool = False
    ignore: tuple[Box, ...] = ()
    halving: bool = False
    draft: bool = False
    network_input: tuple[int, int] | None = None
    white_level: int | None = None

    def __post_init__(self) -> None:
        validate_integer("area", self.area, 64 * 64, 4096 * 4096)
        validate_integer("levels", self.levels, maximum=32)
        validate_integer("per_octave", self.per_octave)
        if self.white_level is not None:
            validate_integer("white_level", self.white_level, 255, FULL_RANGE)
        object.__setattr__(self, "ignore", validate_boxes(self.ignore))

    def to_fields(self) -> SerialisedFields:
        """Return the settings as a model file stores them, by their parameter names."""
        return {
            "area": self.area,
            "enlarge": self.enlarge,
            "levels": self.levels,
            "per_octave": self.per_octave,
            "colour_gradients": self.colour_gradients,
            "grey": self.grey,
            "ignore": self.ignore,
            "halving": self.halving,
            "draft": self.draft,
            "network_input": self.network_input,
            **({"white_level": int(self.white_level)} if self.white_level else {}),
        }

    @property
    def decode_options(self) -> DecodeOptions:
        """Options for the smallest decoded size that resamples without visible loss."""
        min_area = max(self.area if self.draft else 2 * self.area, prod(self.network_input or ()))
        return DecodeOptions(min_area, self.draft, self.grey, self.white_level)


# The fastest pyramid. Levels between the octaves add almost no accuracy.
OCTAVE_PREPROCESSING = Preprocessing(levels=3, per_octave=1, halving=True, draft=True)


@dataclass(frozen=True, eq=False)
class PreparedPhoto:
    """A photo with its decoded pixels and its pyramid, for several queries on one photo."""

    photo: Photo
    channel_order: str
    loaded: LoadedPhoto
    native: _native.Photo


@dataclass(frozen=True, eq=False)
class PhotoLoader:
    """Prepares photos for encoders. `networks`, by name, compute the `NetworkCells` on demand."""

    preprocessing: Preprocessing
    networks: Mapping[str, Network] = field(default_factory=dict)

    @classmethod
    def from_backbone(cls, preprocessing: Preprocessing, backbone: Backbone | None) -> PhotoLoader:
        return cls(preprocessing, {backbone.network.name: backbone.network} if backbone else {})

    def prepare_photo(self, loaded: LoadedPhoto) -> _native.Photo:
        """Build the pyramid of `loaded`. It keeps no reference to the decoded pixels."""
        mask = None if loaded.valid_mask is None else resize_mask(loaded.valid_mask, _MASK_SHAPE)
        return _native.Photo(loaded.pixels, self.preprocessing.to_fields(), self.networks, mask)

    def open_photo(self, photo: Photo, channel_order: str = "rgb") -> PreparedPhoto:
        (photo,) = list_photos([photo])
        loaded = load_photo(photo, self.preprocessing.decode_options, channel_order)
        return PreparedPhoto(photo, channel_order, loaded, self.prepare_photo(loaded))

    def load_batch(self, photos: Sequence[Photo], channel_order: str = "rgb") -> Batch:
        """Decode and prepare one batch on the calling thread, or raise `PhotoError`."""
        options = self.preprocessing.decode_options
        return [self.prepare_photo(load_photo(photo, options, channel_order)) for photo in photos]

    def map_batches[Result](
        self,
        function: BatchFunction[Result],
        source: PhotoSource,
        context: ExecutionContext,
        description: str | None = None,
    ) -> Iterator[Result | PhotoError]:
        """Yield the result of `function`, or a `PhotoError`, for each photo of `source`."""
        options = self.preprocessing.decode_options
        return map_photo_batches(
            self.prepare_photo, function, source, context, options=options, description=description
        )
