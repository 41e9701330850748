import pytest

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.templates.template import Template

VALUES = {"null": None, "empty": "", "names": ["a", None], "order": {"items": ["é<"], "note": None}}


@pytest.mark.parametrize(
    "expression",
    ["null", "null | upper", "'a' ~ null", "'%s' % null", "names | join", "names[1]", "order.note", "order.get('x')"],
)
def test_null_is_never_printed(expression):
    with pytest.raises(RowError) as caught:
        Template("{{ " + expression + " }}", "system").render(VALUES)
    assert caught.value.code == "null_value"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("[{{ empty }}]\n", "[]\n"),
        ("{{ null | default('unknown') }}", "unknown"),
        ("{% if null %}a{% endif %}{% if null is none %}b{% endif %}", "b"),
        ("{{ order.items }}", '["é<"]'),
        ("{{ names | tojson }}", '["a", null]'),
    ],
)
def test_values_print_as_written_and_nulls_can_be_tested(source, text):
    assert Template(source, "system").render(VALUES) == text


@pytest.mark.parametrize("source", ["{{ order.absent }}", "{{ empty.__class__ }}", "{{ names.append(1) }}"])
def test_undefined_or_unsafe_access_fails_the_row(source):
    with pytest.raises(RowError, match="system failed"):
        Template(source, "system").render(VALUES)


@pytest.mark.parametrize("keys", [{"tasks": {"a": "{{ text }}"}}, {"document": "text", "tasks": {"a": "Who?"}}])
def test_null_fails_its_row_and_an_empty_text_does_not(make_job, run, keys):
    results = run(make_job({"text": ["", None]}, **keys)).results
    assert results["error_code"].to_list() == [None, "null_value"]
    assert "task 'a', row 1: column 'text' is null" in results["error"][1]
