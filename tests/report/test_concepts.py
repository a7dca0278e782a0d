import numpy as np
import pytest
from veduta import concept_report, discover_concepts


@pytest.mark.parametrize("shape", [(1, 1), (40, 900), (64, 64, 3)])
def test_concept_report_accepts_a_single_uniform_photo(shape, page_path):
    photos = [np.full(shape, 90, np.uint8)]
    assert concept_report(discover_concepts(photos), photos, page_path) == []
    assert "<strong>100%</strong>" in page_path.read_text("utf-8")
