"""`plan` against real runs, and against the sizes of the loaded model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixflow.pipeline import plan_job
from tests.families import FAMILIES
from tests.tiny import SENTENCES, save_model

ROWS = [{"prompt": " ".join([*SENTENCES[:count], ending])} for count in (1, 5) for ending in ("Who?", "Why?", "No.")]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}

# Settings, whether it shares, and the numbers of a token's KV and of a state: layers, times heads, times their sizes.
CASES = {
    "llama": ({}, True, 2 * 2 * 16, 0),
    "deepseek_v3": (FAMILIES["deepseek_v3"], True, 2 * 4 * (20 + 6), 0),
    "phi3": ({"rope_parameters": LONGROPE, "original_max_position_embeddings": 90}, True, 2 * 2 * 16, 0),
    "lfm2": (FAMILIES["lfm2"], True, 1 * 2 * 16, 2 * 32 * 3),
    "qwen3_5_text": (FAMILIES["qwen3_5_text"], True, 1 * 2 * 64, 2 * (64 * 4 + 4 * 8 * 8)),
    "bloom": ({}, False, 2 * 4 * 16, 0),
    "mamba": ({"state_size": 4, "intermediate_size": 64}, False, 0, 2 * 64 * (4 + 4)),
}


@pytest.mark.parametrize("family", CASES)
def test_a_run_does_what_was_planned(family, make_job, run, tmp_path):
    settings, shares, kv, state = CASES[family]
    job = make_job(ROWS, model=save_model(tmp_path / "model", model_type=family, **settings))
    plan = plan_job(job, device="cpu")
    model, summary = plan.footprint, run(job, device="cpu", kv_memory=plan.kv_bytes["full_batch"]).summary
    assert (model["shares"], model["kv_bytes_per_token"], model["state_bytes"]) == (shares, 4 * kv, 4 * state)
    assert (summary["attention"] != "transformers", summary["forward"]) == (shares, model["forward"])
    assert summary["computed_tokens"] == plan.computed_tokens
    assert (plan.computed_tokens < plan.prompt_tokens) == bool(plan.tree) == shares
    assert (plan.kv_bytes["least"] < plan.kv_bytes["full_batch"]) == shares
    assert run(job, device="cpu", kv_memory=plan.kv_bytes["least"]).summary["failed_rows"] == 0
    loaded = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    assert model["weight_bytes"] == 4 * loaded.num_parameters()


def test_no_savings_are_promised_where_only_the_weights_can_tell(make_job, tmp_path, monkeypatch):
    job = make_job(ROWS, model=save_model(tmp_path / "model", model_type="gemma"))
    monkeypatch.setattr("transformers.models.gemma.modeling_gemma.GemmaMLP.forward", lambda _, rows: rows.tolist())
    plan = plan_job(job)
    assert (plan.footprint["shares"], plan.computed_tokens) == (None, plan.prompt_tokens)
    assert "meta tensor" in plan.footprint["reason"]
