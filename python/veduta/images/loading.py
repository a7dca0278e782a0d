"""Decoding photos to upright 8-bit sRGB or grey: one with `load_photo`, many with `map_photos`."""

import io
import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from veduta.images import colour, decoding
from veduta.images.formats import FULL_SIZE, DecodeOptions
from veduta.images.metadata import FileMetadata, read_file_metadata
from veduta.images.sources import InMemoryFile, Photo, PhotoSource, buffer_file
from veduta.runtime.arrays import UInt8Array
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import BATCH_SIZE, ExecutionContext, choose_batch_size

if TYPE_CHECKING:
    from veduta.images.georeferencing import Georeference

DIGEST_LENGTH = 16

# A file up to this size is read in one call, and kept in memory for its digest.
_MAX_BUFFERED_BYTES = 1 << 20
# Without O_NONBLOCK, opening a named pipe waits for a writer.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class LoadedPhoto:
    """The fields of a `DecodedPhoto`, and what is read on demand from its source.

    `content` is the file's bytes or path, or an in-memory image's pixels. `path` is None unless the
    photo was given as one.
    """

    def __init__(
        self,
        decoded: decoding.DecodedPhoto,
        content: bytes | str | UInt8Array,
        path: str | None = None,
    ) -> None:
        self.pixels = decoded.pixels
        self.size = decoded.size
        self.valid_mask = decoded.valid_mask
        self.orientation = decoded.orientation
        self.estimated_white_level = decoded.estimated_white_level
        self.path = path
        self._content = content

    @cached_property
    def digest(self) -> bytes:
        """The first 16 bytes of the SHA-256 of the file, or of an in-memory image's pixels."""
        import hashlib

        if isinstance(self._content, str):
            return compute_file_digest(self._content)
        if isinstance(self._content, bytes):
            checksum = hashlib.sha256(self._content)
        else:
            checksum = hashlib.sha256(repr(self._content.shape).encode())
            checksum.update(self._content.data)
        return checksum.digest()[:DIGEST_LENGTH]

    def read_georeference(self) -> Georeference | None:
        """Return the georeferencing of the file or its sidecars, if the photo is a path."""
        from veduta.images.georeferencing import read_georeference

        return read_georeference(Path(self.path), self.orientation) if self.path else None

    def read_metadata(self) -> FileMetadata | None:
        """Parse the file's header. Return `None` for an in-memory image or an unreadable file."""
        if isinstance(self._content, bytes):
            return read_file_metadata(io.BytesIO(self._content))
        if isinstance(self._content, str):
            with (
                suppress(OSError, ValueError),
                os.fdopen(_open_regular_file(self._content).descriptor, "rb") as file,
            ):
                return read_file_metadata(file)
        return None


def compute_file_digest(path: str | os.PathLike[str]) -> bytes:
    """Return `LoadedPhoto.digest` for `path` without decoding it, or raise `PhotoError`."""
    import hashlib

    try:
        with os.fdopen(_open_regular_file(path).descriptor, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:DIGEST_LENGTH]
    except (OSError, ValueError) as error:
        raise PhotoError(os.fspath(path), decoding.describe_error(error)) from error


def read_image(path: Photo) -> UInt8Array:
    """Read a photo as a viewer shows it: upright, in sRGB and at full size.

    Parameters
    ----------
    path : str, path-like, bytes or binary file object
        The photo's file, or its content. A Pillow image or an array is converted likewise.

    Returns
    -------
    ndarray of uint8, shape (height, width, 3)
        Red, green and blue, in a new array. A grey photo has three equal channels.

    Raises
    ------
    PhotoError
        If the file cannot be read. The message names the cause.

    Examples
    --------
    >>> pixels = veduta.read_image("survey/0012.jpg")
    >>> pixels.shape, pixels.dtype
    ((128, 128, 3), dtype('uint8'))
    """
    pixels = load_photo(path).pixels
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels.copy()


def load_photo(
    photo: Photo,
    options: DecodeOptions = FULL_SIZE,
    channel_order: str = "rgb",
) -> LoadedPhoto:
    """Decode `photo`, or raise `PhotoError`. It has one channel if it is grey or `options.grey` is
    set, and otherwise three. `channel_order`, "rgb" or "bgr", applies only to arrays.
    """
    if channel_order not in ("rgb", "bgr"):
        raise ValueError(f'channel_order is {channel_order!r}; use "rgb" or "bgr"')
    source = buffer_file(photo)
    if isinstance(source, str | os.PathLike | InMemoryFile):
        name = source.name if isinstance(source, InMemoryFile) else os.fspath(source)
        path = None if isinstance(source, InMemoryFile) else name
        try:
            decoded, content = _decode_file(source, name, options)
        except Exception as error:  # decoders raise nearly every type for damaged files
            raise PhotoError(name, decoding.describe_error(error)) from error
        if decoded.has_more_pages:
            warn_about_pages(name)
        return LoadedPhoto(decoded, content, path)
    if isinstance(source, Image.Image):
        decoded = decoding.decode_pillow_image(source, options.white_level)
    else:
        decoded = decoding.convert_array(source, channel_order, options.white_level)
    pixels = decoded.pixels
    if options.grey and pixels.shape[2] > 1:
        decoded = decoded._replace(pixels=colour.to_pixel_array(Image.fromarray(pixels), True))
    return LoadedPhoto(decoded, pixels)


def warn_about_pages(name: str) -> None:
    # One source line for every caller, so that Python shows it once per file.
    warnings.warn(f"{name} has several pages, and only the first is read", stacklevel=1)


def map_photos[Result](
    function: Callable[..., Result],
    source: PhotoSource,
    context: ExecutionContext,
    *arguments: Iterable[Any],
    options: DecodeOptions = FULL_SIZE,
    description: str | None = None,
) -> Iterator[Result | PhotoError]:
    """Decode each photo of `source`, and yield `function(loaded_photo)`, lazily and in order.

    As in `map`, each iterable in `arguments` supplies one more argument per photo. A `PhotoError`
    from decoding or from `function` is yielded in place of that photo's result. Progress is
    reported as `description`.
    """
    return map_photo_batches(
        function,
        list,
        source,
        context,
        *arguments,
        options=options,
        description=description,
        batch_size=BATCH_SIZE if source.is_streamed else choose_batch_size(len(source)),
    )


def map_photo_batches[Prepared, Result](
    prepare_photo: Callable[..., Prepared],
    process_batch: Callable[[list[Prepared]], Iterable[Result]],
    source: PhotoSource,
    context: ExecutionContext,
    *arguments: Iterable[Any],
    options: DecodeOptions = FULL_SIZE,
    description: str | None = None,
    batch_size: int = BATCH_SIZE,
) -> Iterator[Result | PhotoError]:
    """`map_photos` in two steps, for native calls that take a batch.

    `prepare_photo` receives each decoded photo, so that only one is in memory per thread.
    `process_batch` maps up to `batch_size` of its return values to one result each.
    """
    return context.map_batches(
        partial(_run_batch, prepare_photo, process_batch, options, source.channel_order),
        zip(source, *arguments, strict=True),
        description,
        total=0 if source.is_streamed else len(source),
        batch_size=batch_size,
        may_block=source.may_block,
    )


def collect_results[Result](results: Iterable[Result | PhotoError]) -> list[Result]:
    """Return the output of `map_photos` as a list, or raise its first `PhotoError`."""
    collected = []
    for result in results:
        if isinstance(result, PhotoError):
            raise result
        collected.append(result)
    return collected


def _run_batch[Prepared, Result](
    prepare_photo: Callable[..., Prepared],
    process_batch: Callable[[list[Prepared]], Iterable[Result]],
    options: DecodeOptions,
    channel_order: str,
    items: Sequence[tuple[Any, ...]],
) -> list[Result | PhotoError]:
    batch, errors = list[Prepared](), dict[int, PhotoError]()
    for index, (photo, *arguments) in enumerate(items):
        try:
            batch.append(prepare_photo(load_photo(photo, options, channel_order), *arguments))
        except PhotoError as error:
            errors[index] = error
    results = iter(process_batch(batch) if batch else ())
    return [errors[index] if index in errors else next(results) for index in range(len(items))]


def _decode_file(
    source: object, name: str, options: DecodeOptions
) -> tuple[decoding.DecodedPhoto, bytes | str]:
    """Return the decoded photo, and its file's bytes, or its path if the file is large."""
    if isinstance(source, InMemoryFile):
        content = source.read()
    else:
        descriptor, length = _open_regular_file(name)
        try:
            if length > _MAX_BUFFERED_BYTES:
                with open(descriptor, "rb", closefd=False) as file:
                    return decoding.decode_file(file, name, options, is_path=True), name
            content = os.read(descriptor, length)
            while len(content) < length and (chunk := os.read(descriptor, _MAX_BUFFERED_BYTES)):
                content += chunk
        finally:
            os.close(descriptor)
    is_path = not isinstance(source, InMemoryFile)
    return decoding.decode_file(io.BytesIO(content), name, options, is_path), content


class _OpenFile(NamedTuple):
    descriptor: int
    length: int


def _open_regular_file(path: str | os.PathLike[str]) -> _OpenFile:
    descriptor = os.open(path, _READ_FLAGS)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise ValueError(f"{kind}, not a photo")
    return _OpenFile(descriptor, status.st_size)
