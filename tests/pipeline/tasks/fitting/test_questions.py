import pytest

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.tasks.fitting.questions import question_of


def form(**types):
    return {"json_schema": {"type": "object", "properties": {name: {"type": kind} for name, kind in types.items()}}}


@pytest.mark.parametrize(
    ("prompt", "answer", "kind"),
    [
        ("Who signed the lease? Be brief.", {}, "lookup"),
        ("According to the text, when does the lease end?", {}, "lookup"),
        ("Extract the invoice number.", form(number="integer"), "lookup"),
        ("Who signed the lease? When does the lease end?", {}, "facts"),
        ("Which firms supply the mill?", form(firms="array", city="string"), "list"),
        ("List the suppliers.", {}, "list"),
        ("Fill in the form.", form(tenant="string", rent="number"), "facts"),
        ("Summarize the report.", {}, "overview"),
        ("Fill in the form.", form(tenant="string", summary="string"), "open"),
        ("What is this about?", {}, "open"),
        ("What should the tenant do next?", {}, "open"),
        ("Why did sales fall?", {}, "open"),
        ("Which firm won?", {"labels": ("ours", "theirs")}, "open"),
        ("Fill in the form.", form(is_late="boolean"), "open"),
        ("Wer hat unterschrieben?", {}, "open"),
    ],
)
def test_only_a_plain_question_of_fact_can_go_unanswered(prompt, answer, kind):
    assert question_of(prompt, Decoding(**answer)).kind == kind
