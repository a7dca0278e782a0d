import numpy as np
import pytest
from PIL import Image
from support.watermarked_scenes import encode_image
from veduta.images.loading import load_photo
from veduta.images.metadata import NOT_JPEG

LARGE_IMAGE = Image.fromarray(
    np.random.default_rng(0).integers(256, size=(900, 900, 3), dtype="u1")
)
SMALL_IMAGE = LARGE_IMAGE.resize((16, 16))
CAMERA = ("NIKON CORPORATION", "NIKON D70")


@pytest.mark.parametrize("quality", [30, 50, 75, 95, 100])
def test_jpeg_quality_is_recovered_from_the_quantisation_table(quality):
    assert load_photo(encode_image(SMALL_IMAGE, quality=quality)).read_metadata() == (quality, "")


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
def test_camera_is_read_from_other_formats(file_format):
    content = encode_image(SMALL_IMAGE, file_format, CAMERA)
    assert load_photo(content).read_metadata() == (NOT_JPEG, "NIKON D70")


def test_metadata_is_read_from_a_file_too_large_to_buffer(tmp_path):
    path = tmp_path / "large.jpg"
    path.write_bytes(encode_image(LARGE_IMAGE, camera=CAMERA, quality=100))
    assert path.stat().st_size > 1 << 20
    assert load_photo(path).read_metadata() == (100, "NIKON D70")


def test_corrupt_exif_counts_as_no_camera():
    content = encode_image(SMALL_IMAGE, camera=CAMERA).replace(b"Exif\0\0MM", b"Exif\0\0??")
    assert load_photo(content).read_metadata() == (75, "")
