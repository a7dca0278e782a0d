import pytest
from support.label_sources import create_files, read_label_text
from veduta.runtime.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")

TABLE = "Bild,Ort,Boden,Art\n1,n,peat,bog\n1,s,clay,fen\n"
OVERRIDES = {"path_column": "bild", "folder_column": "Ort", "group_column": "Ort"}


def test_overrides_select_columns_by_name(tmp_path):
    paths = create_files(tmp_path, "n/1.jpg", "s/1.jpg")
    dataset = read_label_text(tmp_path, TABLE, label_column="Art", **OVERRIDES)
    assert (dataset.paths, dataset.labels, dataset.groups) == (paths, ["bog", "fen"], ["n", "s"])


def test_missing_override_error_lists_the_columns(tmp_path):
    create_files(tmp_path, "n/1.jpg", "s/1.jpg")
    with pytest.raises(DataError, match=r"no column 'Typ'.*Bild, Ort"):
        read_label_text(tmp_path, TABLE, label_column="Typ", **OVERRIDES)


def test_only_unused_column_becomes_the_label_with_a_warning(tmp_path):
    create_files(tmp_path, "n/1.jpg", "s/1.jpg")
    with pytest.warns(UserWarning, match="column 'Art'"):
        assert read_label_text(tmp_path, "Bild,Art\nn/1.jpg,bog\n").labels == ["bog"]
