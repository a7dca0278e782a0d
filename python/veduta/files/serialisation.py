"""Model file I/O. The crate `veduta` defines the schema, and validates and migrates each file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from veduta._native import Document
from veduta.files.atomic import open_atomic
from veduta.runtime.errors import ModelFileError

# Dictionaries, lists and arrays in the shape of one type of rust/veduta/src/schema.rs.
type SerialisedFields = dict[str, Any]


class SerialisableModel:
    """Base class of the models that a file can hold. Pickling stores only `document`."""

    # The `$type` of the document.
    kind: ClassVar[str]

    def __init__(self, document: Document) -> None:
        self.document = document

    def __reduce__(self) -> tuple[type[Self], tuple[Document]]:
        return type(self), (self.document,)

    @property
    def digest(self) -> str:
        """The identity of a scene or concept model, which saving or migrating does not change."""
        return self.document.get("/identity")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, atomically.

        Parameters
        ----------
        path : str or path
            The output file. An existing file is replaced.
        """
        write_document(self.document, path)


def write_document(document: Document, path: str | os.PathLike[str]) -> None:
    content = document.to_bytes()
    with open_atomic(path) as file:
        file.write(content)


@contextmanager
def open_document(path: str | os.PathLike[str], kinds: list[str]) -> Iterator[Document]:
    """Yield the document at `path`, whose `$type` must be one of `kinds`.

    An invalid file raises `ModelFileError`, as does a `ValueError` inside the `with` block.
    """
    Path(path).open("rb").close()  # raises an OSError that names a missing or unreadable file
    try:
        document = Document.open(Path(path), kinds)
    except ValueError as error:
        raise ModelFileError(f"{path} {error}") from error
    try:
        yield document
    except ValueError as error:
        raise ModelFileError(f"{path} is damaged ({error}): copy or make it again") from error


def load_model[Model: SerialisableModel](
    path: str | os.PathLike[str], *model_types: type[Model]
) -> Model:
    """Open `path` as one of `model_types`, or raise `ModelFileError`. No code in it is run."""
    types_by_kind = {model_type.kind: model_type for model_type in model_types}
    with open_document(path, list(types_by_kind)) as document:
        return types_by_kind[document.get("/$type")](document)
