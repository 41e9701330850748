import polars as pl
import pytest

from prefixflow.pipeline import Job, run_job
from tests.llama_cpp import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    with serving(MODEL, tmp_path_factory.mktemp("llama.cpp")) as url:
        yield {"model": "smol", "server": {"url": url, "tokenizer": MODEL}}


def test_labels_and_json_share_their_document(keys, tmp_path):
    filler = "The weather was mild and the trains ran on time. " * 6
    table = pl.DataFrame({"text": [f"{filler}We spent the week in {city}." for city in ("Paris", "Tokyo")]})
    schema = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
    tasks = {
        "city": {"prompt": "In which city did we spend the week?", "labels": ["Paris", "Tokyo"]},
        "facts": {"prompt": "In which city did we spend the week?", "schema": schema | {"additionalProperties": False}},
    }
    run = run_job(Job(input=table, document="text", tasks=tasks, **keys), tmp_path)
    assert run.results["facts"].struct["city"].to_list() == ["Paris", "Tokyo"]
    assert run.results["city"].is_in(["Paris", "Tokyo"]).sum() == 2
    assert run.results["city_probability"].is_between(0, 1).sum() == 2
    assert (run.ledger["cached_tokens"] > 64).sum() == 3


def test_a_long_document_is_mapped_and_reduced(keys, tmp_path):
    text = (
        "The garden has roses and a bench. " * 14 + "The code of the gate is 4721. " + "A path leads to the pond. " * 6
    )
    task = {"prompt": "What is the code of the gate?", "max_tokens": 12}
    job = Job(
        input=pl.DataFrame({"text": [text]}),
        document="text",
        long_documents="map_reduce",
        max_context=170,
        tasks={"code": task},
        **keys,
    )
    run = run_job(job, tmp_path)
    assert run.ledger.filter(stage="map").height >= 2
    assert "4721" in run.results["code"][0]
