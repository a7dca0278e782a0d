import numpy as np
import pytest
import veduta
from PIL import Image
from support.segmentation_data import MOSAIC_PIXELS, write_geotiff
from veduta.files.map_files import has_valid_checksum, open_map_file


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_checksum_detects_edits_and_leaves_the_image_valid(file_format, tmp_path):
    image, path = Image.effect_noise((9, 9), 50), tmp_path / "map"
    (sidecar := tmp_path / "map.ovr").touch()
    with open_map_file(path) as file:
        image.save(file, file_format)
    assert has_valid_checksum(path) and not sidecar.exists()
    with Image.open(path) as saved_image:
        saved_image.verify()
    with Image.open(path) as saved_image:
        np.testing.assert_array_equal(saved_image, image)
    content = bytearray(path.read_bytes())
    content[60] ^= 1
    path.write_bytes(content)
    assert not has_valid_checksum(path)


def test_geotiff_write_error_raises_and_preserves_the_previous_map(stripes_model, tmp_path):
    resource = pytest.importorskip("resource")
    write_geotiff(photo := tmp_path / "mosaic.tif", [MOSAIC_PIXELS])
    arguments = photo, veduta.load(stripes_model), 128, (path := tmp_path / "map.tif")
    veduta.map_mosaic(*arguments, quick=True)
    expected, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) * 3 // 4, limits[1]))
    try:
        with pytest.raises(OSError, match=r"map\.tif"):
            veduta.map_mosaic(*arguments, quick=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == expected and set(tmp_path.iterdir()) == {photo, path}
