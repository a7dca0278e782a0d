"""HEIC and AVIF colours that an nclx box describes are converted to sRGB."""

import io

import numpy as np
import pytest
import veduta
from PIL import Image

pillow_heif = pytest.importorskip("pillow_heif")

COLOUR = np.array([190, 90, 60])
LINEAR = ((COLOUR / 255 + 0.055) / 1.055) ** 2.4
# From SMPTE EG 432-1 and ITU-R BT.2087.
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
P3_SIGNAL = 1.055 * (TO_P3 @ LINEAR) ** (1 / 2.4) - 0.055
PQ_POWER = (TO_BT2020 @ LINEAR * 0.0203) ** 0.1593018
PQ_SIGNAL = ((0.8359375 + 18.8515625 * PQ_POWER) / (1 + 18.6875 * PQ_POWER)) ** 78.84375


@pytest.mark.parametrize(
    ("primaries", "transfer", "signal"),
    [(1, 13, COLOUR / 255), (12, 13, P3_SIGNAL), (9, 16, PQ_SIGNAL)],
)
def test_heic_is_converted_to_srgb(primaries, transfer, signal):
    samples = np.tile((signal * 65535).astype("<u2"), (64, 64, 1))
    pillow_heif.from_bytes("RGB;16", (64, 64), samples.tobytes()).save(
        file := io.BytesIO(), quality=95, color_primaries=primaries,
        transfer_characteristics=transfer, matrix_coefficients=6, full_range_flag=1,
    )  # fmt: skip
    # HEIC is decoded to 8 bits, and one level of PQ is up to six of sRGB.
    assert np.abs(veduta.read_image(file) - COLOUR).max() <= (7 if transfer == 16 else 4)


def test_avif_is_converted_to_srgb():
    image = Image.new("RGB", (16, 16), tuple(round(255 * value) for value in P3_SIGNAL))
    image.save(file := io.BytesIO(), "AVIF", quality=100)
    content = file.getvalue().replace(b"nclx\0\x01", b"nclx\0\x0c")
    assert np.abs(veduta.read_image(content) - COLOUR).max() <= 3
