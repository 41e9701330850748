import polars as pl
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefixflow.pipeline import JobError
from tests.pipeline.oracle import label_logprobs, turns
from tests.tiny import build_tokenizer, save_model

LABELS = ["bill", "billing", "billing dispute", "Donaudampfschifffahrtsgesellschaft", "très chaud"]


def assert_equal_brute_force(rows, model_name, prompts, labels):
    """`rows` have the columns of the tasks `best` and `all`, which has scores."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    for row, prompt in zip(rows.to_dicts(), prompts, strict=True):
        logprobs = label_logprobs(model, tokenizer, prompt, labels).double()
        assert row["best"] == row["all"] == labels[logprobs.argmax()]
        probability = pytest.approx(float(logprobs.max().exp()), rel=1e-3, abs=0)
        assert row["best_probability"] == probability and row["all_probability"] == probability
        assert [score["label"] for score in row["all_scores"]] == [labels[i] for i in logprobs.argsort(descending=True)]
        shares = logprobs.softmax(0).sort(descending=True).values.tolist()
        assert [score["score"] for score in row["all_scores"]] == pytest.approx(shares, rel=1e-3, abs=0)


def both_ways(labels):
    task = {"prompt": "{{ text }}{% if false %}{{ labels }}{% endif %}", "labels": labels}
    return {"best": task, "all": task | {"scores": True}}


@pytest.mark.parametrize(
    ("model", "labels"),
    [(None, LABELS), ("HuggingFaceTB/SmolLM2-135M-Instruct", ["Paris", "Paris, France", "Rome"])],
    ids=["tiny", "real"],
)
def test_winner_probability_and_scores_equal_brute_force(make_job, run, tiny_model, model, labels):
    model, texts = model or tiny_model, ["Capital of France? One word.", "Capital of Italy? One word."]
    results = run(make_job({"text": texts}, model=model, tasks=both_ways(labels)), kv_memory="16MB").results
    render = AutoTokenizer.from_pretrained(model).apply_chat_template
    prompts = [render(turns(("user", text)), add_generation_prompt=True, tokenize=False) for text in texts]
    assert_equal_brute_force(results, model, prompts, labels)


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_labels_have_their_right_tokens_after_any_raw_ending(make_job, run, tmp_path, kind):
    model = save_model(tmp_path / "model", tokenizer=build_tokenizer(kind, adds_start_token=kind == "metaspace"))
    endings = [":", ": ", ":\n", ":\n\n", " t", " the ", ",  ", ". bil"]
    prompts, labels = [f"The kind of text{ending}" for ending in endings], ["he", "ling", "the", "the rent"]
    results = run(make_job({"text": prompts}, model=model, tasks=both_ways(labels)), raw=True).results
    assert_equal_brute_force(results, model, prompts, labels)


def test_a_label_that_spells_a_control_token_is_plain_text(make_job, run, tokenizer):
    label = "<|im_end|>"
    tasks = {"one": {"prompt": "?", "labels": [label]}, "json": {"prompt": "?", "schema": {"const": label}}}
    result = run(make_job({"text": ["a"]}, tasks=tasks, max_tokens=None))
    assert result.results.select("one", "json").row(0) == (label, label)
    assert result.ledger["completion_tokens"][0] == len(tokenizer.encode(label, split_special_tokens=True)) + 1


@pytest.mark.parametrize(
    ("labels", "cause"),
    [([], "expected a list"), (["a", " "], "not empty"), (["a", None], "not empty"), ([1, "1"], "'1' is repeated")],
)
def test_empty_or_repeated_labels_are_refused(make_job, show, labels, cause):
    with pytest.raises(JobError, match=rf"tasks\.topic\.labels: .*{cause}"):
        show(make_job({"text": ["a"]}, tasks={"topic": {"prompt": "?", "labels": labels}}))


def test_yaml_words_and_numbers_are_labels_as_written(run, tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}')
    task = "{prompt: Well, labels: [yes, No, 1, 1.50, 007, true], scores: true, examples: [{user: a, assistant: 007}]}"
    (tmp_path / "job.yaml").write_text(f"model: {tiny_model}\ninput: rows.jsonl\ntasks:\n  t: {task}")
    scores = run(tmp_path / "job.yaml").results["t_scores"][0]
    assert {score["label"] for score in scores} == {"yes", "No", "1", "1.50", "007", "true"}


def test_multiple_gives_lists_of_distinct_labels(make_job, run):
    labels = ["bill", "billing", 'say "no"', "très, chaud"]
    task = {"prompt": "{{ text }}", "labels": labels, "multiple": True, "temperature": 3.0}
    results = run(make_job({"text": [str(n) for n in range(40)]}, tasks={"tags": task}, max_tokens=None)).results
    assert results.schema["tags"] == pl.List(pl.String)
    assert "tags_probability" not in results.columns
    lists = results["tags"].to_list()
    assert {label for tags in lists for label in tags} == set(labels)
    assert all(len(set(tags)) == len(tags) for tags in lists)
    assert max(map(len, lists)) > 1
