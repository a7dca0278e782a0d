import numpy as np
import veduta
from PIL import Image
from veduta.report.thumbnails import NEGATIVE_COLOUR


def test_save_png_writes_the_figure_with_negative_patches(model, dataset, tmp_path):
    explanation = model.explain(veduta.read_image(dataset.paths[0]), "upright", versus="level")
    explanation.save_png(tmp_path / "figure.png")
    figure = Image.open(tmp_path / "figure.png")
    assert figure.format == "PNG"
    assert (np.asarray(figure) == NEGATIVE_COLOUR).all(axis=2).any()
    np.testing.assert_array_equal(figure, veduta.draw_figure(explanation))
