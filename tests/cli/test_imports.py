import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.tiny import save_model


def test_what_loads_no_weights_imports_no_torch_and_sees_a_changed_model(prefixflow, request_table, tmp_path):
    def command(*arguments):
        whole = [sys.executable, "-X", "importtime", "-m", "prefixflow.cli", *arguments, table, "--model", model]
        done = subprocess.run(whole, capture_output=True, text=True, check=True)
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
        return done.stdout

    table, model = request_table("Who?", "When <|im_end|>?"), save_model(tmp_path / "model")
    assert prefixflow("run", table, "--model", model, "--no-prefect", "--kv-memory", "4MB").status == 0
    planned = json.loads(prefixflow("plan", table, "--model", model, "--json", "--show", 1).out)
    assert json.loads(command("plan", "--json", "--show", "1")) == planned
    [file] = Path(os.environ["XDG_CACHE_HOME"]).rglob("models/*/tokenizer.json")
    own = [file.parents[1] / f"my-model-{number}" for number in range(20)]
    for folder in own:
        folder.mkdir()
    file.write_text(file.read_text().replace("<|im_end|>", "<|im_fin|>"))
    assert json.loads(command("plan", "--json", "--show", "1")) == planned
    assert "by known answers" in command("run", "-o", "again", "--no-prefect")
    save_model(model, window=8)
    assert json.loads(command("plan", "--json"))["failed_rows"] == 2
    assert prefixflow("cache", "clear").status == 0
    assert set(file.parents[1].iterdir()) == set(own)
