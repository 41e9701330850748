import json

from tests.pipeline.oracle import chat_ids, generate, nested_prompts
from tests.tiny import save_model


def test_sample_depends_on_seed_and_prompt_alone(make_job, run):
    rows = [{"prompt": prompt, "seed": seed} for prompt in nested_prompts()[:3] for seed in (1, 2)]
    together = run(make_job(rows, temperature=1.0)).results["output"].to_list()
    backwards = run(make_job(rows[::-1], temperature=1.0), cache="off", shard_rows=1).results["output"].to_list()
    alone = run(make_job(rows[3:4], temperature=1.0)).results["output"].to_list()
    assert len(set(together)) == len(rows)
    assert (backwards[::-1], alone) == (together, together[3:4])


def test_unseeded_rows_differ_and_follow_their_id(make_job, run):
    rows = [{"key": key, "prompt": "Who?"} for key in "abcd"]
    first, second = (run(make_job(r, id="key", temperature=1.0)).results["output"] for r in (rows, rows[::-1]))
    assert first.n_unique() == 4
    assert first.equals(second.reverse())


def test_stop_string_may_span_tokens_and_is_cut_off(make_job, run, tiny_model, tokenizer):
    prompts, rows, expected = nested_prompts()[:6], [], []
    for prompt, answer in zip(
        prompts, generate(tiny_model, [chat_ids(tokenizer, p) for p in prompts], 10), strict=True
    ):
        texts = [tokenizer.decode(answer[:end], skip_special_tokens=True) for end in range(len(answer) + 1)]
        for join in texts[1:-1]:
            stop = texts[-1][len(join) - 1 : len(join) + 1]
            if len(stop) == 2 and stop.isascii():
                rows.append({"prompt": prompt, "stop": ["never said", stop]})
                tokens = next(end for end, text in enumerate(texts) if stop in text)
                expected.append((texts[-1].partition(stop)[0], "stop", tokens))
    assert len(rows) > 5
    results = run(make_job(rows, max_tokens=10)).results
    assert results.select("output", "output_finish_reason", "completion_tokens").rows() == expected


def test_any_end_token_ends_the_answer_and_counts(make_job, run, tiny_model, tokenizer, tmp_path):
    prompts = nested_prompts()[:2]
    ids = [chat_ids(tokenizer, prompt) for prompt in prompts]
    first, second = generate(tiny_model, ids, 4)
    model = save_model(tmp_path / "model", eos_token_id=[first[1], second[2]])
    expected = [(tokenizer.decode(answer[:-1]), "stop", len(answer)) for answer in generate(model, ids, 8)]
    results = run(make_job({"prompt": prompts}, model=model, max_tokens=8)).results
    assert results.select("output", "output_finish_reason", "completion_tokens").rows() == expected


def test_nearest_setting_wins_and_the_option_beats_all(make_job, run):
    job = make_job([{"text": "a"}], tasks={"own": {"prompt": "Who?", "max_tokens": 2}, "inherited": "When?"})
    assert run(job).ledger["completion_tokens"].to_list() == [2, 4]
    assert run(job, max_tokens=3).ledger["completion_tokens"].to_list() == [3, 3]


def test_bad_setting_fails_its_row(make_job, run):
    results = run(make_job({"prompt": ["a", "b", "c"], "temperature": [-1.0, None, float("nan")]})).results
    assert results["error_code"].to_list() == ["invalid_setting", None, None]
    assert "temperature" in results["error"][0]


def test_extreme_setting_does_not_end_the_run(make_job, run, tmp_path):
    extremes = [{"top_k": 2**70}, {"temperature": 1e-300}, {"presence_penalty": 1e300}, {"max_tokens": 2**70}, {}]
    lines = [json.dumps({"prompt": "Who?", **setting}) for setting in extremes]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    results = run(make_job(tmp_path / "rows.jsonl", temperature=1.0)).results
    assert results["error_code"].tail(2).to_list() == ["too_long", None]
