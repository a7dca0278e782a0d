"""The accepted forms of a photo and of a collection, and `map_photos` over them."""

import gzip
import hashlib
import io
import itertools
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageSequence
from veduta.cli import expand_wildcards
from veduta.images.loading import (
    collect_results,
    compute_file_digest,
    load_photo,
    map_photo_batches,
    map_photos,
)
from veduta.images.sources import PhotoSource, iterate_photos, list_photos
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 12, 16, 3), np.uint8)


def encode_bmp(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def load_pixels(photos):
    return np.stack([load_photo(photo).pixels for photo in photos])


def test_bytes_and_file_objects_decode_like_the_file(tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(content := encode_bmp(FRAMES[0]))
    (just_written := io.BytesIO()).write(content)
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    zipped = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(content)))
    with path.open("rb") as file, os.fdopen(reader, "rb") as pipe:
        buffers = [content, bytearray(content), memoryview(content)]
        photos = list_photos([*buffers, just_written, file, pipe, zipped])
    for photo in [*photos, *photos, *pickle.loads(pickle.dumps(photos)), *buffers, just_written]:
        loaded = load_photo(photo)
        assert np.array_equal(loaded.pixels, FRAMES[0])
        assert loaded.digest == compute_file_digest(path) == hashlib.sha256(content).digest()[:16]


def test_unreadable_file_object_is_named_when_loaded(tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(encode_bmp(FRAMES[0])[:-99])
    (closed := io.BytesIO()).close()
    with path.open() as text, path.open("rb") as truncated, Image.open(path) as image:
        photos = list_photos(iter([b"", closed, text, truncated, image]))
    messages = ["photo 0: .*empty", "photo 1: .*closed", 'a.bmp: .*"rb"', *["a.bmp: .*trunc"] * 2]
    for photo, message in zip(photos, messages, strict=True):
        with pytest.raises(PhotoError, match=message):
            load_photo(photo)
    with pytest.raises(PhotoError, match="no such file"):
        compute_file_digest(tmp_path / "missing")


def test_tables_of_one_column_give_their_paths():
    paths = ["a.jpg", "b.jpg"]
    table = pd.DataFrame({"path": paths, "label": "x"}, index=[7, 3])
    for photos in [table[["path"]], table.path, table[["path"]].to_numpy(), np.c_[paths]]:
        assert list_photos(photos) == paths
    for photos in [table, table.to_numpy()]:
        with pytest.raises(DataError, match="2 columns"):
            iterate_photos(photos)


@pytest.mark.parametrize(
    "photo",
    ["a", Path("a"), b"a", bytearray(1), io.BytesIO(), FRAMES[0], Image.new("L", (1, 1))],
)
def test_single_photo_is_rejected_before_iteration(photo):
    with pytest.raises(TypeError, match="single photo"):
        iterate_photos(photo)


def test_frames_from_a_reused_buffer_are_copied():
    array, image, content = FRAMES[0].copy(), Image.fromarray(FRAMES[0]), bytearray()

    class Video:
        def __iter__(self):
            for frame in FRAMES:
                array[:], content[:] = frame, encode_bmp(frame)
                image.paste(Image.fromarray(frame))
                yield from (array, image, content)

    for photos in (Video(), iter(Video())):
        assert np.array_equal(load_pixels(list_photos(photos)), FRAMES.repeat(3, axis=0))
    assert list_photos([array])[0] is array
    first, *rest = map(Image.fromarray, FRAMES)
    for kind in ("TIFF", "PNG"):
        first.save(file := io.BytesIO(), kind, save_all=True, append_images=rest)
        pages = list_photos(ImageSequence.Iterator(Image.open(file)))
        assert np.array_equal(load_pixels(pages), FRAMES)


def test_iterate_photos_consumes_its_input_lazily():
    names = map(str, itertools.count())
    assert next(itertools.batched(iterate_photos(names), 2)) == ("0", "1")
    assert next(names) == "2"


def test_expand_wildcards_treats_brackets_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("1.jpg", "[1].jpg", "[1]b.jpg", "2.png"):
        Path(name).touch()
    assert expand_wildcards("*.jpg") == ["1.jpg", "[1].jpg", "[1]b.jpg"]
    assert expand_wildcards("[1]*") == ["[1].jpg", "[1]b.jpg"]
    for literal in ("[1].jpg", "[2].png", "*.gif", "100%%.csv", "--resume"):
        assert expand_wildcards(literal) == [literal]


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("build_source", [PhotoSource.from_collection, PhotoSource.from_stream])
def test_map_photos_yields_errors_in_order_and_passes_arguments(build_source, n_jobs):
    def read_corner(photo, index):
        if index == 2:
            raise PhotoError("third", "rejected by the function")
        return index, photo.pixels[0, 0].tolist()

    source = build_source([FRAMES[0], b"", FRAMES[1], FRAMES[2]] * 20, "bgr")
    results = list(map_photos(read_corner, source, ExecutionContext(n_jobs), [0, 1, 2, 3] * 20))
    assert results[::4] == [(0, FRAMES[0, 0, 0, ::-1].tolist())] * 20
    assert [error.name for error in results[1::4]] == [f"photo {i}" for i in range(1, 80, 4)]
    assert [error.name for error in results[2::4]] == ["third"] * 20
    assert results[3::4] == [(3, FRAMES[2, 0, 0, ::-1].tolist())] * 20
    with pytest.raises(PhotoError, match="photo 1"):
        collect_results(results)


def test_map_photo_batches_passes_only_readable_photos_to_the_batch_function():
    source = PhotoSource.from_collection([b""] * 9 + list(FRAMES))
    results = list(
        map_photo_batches(
            lambda photo: photo.size, lambda batch: [batch] * len(batch), source, ExecutionContext()
        )
    )
    assert all(isinstance(result, PhotoError) for result in results[:9])
    assert results[9:] == [[(16, 12)] * 3] * 3
