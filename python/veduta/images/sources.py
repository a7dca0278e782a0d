"""The accepted forms of a photo, and `PhotoSource`, a collection of them."""

import io
import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from PIL import Image

from veduta.images import colour, decoding
from veduta.runtime.arrays import Array
from veduta.runtime.errors import DataError, PhotoError


@dataclass(frozen=True)
class InMemoryFile:
    """The `content` of a file, or the `error` message from trying to read it."""

    name: str
    content: bytes = field(default=b"", repr=False)
    error: str = ""

    def read(self) -> bytes:
        """Return `content`, or raise `ValueError(error)`. It can be called repeatedly."""
        if self.error:
            raise ValueError(self.error)
        return self.content


_Buffer = bytes | bytearray | memoryview
type Photo = str | os.PathLike[str] | _Buffer | IO[bytes] | InMemoryFile | Image.Image | Array


@dataclass(frozen=True, eq=False)
class PhotoSource:
    """Undecoded photos, and the `channel_order` ("rgb" or "bgr") of those that are arrays.

    `photos` is a list, or for a streamed source an iterator, which has no length or indices and
    can be consumed once. `may_block` is whether the iterator may wait for its photos to arrive.
    """

    photos: list[Photo] | Iterator[Photo]
    channel_order: str = "rgb"
    may_block: bool = False

    @classmethod
    def from_collection(cls, photos: Iterable[Photo], channel_order: str = "rgb") -> PhotoSource:
        """Read the user's `photos` into a list. An empty collection raises `DataError`."""
        return cls(list_photos(photos), channel_order)

    @classmethod
    def from_stream(cls, photos: Iterable[Photo], channel_order: str = "rgb") -> PhotoSource:
        """Take the user's `photos` lazily. They may be empty or endless."""
        return cls(iterate_photos(photos), channel_order, not isinstance(photos, Sized))

    def __iter__(self) -> Iterator[Photo]:
        return iter(self.photos)

    def __len__(self) -> int:
        return len(self._list)

    def __getitem__(self, index: int) -> Photo:
        return self._list[index]

    @property
    def is_streamed(self) -> bool:
        return not isinstance(self.photos, list)

    def select_photos(self, indices: Iterable[int]) -> PhotoSource:
        """Return the source of the photos at `indices`, in that order."""
        photos = self._list
        return PhotoSource([photos[index] for index in indices], self.channel_order)

    @property
    def _list(self) -> list[Photo]:
        if not isinstance(self.photos, list):
            raise TypeError("a streamed PhotoSource has no length or indices")
        return self.photos


def iterate_photos(photos: Iterable[Photo]) -> Iterator[Photo]:
    """Yield each of `photos` lazily, in a form that can be decoded later and repeatedly.

    A single photo raises `TypeError` immediately, because its rows, lines or characters would be
    taken for photos. The items of anything but a list, tuple or array are copied, because a video
    reader may reuse its buffer.
    """
    if hasattr(photos, "columns"):
        photos = _extract_column(np.asarray(photos, dtype=object))
    if isinstance(photos, np.ndarray) and photos.dtype.kind in "OUT" and photos.ndim:
        photos = _extract_column(photos)
    elif _is_single_photo(photos):
        raise TypeError(
            "expected several photos but got a single photo; give a list, such as [photo]"
        )
    owns_items = isinstance(photos, list | tuple | np.ndarray)
    return (
        buffer_file(photo if owns_items else _copy_photo(photo), index)
        for index, photo in enumerate(photos)
    )


def list_photos(photos: Iterable[Photo]) -> list[Photo]:
    """Return `iterate_photos(photos)` as a list, or raise `DataError` if it is empty."""
    if not (photo_list := list(iterate_photos(photos))):
        raise DataError("there are no photos")
    return photo_list


def buffer_file(photo: Any, index: int | None = None) -> Photo:
    """Convert bytes or a file object to an `InMemoryFile`, and return any other `photo` unchanged.

    `index`, its position in its collection, names a photo that has no file name.
    """
    if isinstance(photo, str | os.PathLike | InMemoryFile):
        return photo
    name = "the photo" if index is None else f"photo {index}"
    if isinstance(photo, _Buffer):
        return InMemoryFile(name, bytes(photo))
    if not hasattr(photo, "read"):
        return photo
    if isinstance(file_name := getattr(photo, "name", None), str):
        name = file_name
    if isinstance(photo, io.TextIOBase):
        return InMemoryFile(name, error='it is open as text: open it with mode "rb"')
    if getattr(photo, "closed", False):
        return InMemoryFile(name, error="it has been closed: keep it open, or give its path")
    try:
        # Pillow also rewinds, so callers pass buffers that were just written or read.
        with suppress(AttributeError, OSError):
            photo.seek(0)
        return InMemoryFile(name, bytes(photo.read()))
    except io.UnsupportedOperation:
        return InMemoryFile(name, error='it is not open for reading: open it with mode "rb"')
    except Exception as error:  # archives and network streams raise their own exception types
        return InMemoryFile(name, error=decoding.describe_error(error))


def _is_single_photo(photos: object) -> bool:
    if isinstance(photos, np.ndarray):
        return photos.ndim < 3 or (photos.ndim == 3 and photos.shape[2] in (1, 3, 4))
    if isinstance(photos, str | os.PathLike | _Buffer | InMemoryFile | Image.Image):
        return True
    # A video reader may also have `read`, but only a file has `readline`.
    return hasattr(photos, "readline")


def _extract_column(table: Array) -> Array:
    if table.ndim == 2 and table.shape[1] != 1:
        raise DataError(
            f"the table of photos has {table.shape[1]} columns: give only the column of paths"
        )
    return table[:, 0] if table.ndim == 2 else table


def _copy_photo(photo: Photo) -> Photo:
    if isinstance(photo, Image.Image):
        # `Image.copy` would drop a TIFF's tags, and raise for a damaged file.
        try:
            decoded = decoding.decode_pillow_image(photo)
        except PhotoError as error:
            return InMemoryFile(error.name, error=error.cause)
        if decoded.estimated_white_level:  # a model may have another
            file = decoding.copy_undecoded_file(photo)
            return InMemoryFile("Pillow image", file.read()) if file else photo.copy()
        image = colour.to_pillow_image(decoded.pixels)
        if decoded.valid_mask is not None:
            image.putalpha(Image.fromarray(decoded.valid_mask))
        return image
    is_array = hasattr(photo, "__array__") and not isinstance(photo, str | bytes)
    return np.asarray(photo).copy() if is_array else photo
