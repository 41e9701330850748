import pytest
from tokenizers import AddedToken

from prefixflow.pipeline.prompts.end_tokens import missing_end_tokens
from tests.tiny import CHATML, END_OF_TEXT, TURN_END, TURN_START, build_tokenizer, save_model

DONE = "<done>"


def closed_by(closing, ending=""):
    return "{% for m in messages %}<|im_start|>{{ m.content }}" + closing + "{% endfor %}" + ending


@pytest.mark.parametrize(
    ("template", "named", "missing"),
    [
        (CHATML, [TURN_END], []),
        (CHATML, [END_OF_TEXT], [TURN_END]),
        (None, [END_OF_TEXT], [TURN_END]),
        (closed_by(" \n\n<done>\n"), [TURN_END], [DONE]),
        (closed_by("<done>"), [DONE], []),
        (closed_by("<done>", END_OF_TEXT), [END_OF_TEXT], [DONE, TURN_END]),
        (closed_by("<done><|im_end|>"), [TURN_END], []),
        (closed_by("{{ '<|im_end|>' if loop.last else '<done>' }}"), [END_OF_TEXT], [TURN_END]),
        (closed_by(""), [TURN_END], [TURN_START]),
        ("{% for m in messages %}### {{ m.content }}\n\n{% endfor %}", [TURN_END], []),
        ("{{ raise_exception('no') }}", [END_OF_TEXT], [TURN_END]),
    ],
)
def test_the_token_that_ends_a_turn_is_found(template, named, missing):
    tokenizer = build_tokenizer(chat_template=template)
    tokenizer.add_tokens([DONE, AddedToken("\n\n")])
    ids = tokenizer.convert_tokens_to_ids
    assert missing_end_tokens(ids(named), tokenizer, {}) == set(ids(missing))


def test_a_label_ends_as_if_the_generation_config_named_the_end_of_a_turn(make_job, run, tmp_path):
    def probabilities(named):
        model = save_model(tmp_path / str(named), eos_token_id=named)
        job = make_job({"prompt": ["Who?", "When?"], "labels": [["yes", "no"]] * 2}, model=model)
        return run(job).results["output_probability"].to_list()

    assert probabilities([0]) == probabilities([0, 2]) != probabilities([2])
