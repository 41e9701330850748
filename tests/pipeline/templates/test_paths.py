import datetime
import json

import pytest

from prefixflow.pipeline import Job, JobError
from prefixflow.pipeline.templates.paths import with_date
from prefixflow.pipeline.urls import Url

DAY = datetime.date(2026, 1, 31)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("in/{{ date }}.jsonl", "in/2026-01-31.jsonl"),
        ('s3://b/{{ date.strftime("%Y/%m") }}/*', "s3://b/2026/01/*"),
        ("{{ date.fromordinal(date.toordinal() - 1) }}", "2026-01-30"),
        ("{a}/{#b/100%", "{a}/{#b/100%"),
    ],
)
def test_the_date_is_filled_in(text, filled):
    assert with_date(text, DAY) == filled


@pytest.mark.parametrize("text", ["{{ day }}", "{{ date", "{{ date.nothing }}"])
def test_a_wrong_template_is_refused_without_quoting_credentials(text):
    with pytest.raises(JobError, match="the path s3://bucket/") as refusal:
        with_date(f"s3://id:hidden@bucket/{text}", DAY)
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("s3://id:a/b+c@bucket/part-?.parquet", "s3://bucket/part-?.parquet"),
        ("abfs://box@team.dfs.core.windows.net/in?sig=abc", "abfs://box@team.dfs.core.windows.net/in"),
        ("gs://bucket/to@example/day=1", "gs://bucket/to@example/day=1"),
    ],
)
def test_a_url_prints_without_credentials_and_keeps_them(typed, shown):
    url = Url.parse(typed)
    assert (str(url), repr(url), url.in_full) == (shown, shown, typed)


def test_the_date_picks_the_input_the_other_files_and_the_output(make_job, run, show, tmp_path):
    for day in ("2026-01-30", "2026-01-31"):
        (tmp_path / f"{day}.jsonl").write_text(json.dumps({"text": f"rows of {day}"}))
        (tmp_path / f"{day}.md").write_text(f"facts of {day}")
    dated = f"{tmp_path}/{{{{ date }}}}"
    job = make_job(f"file://{dated}.jsonl", context=f"{dated}.md", tasks={"reply": "{{ text }}"})
    prompt = show(job, date="2026-01-30")["text"]
    assert "rows of 2026-01-30" in prompt and "facts of 2026-01-30" in prompt
    assert run(job, dated, date=DAY).folder == tmp_path / "2026-01-31"


def test_a_dated_table_gives_its_job_a_plain_name():
    assert Job.from_file("s3://bucket/tickets-{{ date }}.jsonl").name == "tickets"
