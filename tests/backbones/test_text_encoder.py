import pytest
from veduta.backbones.text_encoder import build_caption


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("living_room", "a photo of a living room."),
        ("office", "a photo of an office."),
        ("the front of a house", "a photo of the front of a house."),
        ("A satellite photo of a lake", "A satellite photo of a lake"),
    ],
)
def test_build_caption_applies_the_prompt_template(class_name, expected):
    assert build_caption(class_name) == expected
