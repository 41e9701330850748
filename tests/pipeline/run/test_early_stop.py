import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixflow.pipeline import RunError
from tests.tiny import save_model

PROMPTS = {"prompt": [str(number) for number in range(700)]}


@pytest.fixture
def broken_model(tmp_path):
    folder = save_model(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.nn.init.constant_(model.lm_head.weight, float("nan"))
    model.save_pretrained(tmp_path / "broken")
    (tmp_path / "broken" / "model.safetensors").replace(folder / "model.safetensors")
    return folder


def test_run_in_which_every_row_fails_stops_early_unless_allowed(make_job, run, broken_model, tmp_path):
    job = make_job(PROMPTS, model=broken_model)
    with pytest.raises(RunError, match=r"first 200 rows all failed.*non_finite_logits"):
        run(job, tmp_path / "run", raw=True, shard_rows=100)
    assert not (tmp_path / "run" / "summary.json").exists()
    result = run(job, tmp_path / "run", raw=True, max_failed="100%")
    assert (result.summary["failed_rows"], result.summary["resumed_rows"], result.ok) == (700, 200, True)


def test_many_refused_rows_do_not_stop_the_rest(make_job, run):
    result = run(make_job({"prompt": [None] * 300 + ["a", "b"]}), shard_rows=1)
    assert result.results["status"].to_list() == ["error"] * 300 + ["ok"] * 2
