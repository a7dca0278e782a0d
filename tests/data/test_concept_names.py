"""Parsing of the names file of `veduta concepts --names`."""

import pytest
from veduta import DataError
from veduta.data.concept_names import read_concept_names


@pytest.mark.parametrize(
    "text",
    [
        "concept,name\n1,sky\n2,\n3,prés salés\n",
        '\ufeffMy names\r\nName;Notes;Concept\r\n"sky";blue;concept 1\r\n;;\r\nprés salés;;3.0\r\n',
        "1,sky\n3\tprés salés",
        "# by eye\n1 sky\n\n2\nConcept 3: pre\u0301s  salés \n",
        "1. sky\n3 = prés salés\n1) sky",
    ],
)
def test_read_concept_names_accepts_informal_formats(text, tmp_path):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_concept_names(tmp_path / "names", 3) == {1: "sky", 3: "prés salés"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "names no concept"),
        (b"0,sky", "no concept 0; use 1 to 3"),
        (b"sky\nsea", "line 1: 'sky' is not a concept's number"),
        (b"1,sky\n1,sea", "line 2: concept 1 is already 'sky'"),
        (b"1,sky\n2,Sky", "spell it one way"),
        (b"1,2 sky", "several concepts"),
        (b"1 sky, 2 sea", "several concepts"),
        (b"1,trees,green", "put quotes"),
        ("1,prés".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_concept_names_rejects_invalid_or_ambiguous_files(content, message, tmp_path):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_concept_names(tmp_path / "names", 3)
