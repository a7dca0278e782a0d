import pytest
from veduta.tables.predictions import PredictionRow


@pytest.mark.parametrize(
    ("cells", "is_user_labelled", "is_uncertain"),
    [
        ({}, False, False),
        ({"unsure": "FALSCH", "confidence": "0,9"}, False, False),
        ({"unsure": "TRUE", "reason": "blank"}, False, True),
        ({"unsure": ""}, True, False),
        ({"reason": "blank"}, True, False),
        ({"unsure": "true"}, True, True),
        ({"unsure": "ask Ann"}, True, True),
        ({"label": "moor"}, True, False),
        ({"label": "moor", "unsure": "true", "reason": "blank"}, True, False),
        ({"labelled_by": "Ann"}, True, False),
        ({"guess": "", "label": "fen"}, True, False),
        ({"guess": "", "unsure": "true"}, False, True),
    ],
)
def test_row_detects_user_labels_and_uncertainty(cells, is_user_labelled, is_uncertain):
    predicted_row = PredictionRow(
        "1.jpg", "bog", "0.9000", "false", "fen", guess="bog", labelled_by="model"
    )
    row = PredictionRow.from_cells(predicted_row._asdict() | cells)
    assert (row.is_user_labelled(), row.is_uncertain()) == (is_user_labelled, is_uncertain)
