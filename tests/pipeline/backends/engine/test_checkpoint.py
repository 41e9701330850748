"""Jobs with an adapter or with options for transformers."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from prefixflow.pipeline import JobError, plan_job, report_runs
from prefixflow.pipeline.identity import kv_scope
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import check_job, models_of
from tests.adapters import save_adapter, unmerged
from tests.engine.oracle import generated
from tests.pipeline.oracle import chat_ids
from tests.tiny import SENTENCES, build_tokenizer, save_model

ROWS = [{"prompt": sentence} for sentence in SENTENCES[2:5]]
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture
def adapter(tiny_model, tmp_path):
    return save_adapter(tiny_model, tmp_path / "ticket-lora")


def test_the_recipe_answers_as_peft_does(tiny_model, adapter, tokenizer, run, meter, tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "models.md").read_text()
    recipe = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    (job := tmp_path / "job.yaml").write_text(re.sub("(?m)^model: .*", f"model: {tiny_model}", recipe))
    texts = [SENTENCES[3], SENTENCES[4] * 20]
    (tmp_path / "tickets.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prompts = [chat_ids(tokenizer, f"Answer this ticket: {text}") for text in texts]
    assert len(prompts[1]) > 512
    assert (plan_job(job).failed_rows, meter.engines) == (0, 0)

    result = run(job)
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 10000.0, "original_max_position_embeddings": 512}
    tuned = unmerged(tiny_model, adapter, rope_parameters=rope, max_position_embeddings=1024)
    expected = [tokenizer.decode(generated(tuned, prompt, 20), skip_special_tokens=True) for prompt in prompts]
    assert result.results["reply"].to_list() == expected
    assert (result.summary["adapter"], result.summary["forward"]) == (str(adapter), "fused")
    assert "ticket-lora" in report_runs(result.folder).read_text()


def test_nothing_stored_is_served_to_another_adapter_or_other_options(tiny_model, adapter, make_job, run):
    def stored_tokens(text="A note.", **keys):
        rows = [{"text": f"{number} {text}"} for number in range(5)]
        job = make_job(rows, system=SENTENCES[4] * 10, tasks={"gist": "{{ text }}"}, **keys)
        summary = run(job, cache="all").summary
        return plan_job(job, cache="prefix").computed_tokens - summary["computed_tokens"]

    assert [stored_tokens(), stored_tokens(adapter=adapter), stored_tokens(model_options={"rope_theta": 50.0})] == [
        0
    ] * 3
    assert stored_tokens("Another.", adapter=adapter) > 256
    save_adapter(tiny_model, adapter, seed=1)
    assert stored_tokens(adapter=adapter) == 0


def test_a_run_is_taken_up_again_only_with_its_own_adapter(tiny_model, adapter, make_job, run, tmp_path):
    run(job := make_job(ROWS, adapter=adapter), tmp_path / "out")
    assert run(job, tmp_path / "out").already_finished
    save_adapter(tiny_model, adapter, seed=1)
    with pytest.raises(JobError, match="the adapter"):
        run(job, tmp_path / "out")


def model_and_parts(job, **options):
    checked = check_job(job, Options.of(**options))
    [builder] = builders = checked.builders(models_of(checked.backends()))
    return builder.model, checked.fingerprint(builders).parts


def test_what_tells_models_apart(make_job):
    def identity(**options):
        model, parts = model_and_parts(make_job(ROWS, model_options=options))
        return kv_scope(model), parts

    four, eight = (identity(quantization_config={f"load_in_{bits}bit": True}) for bits in (4, 8))
    assert all(len(set(map(str, parts))) == 3 for parts in zip(identity(), four, eight, strict=True))
    assert identity(rope_theta=5.0, rms_norm_eps=0.1) == identity(rms_norm_eps=0.1, rope_theta=5.0, token="secret")


def test_a_job_without_these_keys_keeps_what_earlier_releases_stored(make_job):
    model, parts = model_and_parts(make_job(ROWS), dtype="float32")
    scope = hashlib.sha256(f'[1, "{model.version}", "float32"]'.encode()).hexdigest()[:32]
    assert kv_scope(model) == scope
    assert not [part for part in parts if "adapter" in part or "model_options" in part]


def test_a_token_is_stored_nowhere(make_job, run):
    job = make_job(ROWS, model_options={"token": "zanzibar", "rope_theta": 50.0})
    result = run(job)
    assert result.summary["model_options"] == {"rope_theta": 50.0} and "zanzibar" not in repr(job)
    assert not any(b"zanzibar" in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())


def test_an_adapters_own_template_and_tokenizer_are_used(adapter, make_job):
    job = make_job(ROWS, adapter=adapter)
    (adapter / "chat_template.jinja").write_text("Tuned: {{ messages[-1].content }}")
    assert plan_job(job, show=0).prompts[0]["text"] == f"Tuned: {ROWS[0]['prompt']}"

    (own := build_tokenizer("metaspace")).save_pretrained(adapter)
    assert plan_job(job).prompt_tokens == sum(len(chat_ids(own, row["prompt"])) for row in ROWS)


def test_an_answer_ends_at_the_end_token_of_the_adapters_tokenizer(tiny_model, adapter, make_job, run):
    own = AutoTokenizer.from_pretrained(tiny_model)
    (first,) = generated(unmerged(tiny_model, adapter), chat_ids(own, "?"), 1)
    own.eos_token = own.convert_ids_to_tokens(first)
    own.save_pretrained(adapter)
    assert run(make_job([{"prompt": "?"}], adapter=adapter)).results["output"].to_list() == [""]


def test_a_missing_adapter_folder_is_named(make_job):
    with pytest.raises(JobError, match=r"adapter: there is no folder .*absent"):
        plan_job(make_job(ROWS, adapter="./absent"))


def test_remote_code_runs_only_when_trusted(tiny_model, make_job, run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny_model, tmp_path / "own")
    (folder / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    for name, changes in {
        "config.json": {"model_type": "own", "auto_map": classes},
        "tokenizer_config.json": {
            "tokenizer_class": "OwnTokenizer",
            "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
        },
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    with pytest.raises(JobError, match="trust_remote_code"):
        plan_job(make_job(ROWS, model=folder))
    assert not (tmp_path / "modules").exists()

    job = make_job(ROWS, model=folder, model_options={"trust_remote_code": True})
    result = run(job)
    assert result.results["output"].equals(run(make_job(ROWS)).results["output"])
    assert result.summary["forward"] == "stock"
    (folder / "own.py").write_text(REMOTE_CODE + "# Changed.\n")
    checkpoint = check_job(job, Options.of()).backends()["output"].checkpoint
    assert type(checkpoint.tokenizer).__name__ == "OwnTokenizer"
    assert checkpoint.model.version != result.summary["revision"]


@pytest.mark.parametrize("is_tuned", [False, True])
def test_mistral_common_does_not_replace_a_tokenizer(tokenizer, make_job, run, tmp_path, is_tuned):
    """Mistral's folders have both kinds of tokenizer, and transformers prefers this one if it can read it."""
    tekken = Path(pytest.importorskip("mistral_common").__file__).parent / "data" / "tekken_240911.json"
    model = save_model(tmp_path / "model", model_type="mistral")
    keys = {"adapter": save_adapter(model, tmp_path / "lora")} if is_tuned else {}
    tokenizer.save_pretrained(folder := keys.get("adapter", model))
    shutil.copy(tekken, folder / "tekken.json")
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    results = run(make_job(ROWS, model=model, **keys)).results
    assert results.select("status", "prompt_tokens").rows() == [
        ("ok", len(chat_ids(tokenizer, row["prompt"]))) for row in ROWS
    ]
