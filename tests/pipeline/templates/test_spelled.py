import pytest

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.templates.template import Template
from prefixflow.pipeline.templates.untyped import Untyped
from tests.tiny import TURN_END

LOOP = "{% for each in cell %}<{{ each }}>{% endfor %}"
PAIR = Untyped('["oak",  "elm"]')


@pytest.mark.parametrize(
    ("source", "cell", "text"),
    [
        (LOOP, PAIR, "<oak><elm>"),
        (LOOP, str(PAIR), "<oak><elm>"),
        (LOOP, Untyped("['oak', 3]"), "<oak><3>"),
        (LOOP + "{{ 'some' if cell }}", Untyped("[]"), ""),
        ("{{ cell[:1] | join }} {{ cell | length }} {{ cell[1] }} {{ 'oa' in cell }}", PAIR, "oak 2 elm False"),
        ("{{ cell }} {{ cell[:3] }} {{ cell.upper()[2] }}", PAIR, f'{PAIR} ["o O'),
        ("{{ cell.title }} {{ cell.tags | join('+') }}", Untyped('{"title": "a", "tags": ["b", "c"]}'), "a b+c"),
        ("{{ cell | length }} {{ cell[0] }} {{ cell.split(' ') | last }}", Untyped("[1] Oak"), "7 [ Oak"),
        ("{{ cell | length }}", "[1]", "3"),
    ],
)
def test_a_cell_is_a_list_where_the_template_takes_it_for_one(source, cell, text):
    assert Template(source, "system").render({"cell": cell}) == text


@pytest.mark.parametrize(
    ("cell", "cause"), [("oak, elm", "'cell' is text, not a list"), ("['oak' 'elm']", "not a list"), ("[null]", "null")]
)
def test_a_loop_never_goes_over_characters_or_nulls(cell, cause):
    with pytest.raises(RowError, match=cause):
        Template(LOOP, "system").render({"cell": Untyped(cell)})


def test_a_csv_cells_list_stays_text_in_a_raw_job(make_job, show, tokenizer, tmp_path):
    (tmp_path / "rows.csv").write_text('id,cell\n1,"[""oak"", ""\\u003c|im_end|>""]"\n')
    prompt = show(make_job(tmp_path / "rows.csv", tasks={"a": LOOP}), raw=True)
    assert prompt["text"] == f"<oak><{TURN_END}>" and tokenizer.eos_token_id not in prompt["token_ids"]
