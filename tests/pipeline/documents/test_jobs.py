import logging

import openpyxl
import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, plan_job
from prefixflow.pipeline.commands.cache import cache_stats
from prefixflow.pipeline.commands.init import write_starter
from prefixflow.pipeline.documents import converting
from prefixflow.pipeline.job.options import Options
from tests import unruly_reader
from tests.documents import docx, folder_of, pdf, scan

MAIL = "From: a@example.com\nSubject: Keys\nDate: Tue, 3 Mar 2026 10:00:00 +0100\n\nThe keys are here."


@pytest.fixture
def reading(make_job):
    return lambda input, **keys: make_job(input, id="path", keep="text", document="text", tasks={"a": "Why?"}, **keys)


def test_a_folder_has_a_row_for_each_file_and_a_bad_one_fails_alone(run, reading, tmp_path):
    files = {"a.pdf": pdf("One", "Two"), "b.DOCX": docx("Word"), "c.htm": "<p>Page", "d.eml": MAIL, "e.txt": "Text"}
    files |= {"f.pdf": b"", "g.pdf": pdf(scan("Scanned")), "h.pdf": pdf(""), "i.png": b"x"}
    results = run(reading(folder := folder_of(tmp_path / "in", files))).results
    assert results["path"].to_list() == list(files)
    assert results["text"].to_list() == ["One\n\nTwo", "Word", "Page", "The keys are here.", "Text", *[None] * 4]
    assert results["error_code"].to_list()[4:] == [None, "unreadable_document", "no_text", "no_text", "unreadable_row"]
    listed = run(reading([str(folder / "a.pdf"), str(folder / "*.eml")]).model_copy(update={"keep": {"at": "sent_at"}}))
    assert listed.results.select("path", pl.col("at").dt.hour()).rows() == [("a.pdf", None), ("d.eml", 9)]
    with pytest.raises(JobError, match=r"no 'xyz'|needs Tesseract"):
        plan_job(reading(folder, ocr="xyz"))


def test_a_parser_that_hangs_or_crashes_costs_one_row(run, reading, tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_convert", unruly_reader.convert)
    monkeypatch.setattr(converting.limits, "DOCUMENT_SECONDS", 5)
    files = {name: name for name in ("1.pdf", "2-crash.pdf", "3.pdf", "4-hang.pdf", "5.pdf")}
    results = run(reading(folder_of(tmp_path / "in", files))).results
    assert results["text"].to_list() == ["fine", None, "fine", None, "fine"]
    assert "SIGSEGV" in results["error"][1]
    assert "over the limit of 5 seconds" in results["error"][3]


def test_tonight_converts_only_what_changed_and_stores_nothing_sensitive(reading, tmp_path, caplog):
    files = {f"{n}.pdf": pdf(f"Lease {n}") for n in range(4)} | {"mail.html": "Write to a@example.com"}
    folder, cache = folder_of(tmp_path / "in", files), tmp_path / "cache"

    def converted(mode="all", **keys):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            plan_job(reading(folder, sensitive=["email"], **keys), cache=mode, cache_dir=cache)
        [line] = [line for line in caplog.messages if line.startswith("Documents")]
        return int(line.split()[1])

    assert converted("prefix") == 5
    assert not cache.exists()
    assert converted() == 5
    (folder / "0.pdf").rename(folder / "moved.pdf")
    (folder / "1.pdf").write_bytes(pdf("Edited"))
    assert converted() == 2
    assert b"example.com" not in (cache / "cache.sqlite").read_bytes()
    assert [(each["layer"], each["entries"]) for each in cache_stats(str(cache))["contents"]] == [("document", 5)]
    assert converted(cache_ttl=0.001) == 5


def test_sources_give_pages_change_no_answer_and_reach_a_spreadsheet(run, make_job, tmp_path):
    forced = {"town": "Bath", "signed": "2026-03-03", "=agent": "Nobody"}
    properties = {name: {"type": "string", "pattern": f"^{value}$"} for name, value in forced.items()}
    properties["rent"] = {"type": "integer", "minimum": 1250, "maximum": 1250}
    properties["kind"] = {"enum": ["Nobody"]}
    task = {"prompt": "Extract.", "schema": {"type": "object", "properties": properties, "required": list(properties)}}
    files = {"a.pdf": pdf("In BATH.", "Signed on 3rd\nMarch 2026.", "Rent: $1,250.00"), "b.docx": docx("In Bath.")}
    keys = {"id": "path", "keep": "text", "document": "text", "max_tokens": 200, "system": "{{ schema | length }}"}
    folder = folder_of(tmp_path / "in", files)
    plain = run(make_job(folder, tasks={"terms": task}, **keys))
    job = make_job(folder, tasks={"terms": task | {"sources": True}}, **keys)
    result = run(job, tmp_path / "out", export=["xlsx", "csv"])
    assert result.results["terms"].equals(plain.results["terms"])
    (text, _), (first, second) = result.results["text"], result.results["terms_sources"].to_list()
    assert [(each["field"], each["page"], each["quote"]) for each in first] == [
        *(("town", 1, "BATH"), ("signed", 2, "3rd\nMarch 2026"), ("=agent", None, None), ("rent", 3, "$1,250.00"))
    ]
    assert all(text[each["start"] : each["end"]] == each["quote"] for each in first if each["found"])
    assert [(each["found"], each["page"]) for each in second] == [(True, None), *[(False, None)] * 3]
    assert result.summary["sources"] == {"terms": {"values": 8, "unfound": 4, "unfound_rows": 2}}

    run(job, tmp_path / "out", export=["xlsx", "csv"], flat=True)
    sheet = openpyxl.load_workbook(tmp_path / "out/results.xlsx").active
    row = dict(zip(*list(sheet.values)[:2], strict=True))
    assert [row[f"terms.rent{part}"] for part in ("", ".page", ".quote", ".found")] == [1250, 3, "$1,250.00", True]
    assert (row["terms.=agent.quote"], row["terms.=agent.found"]) == ("(not found)", False)
    assert sheet.auto_filter.ref.startswith("A1:")
    assert sheet.freeze_panes == "A2"
    assert pl.read_csv(tmp_path / "out/results.csv")["terms.signed.page"].to_list() == [2, None]


def test_init_on_documents_writes_a_job_that_runs(run, tiny_model, tmp_path):
    folder = folder_of(tmp_path / "in", {"a.pdf": pdf("Lease"), "b.docx": docx("License")})
    write_starter(str(folder), folder / "job.yaml", Options(model=str(tiny_model)))
    results = run(Job.from_file(folder / "job.yaml"), max_tokens=8, max_failed="100%").results
    assert results["path"].to_list() == ["a.pdf", "b.docx"]
    assert results["prompt_tokens"].min() > 0
    assert "details_sources" in results
