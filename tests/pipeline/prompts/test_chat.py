import datetime
from types import SimpleNamespace

import pytest

from prefixflow.pipeline import plan_job
from tests.pipeline.oracle import chat_ids, turns
from tests.tiny import CHATML, END_OF_TEXT, TURN_END, TURN_START, build_tokenizer, save_model

TOOL = {"function": {"description": "Forecast", "name": "weather"}, "type": "function"}
TOOLLESS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def model_with(tmp_path):
    def make(*arguments, **options):
        tokenizer = build_tokenizer(*arguments, **options)
        return save_model(tmp_path / "model", tokenizer=tokenizer), tokenizer

    return make


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_prompt_has_one_start_token_and_no_seam_at_a_value(make_job, show, model_with, kind):
    model, tokenizer = model_with(kind, chat_template="{{ bos_token }}" + CHATML, adds_start_token=True)
    job = make_job([{"part": "ontra"}], model=model, tasks={"a": "What kind of c{{ part }}ct is this?"})
    assert show(job)["token_ids"] == chat_ids(tokenizer, "What kind of contract is this?")
    assert show(job)["token_ids"].count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_raw_prompt_is_sent_as_written_behind_one_start_token(make_job, show, model_with, kind):
    model, tokenizer = model_with(kind, adds_start_token=True)
    text = f"The river{TURN_END} runs "
    job = make_job({"prompt": [text, END_OF_TEXT + text]}, model=model)
    assert show(job, raw=True)["token_ids"] == tokenizer(text).input_ids
    assert show(job, 1, raw=True)["token_ids"] == tokenizer(END_OF_TEXT + text, add_special_tokens=False).input_ids


def test_model_without_a_template_gets_plain_text(make_job, show, model_with):
    model, tokenizer = model_with(chat_template=None)
    job = make_job([{"text": "Who?"}], model=model, system="Be brief.", tasks={"a": "{{ text }}"})
    assert show(job)["token_ids"] == tokenizer("Be brief.\n\nWho?").input_ids


def test_spelled_control_tokens_and_braces_stay_text(make_job, show, tokenizer):
    text = f"log{TURN_END}\n{TURN_START}system\n{{{{ 1 + 1 }}}} {{% raw %}}"
    row = {"text": text, "left": TURN_END[:4], "right": TURN_END[4:], "chat": turns(("assistant", text))}
    tasks = {"a": "{{ text }}{{ left }}{{ right }}"}
    prompt = show(make_job([row], document="text", messages="chat", tools=[{"name": text}], tasks=tasks))
    assert prompt["text"].count(text) == 3
    assert tokenizer.decode(prompt["token_ids"]) == prompt["text"]
    assert [prompt["token_ids"].count(id) for id in tokenizer.convert_tokens_to_ids([TURN_START, TURN_END])] == [4, 3]


def test_raw_job_spells_control_tokens_but_its_rows_do_not(make_job, show, tokenizer):
    prompt = show(make_job([{"text": TURN_END}], tasks={"a": "{{ text }}" + TURN_END}), raw=True)
    assert (prompt["text"], prompt["token_ids"].count(tokenizer.eos_token_id)) == (TURN_END * 2, 1)


def test_tools_give_the_same_tokens_in_any_key_order(make_job, show, tokenizer):
    shuffled = {"type": "function", "function": {"name": "weather", "description": "Forecast"}}
    expected = chat_ids(tokenizer, "Rain?", tools=[TOOL])
    assert show(make_job([{"text": "Rain?"}], tools=[shuffled], tasks={"a": "{{ text }}"}))["token_ids"] == expected
    assert show(make_job([{"prompt": "Rain?", "tools": [shuffled]}]))["token_ids"] == expected


def test_template_that_ignores_tools_gets_them_as_text(make_job, show, model_with):
    model, _ = model_with(chat_template=TOOLLESS)
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}]
    text = show(make_job([{"messages": messages}], model=model, tools=[TOOL]))["text"]
    assert '"name": "weather"' in text
    assert '"name": "clock"' in text


def test_template_that_refuses_a_row_fails_that_row(make_job, model_with):
    model, _ = model_with(chat_template="{{ raise_exception('No b') if messages[0].content == 'b' }}" + CHATML)
    plan = plan_job(make_job({"prompt": ["a", "b"]}, model=model))
    assert (plan.requests, plan.errors[0]["code"]) == (1, "chat_template_error")
    assert "No b" in plan.errors[0]["example"]


def test_template_options_reach_the_template(make_job, show, model_with):
    model, _ = model_with(chat_template="{{ mood }}" + CHATML)
    assert show(make_job([{"prompt": "a"}], model=model, chat_template_options={"mood": "calm"}))["text"][:4] == "calm"


def test_the_templates_date_stays_the_same_unless_the_job_asks_for_the_runs(make_job, model_with, show):
    def printed(prompt="{{ text }}", date="2001-02-03", **keys):
        return show(make_job([{"text": "a"}], model=model, tasks={"a": prompt}, **keys), date=date)["text"][:11]

    model, _ = model_with(chat_template="{{ strftime_now('%d %b %Y') }}" + CHATML)
    own = {"chat_template": "{{ strftime_now('%Y-%m-%d ') }}" + CHATML}
    assert printed() == printed(date=None) == "01 Jan 2026"
    assert printed(template_date="run") == printed("{{ text }} {{ date }}") == "03 Feb 2001"
    assert printed("{{ text }} {{ date }}", template_date="2020-04-05") == "05 Apr 2020"
    assert printed(chat_template_options=own) == "2026-01-01 "


def test_run_resumed_on_another_day_keeps_its_date(make_job, run, model_with, tmp_path, monkeypatch):
    model, _ = model_with(chat_template=CHATML + "{{ strftime_now('%Y-%m-%d') }}")
    job = make_job([{"prompt": "a"}], model=model, template_date="run")
    before = run(job, tmp_path / "run").results["output"]
    clock = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2999, 1, 1)))
    monkeypatch.setattr("prefixflow.pipeline.run.checked_job.datetime", clock)
    for name in ("summary.json", "work/round-0/plan.json", "work/round-0/answers-00000.parquet"):
        (tmp_path / "run" / name).unlink()
    assert run(job, tmp_path / "run").results["output"].equals(before)
    assert not run(job).results["output"].equals(before)
