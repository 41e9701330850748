import pytest

from prefixflow.pipeline.tasks.finding.terms import terms


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("नदी का पानी।", ["नदी", "का", "पानी"]),
        ("நதி நீர்", ["நதி", "நீர்"]),
        ("نَهْر، نهر؟", ["نهر", "نهر"]),
        ("ወንዝ፡ውሃ።", ["ወንዝ", "ውሃ"]),
        ("ទន្លេ", ["ទន", "ន្", "្ល", "លេ"]),
        ("河流很冷", ["河流", "流很", "很冷"]),
        ("The rivers' 1,500 bridges", ["river", "1500", "bridge"]),
    ],
)
def test_words_are_found_in_every_script(text, expected):
    assert terms(text) == expected
