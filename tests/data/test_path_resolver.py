import pytest
from support.label_sources import create_files, read_label_text
from veduta.runtime.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def root(tmp_path):
    create_files(tmp_path, "n/1.jpg", "n/2.jpg", "s/1.jpg", "backup/s/3.jpg")
    return tmp_path


@pytest.mark.parametrize("name", ["s/2.jpg", "D:/old/s/2.jpg", "D:/old/e/2.jpg", "s/3.jpg"])
def test_missing_photo_never_resolves_to_another_directory(root, name):
    with pytest.warns(UserWarning, match="line 4.*in another directory"):
        dataset = read_label_text(root, f"path,label\nn/1.jpg,a\ns/1.jpg,a\n{name},b\n")
    assert not dataset.paths[2].exists()


def test_ambiguous_names_are_rejected(root):
    with pytest.raises(DataError, match="fits both"):
        read_label_text(root, "path,label\n1.jpg,a\n")
    with pytest.raises(DataError, match="both fit only"):
        read_label_text(root, "file,folder,label\n1.jpg,n,a\n1.jpg,s,a\n", root=root / "n")


def test_label_studio_upload_prefix_is_ignored(tmp_path):
    expected = create_files(tmp_path, "3/a.jpg", "b/My photo (1).jpg", "b/c.jpg")
    names = "/data/upload/3/12345678-a.jpg", "/data/upload/3/0f3a91c0-My_photo_1.jpg"
    rows = (f"{name},bog" for name in (*names, "0f3a91c1-c.jpg", "20240131-c.jpg"))
    dataset = read_label_text(tmp_path, "\n".join(["image,choice", *rows]))
    assert dataset.paths == [*expected, tmp_path / "20240131-c.jpg"]


@pytest.mark.parametrize(
    ("files", "prefixes", "message"),
    [(["a.jpg", "x/a.jpg"], "a", "fits both"), (["a.jpg"], "ab", "both fit only")],
)
def test_ambiguous_upload_is_an_error(tmp_path, files, prefixes, message):
    create_files(tmp_path, *files)
    rows = (f"/data/upload/1/{prefix * 8}-a.jpg,bog" for prefix in prefixes)
    with pytest.raises(DataError, match=message):
        read_label_text(tmp_path, "\n".join(["image,choice", *rows]))
