import re
import shutil
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from playwright.sync_api import sync_playwright

from prefixflow.cli.outcome import print_outcome
from prefixflow.pipeline import Job, JobError, report_runs
from tests.pipeline.oracle import chat_ids
from tests.pipeline.report.conftest import HOSTILE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def test_the_costs_are_the_ledgers_tokens_at_the_rates(comparison, rates):
    folder = Path(comparison["folder"])
    costs, ledger = pl.read_parquet(folder / "costs.parquet"), pl.read_parquet(folder / "on/ledger.parquet")
    assert costs.columns == ["run_id", "task", "tenant", "price", "scenario", "usd"]
    expected = ledger.group_by("task").agg(usd=pl.sum("prompt_tokens") + 2 * pl.sum("completion_tokens"))
    uncached = costs.filter(price=rates, scenario="uncached").select("task", "usd")
    assert dict(uncached.iter_rows()) == pytest.approx(dict(expected.iter_rows()))

    totals, (price,) = dict(costs.group_by("scenario").agg(pl.sum("usd")).iter_rows()), comparison["prices"]
    assert totals["planned_order"] == pytest.approx(price["usd_planned_order"])
    assert totals["planned_order"] < totals["uncached"]
    assert (price["input_tokens"], price["output_tokens"]) == ("estimate", "measured")
    assert totals["measured"] == pytest.approx(comparison["on"]["seconds"]["total"])
    assert totals["measured_cache_off"] == pytest.approx(comparison["off"]["seconds"]["total"])


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_a_browser_shows_the_page_offline_with_rows_as_text(comparison):
    url, backgrounds = Path(comparison["folder"], "report.html").as_uri(), set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        for width, scheme in [(360, "light"), (360, "dark"), (1280, "light"), (1280, "dark")]:
            page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
            events = []
            for kind in ("console", "pageerror", "dialog", "request"):
                page.on(kind, lambda event, events=events: events.append(getattr(event, "url", event)))
            page.goto(url)
            assert events == [url]
            assert page.locator("script, img").count() == 0
            assert HOSTILE in page.locator("body").inner_text()
            first_screen = page.locator("section").first.bounding_box()
            assert page.locator(".tile").count() == 3 and first_screen["y"] + first_screen["height"] < 800
            assert page.locator("svg:visible").count() == 4
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        browser.close()
    assert len(backgrounds) == 2


def test_the_page_says_when_caching_costs_more(tiny_model, run, tmp_path):
    (rates := tmp_path / "dear.yaml").write_text("{input: 1, output: 1, cache_read: 1, cache_write: 2, breakpoints: 1}")
    prompts = pl.DataFrame({"prompt": ["The rent is due. " * 20 + end for end in "?!"]})
    result = run(Job(model=tiny_model, input=prompts, max_tokens=1))
    assert "Caching costs more than none" in report_runs(result.folder, price=rates).read_text()


def test_several_runs_show_a_trend(job, run, rates, tmp_path):
    runs = [run(job, limit=limit) for limit in (2, 6)]
    page = report_runs([result.folder for result in runs], tmp_path / "out", price=rates)
    assert "<h2>Trend</h2>" in page.read_text()
    assert set(pl.read_parquet(page.with_name("costs.parquet"))["run_id"]) == {r.summary["run_id"] for r in runs}


def test_a_second_night_prices_the_same_requests_on_both_sides(make_job, run, rates, tmp_path):
    def night(day, numbers, cache="all"):
        job = make_job([{"prompt": "The rent is due. " * 20 + f"Flat {number}?"} for number in numbers])
        return run(job, cache=cache, date=f"2020-01-0{day}").folder

    def costs(*folders):
        page = report_runs(folders, tmp_path / "out", price=rates, hourly_price=3600)
        table = pl.read_parquet(page.with_name("costs.parquet"))
        return dict(table.group_by("scenario").agg(pl.sum("usd")).rows()), page.read_text()

    first, second, earlier = night(2, range(6)), night(3, [*range(9), 8]), night(1, range(3))
    (both, page), (alone, _) = costs(second), costs(night(3, range(6, 9), "prefix"))
    assert both.pop("measured") and alone.pop("measured")
    assert both == pytest.approx(alone)
    assert "for the requests that the model answered: 3 of 10." in page

    nothing_new, page = costs(earlier)
    assert list(nothing_new) == ["measured"] and nothing_new["measured"] > 0
    page = costs(first, second, earlier)[1]
    assert re.findall(r">(\d)\. \S+ 2020-01-0(\d)<", page)[:3] == [("1", "1"), ("2", "2"), ("3", "3")]


def test_a_prompt_too_long_for_the_run_has_a_price_of_its_own(make_job, run, rates, tokenizer):
    text = "word " * 1100
    page = report_runs(run(make_job([{"prompt": text}])).folder, price=rates).read_text()
    assert f"${len(chat_ids(tokenizer, text)):,}.00 more for what was too long here" in page


def test_tasks_with_different_schemas_share_no_prefix_at_a_provider(make_job, run, rates):
    def dollars(*kinds):
        tasks = {f"task_{n}": {"prompt": f"{n}?", "schema": {"type": kind}} for n, kind in enumerate(kinds)}
        job = make_job([{"text": "The rent is due. " * 20}], document="text", tasks=tasks)
        costs = pl.read_parquet(report_runs(run(job).folder, price=rates).with_name("costs.parquet"))
        return [costs.filter(scenario=scenario)["usd"].sum() for scenario in ("planned_order", "uncached")]

    (same, plain), (parted, also_plain) = dollars("boolean", "boolean"), dollars("boolean", "null")
    assert same < plain and parted == also_plain


def test_the_page_does_not_grow_with_the_rows(tiny_model, run):
    def size(rows):
        prompts = [f"{number // 2} is a number. {number}" for number in range(rows)]
        result = run(Job(model=tiny_model, input=pl.DataFrame({"prompt": prompts}), max_tokens=1))
        return report_runs(result.folder).stat().st_size

    assert size(2400) < 1.2 * size(600)


def test_a_run_of_no_rows_has_a_page(job, run, rates):
    page = report_runs(run(job, limit=0).folder, price=rates, hourly_price=1)
    assert "No prompt tokens were reused" in page.read_text()


def test_later_rounds_are_priced_too(tiny_model, run, rates):
    table = pl.DataFrame({"text": ["The river runs past the old mill. " * 60]})
    keys = {"document": "text", "max_context": 256, "long_documents": "map_reduce", "max_tokens": 4}
    result = run(Job(model=tiny_model, input=table, tasks={"a": "?"}, **keys))
    costs = pl.read_parquet(report_runs(result.folder, price=rates).with_name("costs.parquet"))
    expected = result.summary["prompt_tokens"] + 2 * result.summary["completion_tokens"]
    assert costs.filter(scenario="uncached")["usd"].sum() == pytest.approx(expected)


def test_what_cannot_be_reported_is_named(job, run, rates, tmp_path):
    with pytest.raises(JobError, match="not a finished run"):
        report_runs(tmp_path / "nothing")
    folder = run(job, limit=1).folder
    shutil.rmtree(folder / "work")
    assert report_runs(folder).exists()
    with pytest.raises(JobError, match="missing or damaged"):
        report_runs(folder, price=rates)


def test_a_run_without_caching_is_not_billed_as_one_with_it(job, run):
    page = report_runs(run(job, limit=1, cache="off").folder, hourly_price=1)
    assert set(pl.read_parquet(page.with_name("costs.parquet"))["scenario"]) == {"measured_cache_off"}


def test_a_report_goes_beside_the_run_that_it_describes_and_goes_with_it(job, run):
    older, newer = run(job, limit=1), run(job, limit=2)
    page = report_runs([newer.folder, older.folder])
    assert page.parent == newer.folder
    run(job, newer.folder, limit=1, overwrite=True)
    assert not page.exists()


def test_rows_that_were_not_priced_are_mentioned(comparison):
    assert "Rows with one: 1." in " ".join(comparison["prices"][0]["notes"])


def test_any_text_and_any_kept_column_can_be_shown(tiny_model, run, capsys):
    odd = pa.array([Decimal("1.5")] * 2, pa.decimal256(76, 38))
    table = pa.table({"prompt": ["\0\x1b" + "\U0001f642" * 40 + end for end in "ab"], "odd": odd})
    result = run(
        Job(model=tiny_model, input=table, keep=["odd"], max_tokens=1, tasks={"\U0001f642" * 40: "{{ prompt }}"})
    )
    print_outcome(result)
    assert "1.5" in capsys.readouterr().out
    assert all(part in report_runs(result.folder).read_text() for part in ("\U0001f642\u2026", "1.500"))


def test_a_report_of_a_comparison_keeps_its_timings(comparison, tmp_path):
    assert "as fast as with caching off" in report_runs(comparison["folder"], tmp_path).read_text()


def test_a_table_that_leaves_tenants_out_says_so(tiny_model, run):
    table = pl.DataFrame({"prompt": ["Hello."] * 45, "tenant": range(45)})
    page = report_runs(run(Job(model=tiny_model, input=table, max_tokens=1)).folder, hourly_price=1).read_text()
    assert page.count("dearest of") == 1 and "The 40 dearest of 45 are shown" in page
