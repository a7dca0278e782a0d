import numpy as np
import pytest
import veduta
from PIL import Image
from scipy.io import savemat
from support.contour_reference import generate_voronoi_photo
from veduta.sketch_tokens.ground_truth import read_boundaries

PHOTO, BOUNDARIES = generate_voronoi_photo(1, (200, 260))


def test_every_ground_truth_format_gives_the_same_boundaries(tmp_path):
    cell = np.array([[{"Boundaries": BOUNDARIES.astype(np.uint8), "Segmentation": 0}]])
    savemat(tmp_path / "a.mat", {"groundTruth": cell})
    (tmp_path / "directory").mkdir()
    bitmap = Image.fromarray(BOUNDARIES)
    images = {
        "directory/1": bitmap,
        "rgb": bitmap.convert("RGB"),
        "palette": bitmap.convert("L").convert("P"),
        "uint8": Image.fromarray(BOUNDARIES.astype(np.uint8)),
        "uint16": Image.fromarray(BOUNDARIES.astype(np.uint16)),
    }
    for name, image in images.items():
        image.save(tmp_path / f"{name}.png")
    arrays = BOUNDARIES, [BOUNDARIES], BOUNDARIES.tolist(), BOUNDARIES[None] * 1.0
    for ground_truth in [*tmp_path.iterdir(), *arrays]:
        np.testing.assert_array_equal(read_boundaries(ground_truth), BOUNDARIES[None])


@pytest.mark.parametrize(
    ("ground_truth", "message"),
    [
        (~BOUNDARIES, "mostly boundary"),
        (PHOTO[:, :, 0], "several levels"),
        (BOUNDARIES * np.nan, "several levels"),
        ([BOUNDARIES, BOUNDARIES.T], "of one size"),
        ([], "one or more"),
        (BOUNDARIES.T, "map 0 is 260 x 200 pixels, but its ground truth is 200 x 260"),
    ],
)
def test_invalid_ground_truth_is_rejected(ground_truth, message):
    with pytest.raises(veduta.DataError, match=message):
        veduta.score_contours([BOUNDARIES * 1.0], [ground_truth])
