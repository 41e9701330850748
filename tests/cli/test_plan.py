import json
import re
import subprocess
import sys

from prefixflow.pipeline import plan_job
from tests.families import RECURRENT
from tests.tiny import save_model


def test_json_is_the_plan_alone_and_needs_no_prefect(request_table, tiny_model):
    table = request_table("Name a color.", "Name a city.")
    arguments = ["plan", table, "--model", tiny_model, "--json", "--show", "1"]
    command = [sys.executable, "-X", "importtime", "-m", "prefixflow.cli", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(finished.stdout) == plan_job(table, model=str(tiny_model), show=1).to_dict()
    assert "prefect" not in {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}


def test_show_prints_the_prompt_line_for_line(prefixflow, request_table, tiny_model):
    long_line = "word " * 40
    table = request_table(f"{long_line}\n[/b]\t\x1b[2J", None)
    status, out, _ = prefixflow("plan", table, "--model", tiny_model, "--show", 0)
    assert status == 0
    assert f"<|im_start|>user\n{long_line}\n[/b]\t\\x1b[2J<|im_end|>" in out
    assert "1 will fail" in out


def test_it_says_how_the_model_will_run_and_what_memory_it_takes(prefixflow, request_table, tmp_path):
    def printed(family, **settings):
        model = save_model(tmp_path / family, model_type=family, **settings)
        return prefixflow("plan", request_table("One.", "Two."), "--model", model, "--dtype", "float32").out

    hybrid, alone = printed("lfm2", **RECURRENT["lfm2"]), printed("bloom")
    assert "shares prefixes, on the stock forward" in hybrid
    assert "KV: 128 bytes a token. Recurrent state: 768 bytes a sequence." in hybrid
    assert "cannot share prefixes: its attention cannot be replaced" in alone
    assert "save most" not in alone


def test_a_row_past_the_end_exits_2(prefixflow, request_table, tiny_model):
    assert prefixflow("plan", request_table("One."), "--model", tiny_model, "--show", 1).status == 2


def test_rows_that_overflow_are_listed_with_what_will_happen(prefixflow, tmp_path, tiny_model):
    job = {"input": "rows.jsonl", "document": "text", "long_documents": "map_reduce", "tasks": {"a": "?"}}
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "word " * 600}))
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    status, out, _ = prefixflow("plan", "job.yaml", "--model", tiny_model)
    assert status == 0
    assert all(part in out for part in ("do not fit", "map_reduce", "Later ones"))


def test_a_price_needs_no_model(prefixflow, request_table):
    table = request_table(*(f"{'The river runs to the sea. ' * 200}Question {number}?" for number in range(3)))
    status, out, _ = prefixflow("plan", table, "--price", "openai:gpt-4o-mini", "--hourly-price", 0.01)
    assert status == 0
    assert all(part in out for part in ("user The river", "batch API", "counted exactly", "assumed", "To cost less"))


def test_an_unknown_price_exits_2(prefixflow, request_table):
    status, _, err = prefixflow("plan", request_table("One."), "--price", "opnai:gpt-4o")
    assert (status, "'openai'" in err) == (2, True)


def test_warnings_and_memory_are_printed(prefixflow, request_table, tiny_model):
    table = request_table(*(f"Ticket {number}.\n{'The river runs to the sea. ' * 20}" for number in range(5)))
    _, out, err = prefixflow("plan", table, "--model", tiny_model)
    assert "variable_before_static" in err
    assert re.search(r"KV memory: at least \d+ kB", out)
