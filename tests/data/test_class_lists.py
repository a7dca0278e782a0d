"""Class list files: headers, punctuation, values and colours."""

import pytest
from veduta import DataError
from veduta.data.class_names import read_classes
from veduta.data.masks import Legend


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.csv", "Class name,Description\ncoast,\nforest,\n"),
        ("a.csv", "Room;Description\ncoast;\nforest;\n"),
        ("a.csv", "category\ncoast\nforest\n"),
        ("a.csv", "class_id,class_name\n0,coast\n1,forest\n"),
        ("a.csv", "label;name\n0;coast\n1;forest\n"),
        ("a.txt", "id\tname\n0\tcoast\n1\tforest\n"),
        ("a.txt", "Classes:\n- coast\n- forest\n"),
        ("a.txt", '"coast",\n"forest"\n'),
        ("a.txt", "__ignore__\ncoast\nforest\n"),
        ("a.txt", "# label:color_rgb:parts:actions\ncoast:1,2,3::\nforest:4,5,6::\n"),
        ("a.json", '["coast", "forest"]'),
    ],
)
def test_class_file_gives_exactly_its_classes(file_name, text, tmp_path):
    (path := tmp_path / file_name).write_text(text)
    assert read_classes(str(path)) == {"coast": "coast", "forest": "forest"}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.txt", "coast:1,2,3::\nforest:4,5,6::\n"),
        ("a.txt", "1 2 3\tcoast\n4 5 6\tforest\n"),
        ("a.csv", "name,r,g,b\ncoast,1,2,3\nforest,4,5,6\n"),
        ("a.csv", "class,colour\ncoast,#010203\nforest,#040506\n"),
    ],
)
def test_class_file_gives_mask_colours(file_name, text, tmp_path):
    (path := tmp_path / file_name).write_text(text)
    legend = Legend.from_classes(str(path))
    assert (legend.names, legend.colours) == (("coast", "forest"), ((1, 2, 3), (4, 5, 6)))


def test_id_column_gives_mask_values(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,name\n7,coast\n3,forest\n")
    assert Legend.from_classes(str(path)).labels_by_value == {7: 0, 3: 1}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [("a.json", '{"names": ["a", "b"]}'), ("a.json", '["a", '), ("a.yaml", "names:\n- a\n- b")],
)
def test_unsupported_class_file_is_rejected(file_name, text, tmp_path):
    (path := tmp_path / file_name).write_text(text)
    with pytest.raises(DataError, match=r"JSON|YAML"):
        read_classes(str(path))
