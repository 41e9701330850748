"""Each current family, saved as it is published, gives transformers' tokens and computes its tree once."""

import json
import random
import re

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from prefixflow.engine.kv import slot_bytes
from prefixflow.engine.models.loading import load_model
from prefixflow.engine.models.stock import StockModel
from tests.engine.oracle import own_logprobs
from tests.engine.workloads import prefixes, random_prompts
from tests.families import FAMILIES, WITH_TOWER, with_tower
from tests.tiny import build_model, build_tokenizer, random_model

ANSWER = 4
ALONE = [family for family in FAMILIES if family not in {text for text, _ in WITH_TOWER.values()}]


def build(family, vocabulary):
    if family in FAMILIES:
        return build_model(family, vocab_size=vocabulary, **FAMILIES[family])
    config = AutoConfig.for_model(family, **with_tower(family, vocab_size=vocabulary))
    return random_model(config, auto=AutoModelForImageTextToText)


def greedy(model, prompt, end):
    answer = []
    while len(answer) < ANSWER and (token := int(own_logprobs(model, prompt + answer).argmax())) != end:
        answer.append(token)
    return answer


@pytest.mark.parametrize("family", [*ALONE, *WITH_TOWER])
def test_a_family_gives_its_own_tokens_on_a_random_tree_in_a_tight_pool(family, prefixflow, tmp_path):
    tokenizer, folder = build_tokenizer(), tmp_path / "model"
    model = build(family, len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tree = random_prompts(random.Random(family), 9, vocabulary=10, longest_run=30)
    texts = sorted({"".join("QXZJK#@^~|"[token] for token in prompt) for prompt in tree})
    prompts = tokenizer(texts).input_ids
    rows = [json.dumps({"prompt": text, "max_tokens": ANSWER}) for text in texts]
    (tmp_path / "requests.jsonl").write_text("\n".join(rows))

    loaded = load_model(folder, None, torch.device("cpu"), None)
    assert not [name for name, _ in loaded.named_parameters() if re.search("vision_(tower|model)|visual", name)]
    with torch.no_grad():
        stock = StockModel(loaded)
    slots, size = max(map(len, prompts)) + 2 * ANSWER, len(prefixes(prompts))
    assert slots < size + len(prompts) * (ANSWER - 1)  # So some requests have to wait.
    memory = slots * slot_bytes(stock.kv_shapes, torch.float32) * (2 if stock.mixers else 1)

    options = "--model", folder, "--raw", "--no-prefect", "--kv-memory", memory, "-o", "out"
    status, _, err = prefixflow("run", "requests.jsonl", *options)
    assert status == 0, err
    expected = [greedy(model, prompt, tokenizer.eos_token_id) for prompt in prompts]
    results = pq.read_table(tmp_path / "out" / "results.parquet")
    assert results["output"].to_pylist() == tokenizer.batch_decode(expected, skip_special_tokens=True)
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert size <= summary["computed_tokens"] <= 1.02 * size
