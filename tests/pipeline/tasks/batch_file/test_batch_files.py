import json

import polars as pl
import pytest
import torch
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion
from transformers import AutoModelForCausalLM

from prefixflow.engine import Completion as EngineCompletion
from prefixflow.pipeline import JobError, plan_job, report_runs
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Answer
from tests.tiny import build_tokenizer, save_model

SYSTEM = {"role": "system", "content": "You are a careful assistant. Answer the question in one short sentence."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Lisbon", "Évora"]}, "open": {"type": "boolean"}},
    "required": ["city", "open"],
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def chat(text="Who are the parties?", **body):
    limit = {} if "max_completion_tokens" in body else {"max_tokens": 6}
    return "/v1/chat/completions", {"messages": [SYSTEM, {"role": "user", "content": text}], **limit, **body}


def completion(prompt="The river runs", **body):
    return "/v1/completions", {"prompt": prompt, **body}


@pytest.fixture
def write(tmp_path, tiny_model):
    def write(*requests, extra=""):
        lines = [
            {"custom_id": f"line-{n}", "method": "POST", "url": url, "body": {"model": str(tiny_model), **body}}
            for n, (url, body) in enumerate(requests)
        ]
        (path := tmp_path / "batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + extra)
        return path

    return write


def lines(result, name="output.jsonl"):
    return [json.loads(line) for line in (result.folder / name).read_text().splitlines()]


def errors_of(result):
    return [line["error"] or line["response"]["body"]["error"] for line in lines(result, "errors.jsonl")]


def parsed(result):
    bodies = [line["response"]["body"] for line in lines(result)]
    kinds = {"chat.completion": ChatCompletion, "text_completion": Completion}
    return [kinds[body["object"]].model_validate(body, strict=True) for body in bodies]


@pytest.fixture(scope="module")
def logprobs_after(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()


def test_the_openai_types_parse_every_kind_of_line(run, write, tiny_model):
    forced = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}, "max_tokens": 60}
    result = run(
        write(
            chat(),
            chat("When does it end?", max_completion_tokens=3, user="u", stream=False, logit_bias={}, stop=None),
            chat(n=3, temperature=1, logprobs=True, top_logprobs=2),
            chat(response_format=AS_JSON, max_tokens=60),
            chat(**forced),
            completion(),
            completion(["The tenant", "The weather"], n=2, logprobs=1, temperature=1),
        )
    )
    plain, short, several, shaped, called, text, listed = parsed(result)
    assert [line["custom_id"] for line in lines(result)] == result.results["custom_id"].to_list()
    assert not lines(result, "errors.jsonl") and plain.model == str(tiny_model)
    assert plain.choices[0].message.content == result.results["output"][0]
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (3, "length")
    assert len({choice.message.content for choice in several.choices}) == 3
    assert json.loads(shaped.choices[0].message.content).keys() == {"city", "open"}
    assert json.loads(called.choices[0].message.tool_calls[0].function.arguments).keys() == {"city", "open"}
    assert text.usage.completion_tokens == 16
    assert [choice.index for choice in listed.choices] == [0, 1, 2, 3]
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in parsed(result)]
    assert cached == result.results["cached_tokens"].to_list() and sum(cached) > 50


@pytest.mark.parametrize("cache", ["off", "prefix", "all"])
def test_several_choices_count_their_prompt_once(run, write, meter, cache):
    path = write(chat(n=4, temperature=1, seed=3), chat("Why?", n=2), chat(temperature=1, seed=3))
    result = run(path, cache=cache, shard_rows=2)
    sampled, greedy, alone = parsed(result)
    assert sampled.usage.prompt_tokens == alone.usage.prompt_tokens
    assert sampled.choices[0].message == alone.choices[0].message
    assert sampled.usage.completion_tokens > alone.usage.completion_tokens
    assert greedy.choices[0].message == greedy.choices[1].message
    assert result.results["output"][0] == sampled.choices[0].message.content
    summary = result.summary
    assert summary["forward_tokens"] == meter.tokens
    assert summary["amortized_tokens"] == pytest.approx(summary["computed_tokens"])
    assert summary["prompt_tokens"] == plan_job(path).prompt_tokens


def test_no_two_samples_share_their_draws(run, write):
    seeded = [completion(n=4, temperature=1, seed=seed) for seed in (0, 1)]
    replies = parsed(run(write(*seeded, completion(["The river runs"] * 2, n=2, temperature=1))))
    assert len({choice.text for reply in replies for choice in reply.choices}) == 12


def test_values_that_the_services_accept_give_the_plain_answer(run, write):
    neutral = chat(prompt_cache_options={"mode": "implicit"}, min_tokens=0, ignore_eos=False, stop_token_ids=[])
    plain, narrowest, same = parsed(run(write(chat(), chat(temperature=1, top_p=0), neutral)))
    assert plain.choices == narrowest.choices == same.choices


def test_a_last_assistant_turn_is_continued(write, show):
    begun = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "It is"}]
    path = write(chat(messages=begun, continue_final_message=True, add_generation_prompt=False))
    assert show(path)["text"].endswith("assistant\nIt is")


def test_a_call_has_the_listed_arguments_in_their_order(run, write):
    def call(*names):
        properties = {name: {"type": "boolean"} for name in names}
        parameters = {"type": "object", "properties": properties, "required": names}
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
        return chat(tools=[tool], tool_choice="required", max_tokens=40)

    choices = [reply.choices[0] for reply in parsed(run(write(call("reason", "answer"), call())))]
    arguments = [list(json.loads(choice.message.tool_calls[0].function.arguments)) for choice in choices]
    assert arguments == [["reason", "answer"], []]
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}


def test_a_last_token_that_adds_no_character_keeps_its_logprobs(tokenizer):
    tokens = tokenizer.encode("a🦀")[:-1]
    assert tokenizer.decode(tokens) == tokenizer.decode(tokens[:-1])
    cut = EngineCompletion(0, tokens, finish_reason="length", rankings=[[(token, -1.0)] for token in tokens])
    decoders = Decoders(ModelTokenizer(tokenizer.backend_tokenizer, ()), {tokenizer.eos_token_id})
    assert len(decoders.read(Decoding(logprobs=0).stored, cut, Answer(order=0, row=0, task="t")).logprobs) == len(
        tokens
    )


def test_a_provider_bills_every_choice_and_one_prompt(run, write, tmp_path):
    (rates := tmp_path / "rates.yaml").write_text("input: 1000000\noutput: 1000000\n")
    result = run(write(chat(n=3, temperature=1), chat("Why?", n=2)))
    report_runs([result.folder], price=str(rates))
    costs = pl.read_parquet(result.folder / "costs.parquet").filter(scenario="uncached")
    assert costs["usd"].sum() == pytest.approx(result.summary["prompt_tokens"] + result.summary["completion_tokens"])


def test_logprobs_are_the_models_own(run, write, tokenizer, logprobs_after):
    [reply] = parsed(run(write(completion(max_tokens=5, logprobs=3, frequency_penalty=2.0))))
    ids, logprobs = tokenizer.encode("The river runs"), reply.choices[0].logprobs
    assert len(logprobs.tokens) == 5
    for picked, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        expected = logprobs_after(ids)[-1]
        assert sorted(top.values(), reverse=True)[:3] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-4)
        ids.append(int((expected - picked).abs().argmin()))
    assert tokenizer.decode(ids[-5:]) == reply.choices[0].text


def test_forced_tokens_have_logprobs_and_the_answer_stays(run, write, show, tokenizer, logprobs_after):
    path = write(*(chat(response_format=AS_JSON, max_tokens=60, logprobs=wanted) for wanted in (True, False)))
    scored, plain = (reply.choices[0] for reply in parsed(run(path)))
    assert json.loads(scored.message.content) == json.loads(plain.message.content) and plain.logprobs is None
    assert b"".join(bytes(token.bytes) for token in scored.logprobs.content).decode() == scored.message.content
    prompt, opening = show(path)["token_ids"], tokenizer.encode('{"city')
    expected = logprobs_after(prompt + opening)[len(prompt) - 1 : -1].gather(1, torch.tensor(opening)[:, None])
    given = [token.logprob for token in scored.logprobs.content[: len(opening)]]
    assert given == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_a_stop_string_is_in_neither_the_text_nor_the_logprobs(run, write):
    whole = parsed(run(write(completion(logprobs=0))))[0].choices[0]
    at = next(
        n for n, token in enumerate(whole.logprobs.tokens) if n and token.isalpha() and whole.text.count(token) == 1
    )
    cut = parsed(run(write(completion(logprobs=0, stop=whole.logprobs.tokens[at]))))[0].choices[0]
    assert cut.finish_reason == "stop" and cut.logprobs.tokens == whole.logprobs.tokens[:at]


def test_stored_answers_keep_their_logprobs(run, write, meter):
    path = write(chat(n=2, temperature=1, logprobs=True, top_logprobs=2))
    [first], [second] = (parsed(run(path, cache="all")) for _ in range(2))
    assert meter.engines == 1 and first.choices == second.choices
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens


def test_a_text_completion_is_sent_as_written_after_the_start_token(write, show, tmp_path):
    tokenizer = build_tokenizer("metaspace", adds_start_token=True)
    model = save_model(tmp_path / "model", tokenizer=tokenizer)
    prompt = "The river<|im_end|>"
    assert show(write(completion(prompt)), model=model)["token_ids"] == tokenizer.encode(prompt)


def test_a_bad_line_goes_to_the_errors_with_its_cause(run, write):
    bad = {
        "body.logit_bias": chat(logit_bias={"5": 10}),
        "Did you mean 'temperature'": chat(temprature=1),
        "body.continue_final_message": chat(continue_final_message=True),
        "body.echo": completion(echo=True),
        "body.tools": chat(tools=[TOOL]),
        "/v1/embeddings": ("/v1/embeddings", {"input": "a"}),
        "token ids": completion([1, 2]),
        "body.n ": chat(n=0),
        "body.top_p": chat(top_p=7),
        "differ": chat(max_tokens=2, max_completion_tokens=3),
        "top_logprobs": chat(top_logprobs=2),
        "body.response_format": chat(response_format={"type": "json_schema"}),
        "body.stop": chat(response_format=AS_JSON, stop="}"),
        "cut off": chat(response_format=AS_JSON, max_tokens=2, logprobs=True),
        "message 0": chat(messages=[{"role": "robot", "content": "a"}]),
        "no messages": ("/v1/chat/completions", {}),
    }
    result = run(write(chat(), *bad.values(), extra='{"custom_id": "cut", "bo'))
    assert [line["custom_id"] for line in lines(result)] == ["line-0"]
    errors = lines(result, "errors.jsonl")
    assert [line["custom_id"] for line in errors] == [*(f"line-{n + 1}" for n in range(len(bad))), None]
    for cause, line, error in zip([*bad, "cannot be read"], errors, errors_of(result), strict=True):
        assert cause in error["message"]
        if cause in ("cut off", "cannot be read"):
            assert line["response"] is None
        else:
            assert (line["response"]["status_code"], line["error"]) == (400, None)
            assert ErrorObject.model_validate(error, strict=True).type == "invalid_request_error"


def test_a_setting_beside_the_body_is_named(run, write):
    result = run(write(chat(), extra=json.dumps({"custom_id": "a", "body": chat()[1], "temperature": 1})))
    [line] = lines(result, "errors.jsonl")
    assert line["custom_id"] == "a" and "temperature: must be inside body" in errors_of(result)[0]["message"]


def test_a_repeated_id_is_refused(write):
    path = write(chat(), chat(), extra=json.dumps({"custom_id": "line-1", "body": {}}))
    with pytest.raises(JobError, match=r"line 3\) repeats the custom_id 'line-1' of row 1"):
        plan_job(path)


def test_the_model_comes_from_the_lines_unless_one_is_given(write, tiny_model):
    with pytest.raises(JobError, match=r"several models .*\./other"):
        plan_job(path := write(chat(), chat(model="./other")))
    assert plan_job(path, model=tiny_model).requests == 2
    with pytest.raises(JobError, match=r"name the model \./other; to run another, pass --model"):
        plan_job(write(chat(model="./other")))
    assert plan_job(write(chat(model="gpt-4o-mini")), price="openai:gpt-4o-mini").tokenizer == "tiktoken"


def test_a_text_completion_keeps_its_leading_space(run, write, tmp_path):
    model = save_model(tmp_path / "model", tokenizer=build_tokenizer("metaspace"))
    prompts = [f"The river runs {number}" for number in range(30)]
    [reply] = parsed(run(write(completion(prompts, logprobs=0, max_tokens=1)), model=model))
    spaced = [choice for choice in reply.choices if choice.logprobs.tokens[0].startswith(" ")]
    assert spaced and all(choice.text == choice.logprobs.tokens[0] for choice in spaced)


def test_a_limit_beyond_the_window_is_blamed_on_the_limit(run, write):
    assert "--max-tokens" in errors_of(run(write(chat(max_tokens=16_384))))[0]["message"]
