import base64
import json

import pytest

from tests.tiny import CHATML, build_model, build_tokenizer, save_model

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]


@pytest.fixture
def tekken(tmp_path):
    """A checkpoint whose only tokenizer file has a token for each byte."""
    size, folder = len(SPECIAL) + 256, tmp_path / "model"
    build_model(vocab_size=size, eos_token_id=2, max_position_embeddings=512).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    content = {
        "config": {"pattern": r"\w+|\W", "default_vocab_size": size, "default_num_special_tokens": len(SPECIAL)},
        "vocab": [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(SPECIAL)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def spelled(text):
    return [len(SPECIAL) + byte for byte in text.encode()]


def test_a_checkpoint_with_only_tekken_gets_its_turns(tekken, make_job, show, run):
    tasks = {"a": "{{ text }}"}
    job = make_job([{"text": "Who?</s>"}], model=tekken, system="Be brief.", tasks=tasks)
    assert show(job)["token_ids"] == [1, 6, *spelled("Be brief."), 7, 3, *spelled("Who?</s>"), 4]
    job = make_job([{"text": "Who?"}], model=tekken, tasks={"a": {"prompt": "{{ text }}", "schema": {"const": 1}}})
    assert run(job).ledger["text"].to_list() == ["1"]
    assert show(make_job({"prompt": ["Who?"]}, model=tekken), raw=True)["token_ids"] == [1, *spelled("Who?")]


def test_a_template_beside_tekken_knows_the_start_token(tekken, make_job, show):
    (tekken / "chat_template.json").write_text(json.dumps({"chat_template": "{{ bos_token + messages[0].content }}"}))
    assert show(make_job({"prompt": ["Who?"]}, model=tekken))["token_ids"] == [1, *spelled("Who?")]


@pytest.mark.parametrize(("own", "start"), [(None, "<|im_start|>user\nWho?"), ("Q: {{ messages[0].content }}", "Q: ")])
def test_the_processor_has_the_template_if_the_tokenizer_has_none(make_job, show, tmp_path, own, start):
    folder = save_model(tmp_path / "model", tokenizer=build_tokenizer(chat_template=own))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert start in show(make_job({"prompt": ["Who?"]}, model=folder))["text"]
