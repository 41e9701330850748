import hashlib
import os
import shutil

import pytest

from prefixflow.pipeline import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.models import folder as model_folder
from prefixflow.pipeline.models.folder import ModelFolder, unchanged
from prefixflow.pipeline.run.steps import open_run
from tests.tiny import save_model

ROWS = [{"prompt": f"Number {number}?"} for number in range(6)]


def overwrite(path, data):
    """In place, and with the old time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def find(tmp_path):
    (tmp_path / "model" / "additional_chat_templates").mkdir(parents=True)
    return lambda: ModelFolder.find(str(tmp_path / "model"), "model", False, tmp_path / "cache")


def test_every_byte_that_is_loaded_counts(find):
    folder = find().path
    (folder / "parts").mkdir()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "parts/1.safetensors"}}')
    versions = [find().version]
    for name in ("model.safetensors", "merges.txt", "additional_chat_templates/tool_use.jinja", "parts/1.safetensors"):
        (folder / name).write_bytes(bytes(2 << 20))
        versions.append(find().version)
        overwrite(folder / name, bytes(5000) + b"\1")
        versions.append(find().version)
    assert len(set(versions)) == len(versions)


def test_a_large_file_is_read_again_only_when_it_has_changed(find, monkeypatch):
    monkeypatch.setattr(model_folder, "_LARGE_BYTES", 1)
    monkeypatch.setattr(model_folder, "_SETTLED_SECONDS", -1)
    reads, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or digest(*arguments))
    (file := find().path / "model.bin").write_bytes(b"old")
    assert (first := find().version) == find().version and len(reads) == 1
    changed = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == changed:  # Until the file system's clock has ticked.
        overwrite(file, b"new")
    assert find().version != first


def test_a_model_that_is_swapped_and_put_back_while_it_loads_is_refused(find):
    (file := find().path / "model.bin").write_bytes(b"old")
    with pytest.raises(JobError, match="have changed"), unchanged([find()]):
        file.rename(aside := file.with_name("aside"))
        shutil.copy2(aside, file)


@pytest.mark.parametrize("attention", ["auto", "portable"])
def test_no_answer_is_given_or_stored_under_a_model_that_did_not_give_it(make_job, run, tmp_path, attention):
    model, other = save_model(tmp_path / "model"), save_model(tmp_path / "other", seed=1)
    weights = {folder: (folder / "model.safetensors").read_bytes() for folder in (model, other)}
    job = make_job(ROWS, model=model)
    expected = run(job).results["output"]
    options = Options.of(output=tmp_path / "out", kv_memory="4MB", attention=attention)

    with open_run(job, options) as swapped_before_the_load:
        overwrite(model / "model.safetensors", weights[other])
        with pytest.raises(JobError, match=r"the files of the model .* have changed"):
            swapped_before_the_load.prepare()
    overwrite(model / "model.safetensors", weights[model])

    with open_run(job, options) as swapped_after_it:
        swapped_after_it.prepare()
        overwrite(model / "model.safetensors", weights[other])
        for shard in swapped_after_it.shards():
            swapped_after_it.answer(*shard)
        assert swapped_after_it.finish().results["output"].equals(expected)
    assert "exact" not in run(job, cache="all").ledger["cache"]
