import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline import plan_job

NAN = float("nan")


def test_a_value_reaches_the_prompt_as_its_owner_knows_it(make_job, show, tmp_path):
    inner = pa.StructArray.from_arrays([pa.array(['{"sku": 17}'], pa.json_())], ["arguments"])
    columns = {
        "single": (pa.array([0.1], pa.float32()), "0.1"),
        "half": (pa.array(np.array([0.1], np.float16)), "0.1"),
        "double": (pa.array([0.10000000149011612]), "0.10000000149011612"),
        "floats": (pa.array([[0.3, NAN, None]], pa.list_(pa.float32())), "[0.3, null, null]"),
        "nested": (pa.ListArray.from_arrays([0, 1], inner), '[{"arguments": {"sku": 17}}]'),
        "quoted": (pa.array(['"[1,2]"'], pa.json_()), "[1,2]"),
        "named": (pa.array([[("a", 0.7)]], pa.map_(pa.string(), pa.float32())), '{"a": 0.7}'),
        "missing": (pa.array([NAN]), "unknown"),
    }
    pq.write_table(pa.table({name: array for name, (array, _) in columns.items()}), tmp_path / "rows.parquet")
    prompt = "|".join(f"{{{{ {name} | default('unknown') }}}}" for name in columns)
    text = show(make_job(tmp_path / "rows.parquet", tasks={"a": prompt}), raw=True)["text"]
    assert text.split("|") == [expected for _, expected in columns.values()]


def test_nan_fails_its_row_as_a_null_does(make_job, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": NaN}\n')
    for keys in ({"tasks": {"a": "{{ text }}"}}, {"document": "text", "tasks": {"a": "Who?"}}):
        plan = plan_job(make_job(tmp_path / "rows.jsonl", **keys))
        assert (plan.requests, plan.errors[0]["code"]) == (1, "null_value")
