"""PNG and TIFF maps with an embedded checksum, which shows that veduta wrote a file and that it is
unchanged. It is in the file itself, so it survives a kill, a move and the loss of any table.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from veduta.files.atomic import open_atomic

_PNG_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
# An ancillary, private chunk. In a TIFF it follows the last byte that any offset refers to.
_CHUNK_TYPE = b"veDT"
_CHUNK_BYTE_COUNT = 44
# GDAL's overviews, statistics and masks, which readers prefer to the content of the file.
_SIDECAR_SUFFIXES = (".ovr", ".OVR", ".ovr.aux.xml", ".aux.xml", ".msk", ".MSK", ".msk.ovr")


@contextmanager
def open_map_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `open_atomic`, but embed the checksum, and delete the sidecars of the previous map."""
    yield (buffer := io.BytesIO())
    body, ending = _split_ending(buffer.getvalue())
    with open_atomic(path) as file:
        file.writelines((body, _build_checksum_chunk(body), ending))
    _delete_sidecars(path)


def has_valid_checksum(path: Path) -> bool:
    """Return whether `path` is exactly as `open_map_file` wrote it."""
    with suppress(OSError):
        if path.is_file():
            body, _ = _split_ending(path.read_bytes())
            return body[-_CHUNK_BYTE_COUNT:] == _build_checksum_chunk(body[:-_CHUNK_BYTE_COUNT])
    return False


def delete_unedited_map(path: Path) -> None:
    """Delete `path` and its sidecars if `has_valid_checksum(path)`."""
    if has_valid_checksum(path):
        path.unlink()
        _delete_sidecars(path)


def _delete_sidecars(path: str | os.PathLike[str]) -> None:
    for name in {os.fspath(path), os.path.realpath(path)}:
        for sidecar in filter(os.path.lexists, (name + suffix for suffix in _SIDECAR_SUFFIXES)):
            Path(sidecar).unlink(missing_ok=True)


def _split_ending(content: bytes) -> tuple[bytes, bytes]:
    body = content.removesuffix(_PNG_END_CHUNK)
    return body, content[len(body) :]


def _build_checksum_chunk(body: bytes) -> bytes:
    digest = hashlib.sha256(body).digest()
    chunk = _CHUNK_TYPE + digest
    return len(digest).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
