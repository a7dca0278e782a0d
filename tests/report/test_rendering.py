import jinja2
import numpy as np
import pytest
from veduta.report.rendering import format_percentage, format_photo_names, render_page


@pytest.mark.parametrize(
    ("photos", "expected"),
    [
        (["/home/ann/bog/a.jpg"], ["a.jpg"]),
        (["/home/ann/x/bog/a.jpg", "/home/ann/x/b.jpg"], ["bog/a.jpg", "b.jpg"]),
        (["/home/ann/a.jpg", "/mnt/b.jpg", np.eye(2)], ["a.jpg", "b.jpg", "photo 3"]),
    ],
)
def test_photo_names_omit_the_common_ancestor(photos, expected):
    assert format_photo_names(photos) == expected


def test_percentage_is_never_rounded_to_0_or_100():
    percentages = list(map(format_percentage, (0, 0.001, 0.5, 0.999, 1)))
    assert percentages == ["0%", "<1%", "50%", ">99%", "100%"]


def test_undefined_template_attribute_raises():
    with pytest.raises(jinja2.UndefinedError, match="evidence"):
        render_page("notebook.html", view=object())
