import json

import pytest

from prefixflow.pipeline import JobError, plan_job
from tests.pipeline.oracle import chat_ids, generate, turns

QUESTION = ("user", "Who?")


@pytest.fixture
def table(tmp_path, make_job):
    def job(*rows, **keys):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return make_job(tmp_path / "rows.jsonl", **keys)

    return job


def test_a_system_column_is_the_system_turn(table, show, tokenizer):
    own = turns(("system", "Two."), QUESTION)
    job = table(
        {"prompt": "Who?", "system_prompt": "One.", "messages": float("nan")},
        {"messages": own, "system": "One."},
        {"messages": own, "system": "Two."},
    )
    for row, system in enumerate(["One.", "One.\n\nTwo.", "Two."]):
        assert show(job, row)["token_ids"] == chat_ids(tokenizer, turns(("system", system), QUESTION))


def test_sampling_params_lie_between_the_job_and_a_column(table, run):
    own = [{}, {"sampling_params": {"max_tokens": 2, "n": 1}}, {"sampling_params": {"max_tokens": 2}, "max_tokens": 3}]
    results = run(table(*({"prompt": "Who?", **row} for row in [*own, {"sampling_params": {"n": 2}}]))).results
    assert results["completion_tokens"].to_list()[:3] == [4, 2, 3]
    assert "unknown key 'n'" in results["error"][3]


def test_other_tools_columns_are_refused_with_the_name_to_use_unless_kept(table):
    row = {"prompt": "Who?", "n": 3, "guided_choice": ["a"], "max_new_tokens": 2}
    with pytest.raises(JobError, match=r"'max_new_tokens': Name it 'max_tokens'.*'labels'.*'n': Repeat the row"):
        plan_job(table(row))
    assert plan_job(table(row, id="n", keep=["guided_choice", "max_new_tokens"])).requests == 1


def test_a_last_assistant_turn_is_continued(table, run, show, tokenizer, tiny_model):
    begun = turns(QUESTION, ("assistant", "The tenant"))
    job = table(
        {"messages": begun},
        {"messages": turns(QUESTION, ("assistant", ""))},
        {"messages": begun, "labels": ["pays", "keeps"]},
        {"messages": turns(QUESTION, ("assistant", '{"a":')), "schema": {"type": "object"}},
    )
    prompt = tokenizer.apply_chat_template(begun, continue_final_message=True, return_dict=False)
    assert [show(job, row)["token_ids"] for row in (0, 1)] == [prompt, chat_ids(tokenizer, "Who?")]
    results = run(job).results
    assert results["output"][0] == tokenizer.decode(generate(tiny_model, [prompt], 4)[0], skip_special_tokens=True)
    assert results["output"][2] in ("pays", "keeps")
    assert results["error_code"].to_list() == [None, None, None, "invalid_messages"]


def test_data_sets_are_answered_as_they_are_published(table, show, tokenizer):
    talk = turns(("system", "Be brief."), QUESTION, ("assistant", "Ann."), ("user", "Why?"), ("assistant", "Rent."))
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[turn["role"]], "value": turn["content"], "weight": None} for turn in talk]
    for row, asked in [
        ({"conversations": shared}, talk[:4]),
        ({"conversations": json.dumps(shared[:2])}, talk[:2]),
        ({"conversation": talk}, talk[:4]),
        ({"messages": shared[:4]}, talk[:4]),
        ({"prompt": talk[:2], "completion": talk[2:3]}, talk[:2]),
        ({"prompt": "Who? ", "messages": talk}, talk[:2]),
        ({"prompt": talk[:4], "messages": talk}, talk[:4]),
    ]:
        assert show(table(row))["token_ids"] == chat_ids(tokenizer, asked)
    job = table({"conversations": shared[:3]}, messages="conversations", tasks={"a": "Why?"})
    assert show(job)["token_ids"] == chat_ids(tokenizer, talk[:4])


def test_a_prompt_that_its_messages_lack_is_an_error(table, run):
    [error] = run(table({"prompt": "Why?", "messages": turns(QUESTION)})).results["error"]
    assert "both a prompt and messages" in error


def test_a_job_runs_without_its_expected_column(table, run, caplog):
    task = {"prompt": "{{ text }}", "labels": ["a", "b"], "expected": "known"}
    result = run(table({"text": "Who?"}, tasks={"kind": task}))
    assert result.results["kind"][0] in ("a", "b") and not result.summary.get("metrics")
    assert "no metrics: the input has no column 'known'" in caplog.text
