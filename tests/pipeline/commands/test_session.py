import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, Session
from tests.tiny import SENTENCES, save_model

ROWS = [{"text": text} for text in SENTENCES[:4]]
OPTIONS = {"cache": "prefix", "kv_memory": "4MB"}


@pytest.mark.parametrize("isolate", ["off", "on"])
def test_the_model_and_its_prefix_stay_until_its_files_change(make_job, run, meter, tmp_path, isolate):
    def job(prompt):
        return make_job(ROWS, model=model, system=SENTENCES[5], tasks={"a": prompt})

    model, options = save_model(tmp_path / "model"), OPTIONS | {"isolate": isolate}
    with Session() as session:
        first = session.run(job("{{ text }}"), tmp_path / "1", **options)
        assert session.plan(job("{{ text }}?"), **options).rows == 4
        second = session.run(job("{{ text }}?"), tmp_path / "2", **options)
        assert (second.summary["seconds"]["load"], second.summary["resumed_rows"]) == (0, 0)
        assert first.ledger["cached_tokens"].min() == 0 < second.ledger["cached_tokens"].min()
        assert second.results["a"].equals(run(job("{{ text }}?")).results["a"])
        if isolate == "off":
            save_model(model, seed=7)
            third = session.run(job("{{ text }}?"), tmp_path / "3", **options).results["a"]
            assert third.equals(run(job("{{ text }}?")).results["a"]) and not third.equals(second.results["a"])


def test_tables_in_memory(tiny_model, run):
    import datasets
    import pandas as pd

    def results(table, **options):
        return run(Job(model=tiny_model, input=table, keep="text", tasks={"a": "{{ text }}"}, max_tokens=2), **options)

    expected = results(pl.DataFrame(ROWS)).results.select("text", "a")
    backwards = datasets.Dataset.from_list(ROWS[::-1])
    for table in ([*ROWS[:3], ROWS[3] | {"more": 1}], pl.LazyFrame(ROWS), backwards.select([3, 2, 1, 0])):
        assert results(table).results.select("text", "a").equals(expected)
    with pytest.raises(JobError, match="the splits train"):
        results(datasets.DatasetDict(train=backwards))

    frame = pd.DataFrame(ROWS, index=pd.Index(list("wxyz"), name="letter"))
    some = results(frame, sample=2)
    assert some.to_pandas()["text"].to_dict() == frame.loc[some.results["letter"].to_list(), "text"].to_dict()
    assert "2 rows, 0 failed" in some._repr_html_()
