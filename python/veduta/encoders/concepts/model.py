"""`ConceptModel`: background concepts that are discovered without labels, named and saved."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from veduta import _native
from veduta.encoders.concepts.quadtree import INTERPRETABLE_TREE_SETTINGS, TREE_PREPROCESSING
from veduta.features.descriptions import sum_fractions_by_name
from veduta.features.extractor import FeatureExtractor
from veduta.features.fitting import fit_standalone_encoder
from veduta.files.serialisation import SerialisableModel, SerialisedFields, load_model
from veduta.images.loading import collect_results, load_photo
from veduta.images.sources import Photo, PhotoSource
from veduta.runtime.arrays import Float32Array
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import validate_integer


class ConceptModel(SerialisableModel):
    """A concept tree, from `discover_concepts` or `load_concepts`.

    Parameters
    ----------
    document : Document
        The content of its file.

    Attributes
    ----------
    names : tuple of str
        One name per concept. Names need not be unique.

    Examples
    --------
    >>> concepts = veduta.discover_concepts(photos).named({1: "sky"})
    >>> concepts.shares(photos[:3])["sky"].shape
    (3,)
    """

    kind = "concept model"

    def __init__(self, document: _native.Document) -> None:
        super().__init__(document)
        self.extractor = FeatureExtractor(document, "/features")
        if [encoder.settings["$type"] for encoder in self.extractor.encoders] != ["concept tree"]:
            raise ValueError("a concept model holds one concept tree")
        self.names = self.extractor.concept_names

    @classmethod
    def from_extractor_fields(cls, fields: SerialisedFields) -> ConceptModel:
        """Build a model, with a new identity, from a serialised extractor with one concept tree."""
        return cls(_native.Document({"$type": cls.kind, "features": fields}, identify=True))

    def named(self, names: Mapping[int, str]) -> ConceptModel:
        """Rename some of the concepts.

        Parameters
        ----------
        names : mapping from int to str
            Concepts are numbered from 1, as in reports.

        Returns
        -------
        ConceptModel
            A copy with those names.
        """
        for number, name in names.items():
            validate_integer("a concept's number", number, 1, len(self.names))
            if not isinstance(name, str) or not name.strip():
                raise ValueError(f"the name of concept {number} is {name!r}; use some text")
        fields = self.extractor.to_fields()
        fields["encoders"][0]["names"] = [names.get(*item) for item in enumerate(self.names, 1)]
        return self.from_extractor_fields(fields)

    def shares(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> dict[str, Float32Array]:
        """Compute the fraction of each photo's area that each name covers.

        Parameters
        ----------
        photos : iterable of photos
            An unreadable one raises `PhotoError`.
        n_jobs : int, optional
            The thread count. By default every core, up to OMP_NUM_THREADS.
        channel_order : {"rgb", "bgr"}
            The channel order of photos given as arrays.

        Returns
        -------
        dict from str to array
            One fraction per photo, from 0 to 1. Concepts with the same name are summed.
        """
        source = PhotoSource.from_collection(photos, channel_order)
        context = ExecutionContext(n_jobs)
        rows = self.extractor.loader.map_batches(self.extractor.encode_batch, source, context)
        return sum_fractions_by_name(np.array(collect_results(rows)), self.names)

    def back_project(
        self, photo: Photo, concept: int | None = None, *, channel_order: str = "rgb"
    ) -> Float32Array:
        """Compute the salience of each pixel's colour: the product of its three bins' masks.

        Parameters
        ----------
        photo : photo
            A photo of any size.
        concept : int, optional
            The concept index, from 0. By default, the concept that labels the pixel's sector.
        channel_order : {"rgb", "bgr"}
            The channel order of a photo given as an array.

        Returns
        -------
        float32 array of shape (height, width)
            From 0, for an occluder, to 1.
        """
        if concept is not None:
            validate_integer("concept", concept, 0, len(self.names) - 1)
        loader = self.extractor.loader
        loaded = load_photo(photo, loader.preprocessing.decode_options, channel_order)
        salience = self.extractor.native.back_project(loader.prepare_photo(loaded), concept)
        rows, columns = (
            np.arange(full_length) * reduced_length // full_length
            for full_length, reduced_length in zip(loaded.size[::-1], salience.shape, strict=True)
        )
        return salience[rows[:, None], columns]


def load_concepts(path: str | os.PathLike[str]) -> ConceptModel:
    """Load a saved concept model.

    Parameters
    ----------
    path : str or path
        From `ConceptModel.save` or `veduta concepts --save`. Any other file raises
        `ModelFileError`.

    Returns
    -------
    ConceptModel
        The model, with its saved names.

    Examples
    --------
    >>> veduta.discover_concepts(photos).named({1: "sky"}).save("named.veduta")
    >>> veduta.load_concepts("named.veduta").names[:2]
    ('sky', 'concept 2')
    """
    return load_model(path, ConceptModel)


def discover_concepts(
    photos: Iterable[Photo], *, n_jobs: int | None = None, seed: int = 0, channel_order: str = "rgb"
) -> ConceptModel:
    """Find about 20 kinds of background that recur in photos, with no labels.

    Parameters
    ----------
    photos : iterable of photos
        A sample of up to 2,000 is used. Each unreadable one is named in a warning.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    seed : int
        The same seed gives the same concepts on any number of threads.
    channel_order : {"rgb", "bgr"}
        The channel order of photos given as arrays.

    Returns
    -------
    ConceptModel
        Its concepts are "concept 1" and so on until they are `named`.

    Examples
    --------
    >>> veduta.discover_concepts(photos).names[0]
    'concept 1'
    """
    source = PhotoSource.from_collection(photos, channel_order)
    extractor = fit_standalone_encoder(
        INTERPRETABLE_TREE_SETTINGS, TREE_PREPROCESSING, source, ExecutionContext(n_jobs), seed
    )
    return ConceptModel.from_extractor_fields(extractor.to_fields())
