import pytest
import torch
from peft import PromptTuningConfig
from transformers import AutoModelForCausalLM

from prefixflow.engine import Engine, EngineError
from prefixflow.engine.models import adapter as adapter_module
from prefixflow.engine.models.adapter import Adapter
from prefixflow.engine.models.loading import load_model
from tests.adapters import save_adapter, unmerged
from tests.engine.oracle import assert_matches_transformers, own_logprobs
from tests.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::UserWarning:tests.adapters")

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 10], [11, 12]]
ENDS = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("is_tied", "settings", "forward"),
    [
        (False, {}, "fused"),
        (False, {"use_dora": True, "use_rslora": True, "lora_dropout": 0.5}, "fused"),
        (False, {"target_modules": ["v_proj", *ENDS], "modules_to_save": ["norm"]}, "fused"),
        (False, {"vocabulary": 520, "modules_to_save": ENDS}, "fused"),
        (False, {"lora_bias": True}, "stock"),
        (True, {}, "fused"),
        (True, {"vocabulary": 520}, "fused"),
        (True, {"target_modules": ["lm_head"]}, "stock"),
        (True, {"target_modules": ["embed_tokens"]}, "stock"),
        (True, {"modules_to_save": ENDS}, "stock"),
        (True, {"trainable_token_indices": [5, 6]}, "stock"),
    ],
    ids=str,
)
def test_logits_are_pefts_own_and_prefixes_are_shared(tiny_model, tied_model, tmp_path, is_tied, settings, forward):
    model = tied_model if is_tied else tiny_model
    adapter = save_adapter(model, tmp_path, **settings)
    tuned = unmerged(model, adapter, vocabulary=settings.get("vocabulary"))
    plain = own_logprobs(AutoModelForCausalLM.from_pretrained(model), PROMPTS[0])
    assert (own_logprobs(tuned, PROMPTS[0])[:, : plain.shape[1]] - plain).abs().max() > 0.1

    engine = Engine(model, adapter=adapter, device="cpu", kv_memory=2**20)
    completions = assert_matches_transformers(engine, tuned, PROMPTS)
    assert (engine.forward, sum(done.cached_tokens for done in completions)) == (forward, 3)


def test_in_16_bits_nothing_is_rounded_into_the_weights(tiny_model, tmp_path):
    adapter = save_adapter(tiny_model, tmp_path)
    loaded = load_model(tiny_model, None, torch.device("cpu"), torch.bfloat16, adapter)
    tuned = unmerged(tiny_model, adapter, dtype=torch.bfloat16)
    assert torch.equal(own_logprobs(loaded, PROMPTS[0]), own_logprobs(tuned, PROMPTS[0]))
    for attention in ("portable", "native"):
        engine = Engine(loaded, kv_memory=2**20, attention=attention)
        assert (engine.forward, engine.attention) == ("stock", attention)


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ({"intermediate_size": 64}, "size mismatch"),
        ({"num_hidden_layers": 1}, "has no weights for"),
        ({"num_hidden_layers": 3}, "has no place for"),
        ({"model_type": "gpt_neox"}, "not found in the base model"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tiny_model, tmp_path, other, fault):
    targets = ["query_key_value"] if "model_type" in other else ["q_proj", "down_proj"]
    adapter = save_adapter(save_model(tmp_path / "other", **other), tmp_path / "lora", target_modules=targets)
    with pytest.raises(EngineError, match=f"cannot load adapter .*{fault}"):
        Engine(tiny_model, adapter=adapter)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [({"alora_invocation_tokens": [5]}, "activated LoRA"), ({"task_type": "FEATURE_EXTRACTION"}, "trained for FEAT")],
)
def test_a_lora_that_cannot_run_is_refused_from_its_config(tiny_model, tmp_path, settings, fault):
    with pytest.raises(EngineError, match=fault):
        Adapter.find(save_adapter(tiny_model, tmp_path, **settings), None)


def test_prompt_tuning_is_refused(tmp_path):
    PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="PROMPT_TUNING, and only LORA"):
        Adapter.find(tmp_path, None)


def test_a_pickle_is_refused_by_name(tiny_model, tmp_path):
    (save_adapter(tiny_model, tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(EngineError, match=r"adapter_model\.bin is a pickle"):
        Adapter.find(tmp_path, None)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
@pytest.mark.parametrize("damage", ["removed", "cut off"])
def test_a_damaged_adapter_is_refused(tiny_model, tmp_path, name, damage):
    file = save_adapter(tiny_model, tmp_path) / name
    if damage == "removed":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(EngineError, match="adapter"):
        Engine(tiny_model, adapter=tmp_path)


def test_a_hub_adapter_stays_at_its_commit_when_the_branch_moves(tiny_model, tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--team--lora", ["a" * 40, "b" * 40]
    for seed, commit in enumerate(commits):
        save_adapter(tiny_model, repository / "snapshots" / commit, seed=seed)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    (repository / "refs" / "main").write_text(commits[0])
    pinned = Adapter.find("team/lora", None).pinned
    (repository / "refs" / "main").write_text(commits[1])
    assert (pinned, Adapter.find("team/lora", None).commit) == (f"team/lora@{commits[0]}", commits[1])
    engine = Engine(tiny_model, adapter=pinned, device="cpu", kv_memory=2**20)
    assert_matches_transformers(engine, unmerged(tiny_model, repository / "snapshots" / commits[0]), PROMPTS)


def test_without_peft_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_module, "find_spec", lambda _: None)
    with pytest.raises(EngineError, match=r"prefixflow\[adapters\]"):
        Adapter.find(tmp_path, None)


def test_a_loaded_model_is_never_changed(llama, tmp_path):
    with pytest.raises(EngineError, match="not a loaded model"):
        Engine(llama, adapter=tmp_path)
