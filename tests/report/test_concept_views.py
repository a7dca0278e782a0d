import numpy as np
import pytest
from veduta.report.concept_views import build_concept_map


def test_concept_map_merges_concepts_with_the_same_name():
    labels = np.array([[0, 2, 2], [1, 1, 0]])
    sky, sea = build_concept_map(labels, ("sky", "sea", "sky"), (), np.float32([1, -2, 3])).regions
    assert (sky.name, sky.area_fraction, sky.evidence) == ("sky", pytest.approx(4 / 6), 4)
    assert (sea.number, sea.svg_path) == (2, "M0 1H2v1H0z")
