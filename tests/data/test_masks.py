"""Reading segmentation masks, and pairing them with photos."""

import numpy as np
import pytest
import tifffile
import veduta
from PIL import Image, ImageDraw
from veduta.data.mask_pairing import pair_masks
from veduta.data.masks import Legend
from veduta.images.palettes import build_palette_image, generate_colours

COLOUR_LEGEND = Legend.from_classes("air=#3366ff,field=#00aa00")
BLUE = (0x33, 0x66, 0xFF)
GREEN = (0, 0xAA, 0)
VOC_PALETTE = [(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(128, 128, 0)] * 252, (224, 224, 192)]
EXPECTED_LABELS = [[0] * 20 + [1] * 20 + [255] * 20] * 20
GREY_PALETTE = [(255,) * 3, (1,) * 3, (0,) * 3]


def draw_mask(mode, background, colours):
    """Return a 60×20 image with one 20×20 square per entry of `colours`, from the left."""
    image = Image.new(mode, (60, 20), background)
    for index, colour in enumerate(colours):
        ImageDraw.Draw(image).rectangle((20 * index, 0, 20 * index + 19, 19), colour)
    return image


def draw_palette_mask(values, palette):
    image = draw_mask("P", values[-1], values)
    image.putpalette([value for colour in palette for value in colour])
    return image


@pytest.mark.parametrize(
    ("legend", "mask"),
    [
        ("a,b", draw_mask("L", 255, [0, 1])),
        ("a,b", draw_mask("I;16", 255, [0, 1])),
        ("a,b", draw_mask("RGB", "white", [(0, 0, 0), (1, 1, 1)])),
        ("a,b", draw_mask("LA", (0, 0), [(0, 255), (1, 255)])),
        ("a,b", draw_palette_mask([0, 1, 255], [GREEN, BLUE] * 128)),
        ("a,b", draw_palette_mask([2, 1, 0], GREY_PALETTE)),
        (COLOUR_LEGEND, draw_mask("RGB", "black", [BLUE, GREEN])),
        (COLOUR_LEGEND, draw_mask("RGBA", (9, 9, 9, 0), [BLUE, GREEN])),
        (COLOUR_LEGEND, draw_palette_mask([2, 0, 1], [GREEN, (255,) * 3, BLUE])),
        (COLOUR_LEGEND, draw_mask("L", 255, [0, 1])),
        ("a=#808080,b=#ffffff", draw_mask("L", 0, [128, 255])),
        ("__ignore__,a,b", draw_mask("L", 255, [0, 1])),
        ("unlabelled,a,b", draw_mask("L", 0, [1, 2])),
        ("unlabelled,a,b", draw_palette_mask([1, 2, 0], VOC_PALETTE)),
        ("unlabelled,a,b", build_palette_image(np.uint8(EXPECTED_LABELS), generate_colours(2))),
        ("10=a,300=b,0=unlabelled", draw_mask("I;16", 0, [10, 300])),
        ("a=0,b=255,unlabelled=7", draw_mask("L", 7, [0, 255])),
        ("a=#800000,b=#008000", draw_palette_mask([1, 2, 255], VOC_PALETTE)),
        ("a=#800000,b=#008000", draw_palette_mask([1, 2, 255], VOC_PALETTE).convert("RGB")),
        ("a=#3366ff,b=#00aa00,unlabelled=#ff0000", draw_mask("RGB", "red", [BLUE, GREEN])),
    ],
)
def test_read_mask_decodes_every_png_mode_to_class_indices(legend, mask, tmp_path):
    mask.save(path := tmp_path / "mask.png")
    legend = Legend.from_classes(legend) if isinstance(legend, str) else legend
    assert legend.read_mask(path, "").labels.tolist() == EXPECTED_LABELS


def test_read_mask_interprets_black_and_white_by_the_legend():
    black = Image.new("RGB", (9, 9))
    assert (COLOUR_LEGEND.read_mask(black, "").labels == 255).all()
    assert (Legend.from_classes("a=#ff0000,b=#000000").read_mask(black, "").labels == 1).all()
    binary = draw_palette_mask([0, 1], [(0,) * 3, (255,) * 3])
    assert Legend.from_classes("a,b").read_mask(binary, "").labels[0, [0, -1]].tolist() == [0, 1]


def test_read_mask_ignores_antialiased_edges_and_rejects_unlisted_colours():
    mask = draw_mask("RGB", "white", [BLUE, GREEN]).resize((120, 40), Image.Resampling.BILINEAR)
    assert COLOUR_LEGEND.read_mask(mask, "").labels[0, [5, 39, 50]].tolist() == [0, 255, 1]
    with pytest.raises(veduta.DataError, match=r"the mask m\.png: it has the colour #ff0000"):
        COLOUR_LEGEND.read_mask(draw_mask("RGB", "red", [BLUE, GREEN]), "m.png")


def test_pair_masks_matches_subdirectories_and_excludes_masks_from_the_photos(tmp_path):
    for name in "a/1.jpg", "b/1.JPG", "b/2.jpg", "masks/a/1.png", "masks/b/1.png":
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    masks_by_photo, unmasked_count = pair_masks([tmp_path], tmp_path / "masks")
    assert [path.parent.name for path in (*masks_by_photo, *masks_by_photo.values())] == list(
        "abab"
    )
    assert unmasked_count == 1


@pytest.mark.parametrize(
    ("dtype", "missing_value", "nodata"),
    [("u1", 255, None), ("u2", 65535, "65535"), ("i2", -9999, "-9999"), ("f4", np.nan, "nan")],
)
def test_read_mask_treats_tiff_nodata_as_unlabelled(dtype, missing_value, nodata, tmp_path):
    values = np.where(np.equal(EXPECTED_LABELS, 255), missing_value, EXPECTED_LABELS)
    tags = [(42113, "s", 0, nodata)] if nodata else []
    tifffile.imwrite(path := tmp_path / "mask.tif", values.astype(dtype), extratags=tags)
    assert Legend.from_classes("a,b").read_mask(path, "").labels.tolist() == EXPECTED_LABELS


def test_read_mask_rejects_nodata_that_is_a_class_value(tmp_path):
    path = tmp_path / "mask.tif"
    tifffile.imwrite(path, np.uint8([[0, 1]]), extratags=[(42113, "s", 0, "0")])
    with pytest.raises(veduta.DataError, match="no-data value, 0, is also the value of the class"):
        Legend.from_classes("a,b").read_mask(path, "")


@pytest.mark.parametrize("file_name", ["mask.png", "mask.tif"])
@pytest.mark.parametrize(("orientation", "turn_count"), [(3, 2), (6, 1), (8, 3)])
def test_read_mask_applies_exif_orientation(file_name, orientation, turn_count, tmp_path):
    (exif := Image.Exif())[0x112] = orientation
    stored_labels = np.rot90(np.uint8(EXPECTED_LABELS), turn_count)
    Image.fromarray(stored_labels).save(tmp_path / file_name, exif=exif)
    mask = Legend.from_classes("a,b").read_mask(tmp_path / file_name, "")
    assert mask.is_oriented and mask.labels.tolist() == EXPECTED_LABELS


def test_read_mask_rejects_an_unlisted_colour_if_indices_contradict_the_legend():
    legend = Legend.from_classes("a=#800000,b=#808000,c=#000080")
    with pytest.raises(veduta.DataError, match=r"#008000.*indices and colours"):
        legend.read_mask(draw_palette_mask([0, 2], VOC_PALETTE), "")


@pytest.mark.parametrize("palettes", [[[BLUE, GREEN], [GREEN, BLUE]], [[BLUE], [GREEN]]])
def test_validate_palettes_rejects_reordered_and_truncated_palettes(palettes):
    legend = Legend.from_classes("a,b")
    masks = [draw_palette_mask(range(len(palette)), palette) for palette in palettes]
    first, second = (legend.read_mask(mask, "").palette for mask in masks)
    legend.validate_palettes([("1.png", first), ("2.png", first)])
    with pytest.raises(veduta.DataError, match=r"1\.png.*2\.png, so palette indices and colours"):
        legend.validate_palettes([("1.png", first), ("2.png", second)])


@pytest.mark.parametrize(
    ("mask_directory", "photo", "mask", "other_files"),
    [
        ("masks", "photos/1.jpg", "masks/1_mask.png", []),
        ("masks", "photos/1.tif", "masks/1.tif", []),
        (".", "1.png", "1_mask.png", []),
        (".", "1.tif", "1.png", []),
        (".", "JPEGImages/1.jpg", "SegmentationClass/1.png", ["SegmentationObject/1.png"]),
    ],
)
def test_pair_masks_supports_common_layouts(mask_directory, photo, mask, other_files, tmp_path):
    for name in photo, mask, *other_files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = {tmp_path / photo: tmp_path / mask}
    assert pair_masks([tmp_path], tmp_path / mask_directory) == (expected, 0)


def test_pair_masks_explains_label_studio_brush_pngs(tmp_path):
    (tmp_path / "task-1-annotation-1-by-1-tag-sky-0.png").touch()
    with pytest.raises(veduta.DataError, match="export the project as JSON"):
        pair_masks([tmp_path], tmp_path)


def test_read_mask_decodes_a_one_bit_png(tmp_path):
    draw_mask("1", 1, [0]).save(path := tmp_path / "mask.png")
    assert Legend.from_classes("a,b").read_mask(path, "").labels[0, [0, -1]].tolist() == [0, 1]
