"""Label tables and lists in the formats that people and tools export."""

from pathlib import Path

import pytest
from support.label_sources import create_files, read_label_text
from veduta.data.labels import read_labelled
from veduta.runtime.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nforêt/1.jpg,forêt\nsea/2.jpg,sea",
        "\ufeffPath;Label;;\r\nforêt\\1.jpg;forêt;;\r\n;;;\r\nsea\\2.jpg;sea;;\r\n",
        "Survey 2024\n\nClass\tnote\tFile name\nforêt\tx, y\tforêt/1.jpg\nsea\t\tsea/2.jpg\n",
        'sep=,\npath, label\n"forêt/1.jpg", "forêt"\npath,label\n sea/2.jpg , sea \n',
        "path,label\rfore\u0302t/1.jpg,fore\u0302t\r./sea/2.jpg,sea\r",
        "forêt/1.jpg,forêt\nsea/2.jpg,sea\n",
        "forêt/1.jpg\nsea/2.jpg\n",
        "\ufeff# split 1\r\n./forêt/1.jpg \r\n\r\nsea\\2.jpg",
        "path\nforêt/1.jpg\nsea/2.jpg\n",
        "forêt/1\nsea/2\n",
        "id,species\n1,forêt\n2,sea\n",
        "1,forêt\n2,sea\n",
        "forêt,1.jpg\nsea,2.jpg\n",
        "id,annotator,choice,image\n2,1,forêt,/data/upload/3/1.jpg\n1,1,sea,/data/upload/3/2.jpg\n",
        "File,RelativePath,Label\n1.JPG,FORÊT,forêt\n2.JPG,sea,sea\n",
        "filename,path,class\n1.jpg,forêt,forêt\n2.jpg,sea,sea\n",
        "url,tag\nhttps://example.invalid/for%C3%AAt/1.jpg?s=2,forêt\ns3://bucket/2.jpg,sea\n",
        "image,labels\nD:\\old\\forêt\\1.jpg,['forêt']\nD:\\old\\sea\\2.jpg,['sea']\n",
        "filename, forêt, sea, bog\n1.jpg, 1, 0, 0\n2.jpg, 0, 1, 0\n",
        "image_id;forêt;sea\n1;x;\n2;;X\n",
        "1.jpg forêt\nsea/2.jpg   sea\n",
        "file label\n1 forêt\n2 sea\n",
        "path,label\nforêt/1.jpg,forêt\nsea/2.jpg,sea\nsea/2.jpg,sea\n",
    ],
)
def test_every_export_format_gives_the_same_labels(tmp_path, text):
    paths = create_files(tmp_path / "photos", "forêt/1.jpg", "sea/2.jpg")
    (tmp_path / "labels").write_bytes(text.encode())
    dataset = read_labelled(tmp_path / "labels", root=tmp_path / "photos")
    assert all(map(Path.samefile, dataset.paths, paths, strict=True))
    assert (dataset.labels, dataset.groups) == (["forêt", "sea"], None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"path,label\n", "no row"),
        (b"some notes\non the survey", "line 1.*path and label"),
        (b"file,soil,cover\na/1.jpg,a,b", "--label-column"),
        (b"file,species,habitat\na/1.jpg,a,b", "--label-column"),
        (b'path,label,note\na/1.jpg,a,"wet\na/2.jpg,b,\n', "line 2.*quotes"),
        (b'[{"image": "a/1.jpg"}]', "JSON"),
        (b"path,label\na/1.jpg,1\na/2.jpg,1.0", "line 3.*'1'"),
        (b"path,label\na/1.png,a", "1.jpg differs in its suffix"),
        (b"path,label\n001,a", "leading zeros"),
        (b"path,label\nhttps://example.invalid/7.jpg,a", "no URL"),
        (b"path,label\nD:\\photos\\7.jpg,a", "another machine"),
        (b"path,label\na/1.jpg,a\n./a/1.jpg,b", "line 3: several labels.*line 2"),
        (b"file,a,b\na/1.jpg,1,1", "line 2: several labels"),
        (b"file,label1,label2\na/1.jpg,a,b", "line 2: several labels"),
        (b"path,label\na/1.jpg,\"['a', 'b']\"", "line 2: several labels"),
        (b"path,label\na/1.jpg,a\na/2.jpg,b\na/3.jpg,a; b", "line 4: several labels"),
        (b"file,a,b\na/1.jpg,1,0\na/2.jpg,0,1\na/3.jpg,?,0", "line 4.*neither 0 nor 1"),
        (b"a/1.jpg 0 1 1", "line 1: several labels"),
        ("path,label\na/1.jpg,forêt".encode("cp1252"), "CSV UTF-8"),
        ("path,label\na/1.jpg,a".encode("utf-16-le"), "CSV UTF-8"),
        (b"path,label\nother/1.jpg,a", "--root"),
        (b"path,label\na/1.jpg,a,b", "line 2: 3 cells"),
        (b"path,label\n,a", "line 2.*no path"),
        (b'path,label\na/1.jpg,"a\na/2.jpg,b\n', "quotes"),
        (b"path,label,label\na/1.jpg,a,b", "two columns"),
        (b"path,label\na/1.jpg,Sea\na/2.jpg,sea", "line 3.*'Sea'"),
        (b"a/1.jpg\n2.jpg", "line 2.*class"),
    ],
)
def test_invalid_label_file_error_names_the_cause(tmp_path, content, cause):
    create_files(tmp_path, "a/1.jpg")
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read_labelled(tmp_path / "labels.csv")


def test_blank_and_unsure_rows_are_skipped_with_warnings(tmp_path):
    create_files(tmp_path, "1.jpg")
    text = (
        "path,label,unsure,group\n1.jpg,a,FALSE,x\n2.jpg,b,TRUE,x\n3.jpg,,,x\n"
        "4.jpg,Unsure,,x\n5.jpg,b,,y\n"
    )
    with pytest.warns(UserWarning) as warnings:
        dataset = read_label_text(tmp_path, text)
    assert (dataset.labels, dataset.groups) == (["a", "b"], ["x", "y"])
    assert "1 row with no label" in str(warnings[0].message)
    assert "2 rows marked unsure" in str(warnings[1].message)


def test_indoor67_list_has_its_published_counts(data, tmp_path):
    create_files(tmp_path, "gameroom/bt_132294gameroom2.jpg")
    dataset = read_labelled(data("indoor67-lists/TrainImages.txt"), root=tmp_path)
    assert (len(dataset.paths), len(set(dataset.labels)), dataset.groups) == (5360, 67, None)


def test_suspicious_class_names_give_warnings(tmp_path):
    create_files(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    with pytest.warns(UserWarning, match="'bog fen' looks like several labels"):
        read_label_text(tmp_path, "1.jpg,bog\n2.jpg,fen\n3.jpg,bog fen\n")
    with pytest.warns(UserWarning, match="merge the classes 1.1 and 1.10"):
        dataset = read_label_text(tmp_path, "1.jpg,1.1\n2.jpg,1.10\n3.jpg,01\n")
    assert dataset.labels == ["1.1", "1.10", "01"]
    dataset = read_label_text(tmp_path, '1.jpg,bog\n2.jpg,raised bog\n3.jpg,"fen, wet"\n')
    assert len(dataset.labels) == 3


def test_commas_in_list_entries_and_comments_are_not_delimiters(tmp_path):
    paths = create_files(tmp_path, "fen, wet/1.jpg", "bog/2.jpg")
    assert read_label_text(tmp_path, "fen, wet/1.jpg\nbog/2.jpg\n").labels == ["fen, wet", "bog"]
    assert read_label_text(tmp_path, "# by Ann, in May\nbog/2.jpg,bog\n").paths == paths[1:]
