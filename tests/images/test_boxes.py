import numpy as np
import pytest
from veduta.features.preprocessing import Preprocessing


@pytest.mark.parametrize("boxes", [[[0.5, 0.75, 1, 1]], np.float32([[0.5, 0.75, 1, 1]])])
def test_lists_and_arrays_of_boxes_become_hashable_tuples(boxes):
    assert {Preprocessing(ignore=boxes)} == {Preprocessing(ignore=((0.5, 0.75, 1.0, 1.0),))}


@pytest.mark.parametrize("ignore", [(0.5, 0.75, 1, 1), "0.5,0.75,1,1", None])
def test_ignore_must_be_a_list_of_boxes(ignore):
    with pytest.raises(ValueError, match="use a list of boxes"):
        Preprocessing(ignore=ignore)
