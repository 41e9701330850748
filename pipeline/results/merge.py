"""Writes `results.parquet` and `ledger.parquet` from the stored rounds, a batch of rows at a time."""

import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.results.batch_replies import batch_files
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import WAITING, WITHHELD, Entry
from prefixflow.pipeline.results.amortize import Numbers, amortize
from prefixflow.pipeline.results.columns import CACHE_LEVELS, LEDGER_SCHEMA, TOKEN_COLUMNS
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.results.metrics import Quality
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.tables.mixed import as_kept
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tasks.expected import expected_of
from prefixflow.pipeline.run.checked_job import Workload

logger = logging.getLogger(__name__)

_ROW_GROUP_BYTES = 32 << 20
_LEDGER_FIELDS = [name for name in LEDGER_SCHEMA.names if name not in ("run_id", "status")]
_tokens = attrgetter(*TOKEN_COLUMNS)
_NO_TOKENS = [0] * len(TOKEN_COLUMNS)


class Merge:
    """The totals are complete after `write`."""

    def __init__(self, workload: Workload, run_id: str, attempt: str) -> None:
        self._workload, self._run_id, self._attempt = workload, run_id, attempt
        self.rows = self.resumed_rows = self.sensitive_rows = self.cut_answers = 0
        self.tokens: dict[str, float] = dict.fromkeys(TOKEN_COLUMNS, 0)
        self.failures = Failures()
        self.quality = {
            task.name: Quality(workload.table.class_names(task.expected)) for task in workload.tasks if task.expected
        }

    def write(self, folder: RunFolder, rounds: Sequence[Round]) -> None:
        by_row = iter(counting(_entries_by_row(rounds), "Writing results", "rows", rounds[0].rows))
        with (
            durable(folder.results) as results_file,
            durable(folder.ledger) as ledger_file,
            _Writer(results_file, self._workload.results_schema) as results,
            _Writer(ledger_file, LEDGER_SCHEMA) as ledger,
            batch_files(self._workload, folder, self._run_id) as add_lines,
        ):
            for batch in folder.input_batches():
                rows = list(islice(by_row, len(batch)))
                self._check_passages(batch, rows)
                if self._workload.privacy.has_sensitive:
                    self._mark_sensitive(batch, rows)
                rows = list(map(self._workload.validated, rows))
                self._judge(batch, rows)
                add_lines(batch, rows)
                kept = as_kept(batch, self._workload.kept, self._workload.results_schema)
                made = [self._result(entries) for entries in rows]
                results.add({name: [row.get(name) for row in made] for name in results.names} | kept)
                ledger.add(self._ledger_columns([entry for entries in rows for entry in entries]))
        for task, quality in self.quality.items():
            if quality.unreachable_rows:
                message = "task '%s': %d rows expect an answer that it cannot give, such as %s. They count as wrong."
                logger.warning(message, task, quality.unreachable_rows, quality.unreachable_example)

    def _check_passages(self, batch: pa.RecordBatch, rows: list[list[Entry]]) -> None:
        """An answer that its passage does not hold stays in the ledger only, under a stage of its own."""
        for index, entries in enumerate(rows):
            if any(entry.chunk_start is not None for entry in entries):
                [row] = read_rows([batch.slice(index, 1)], self._workload.prompt_columns)
                members = self._workload.by_member(entries)
                for task in self._workload.tasks:
                    if (answer := _answer(members.get((task.name, task.item), []))) and not task.upholds(row, answer):
                        answer.stage = "unsupported"

    def _mark_sensitive(self, batch: pa.RecordBatch, rows: list[list[Entry]]) -> None:
        """A pattern in an answer, or in any cell that a summary or a report could show, marks the whole row."""
        workload, privacy = self._workload, self._workload.privacy
        others = [column for column in workload.columns if column not in workload.prompt_columns]
        for row, entries in zip(read_rows([batch], workload.columns), rows, strict=True):
            cells = [row.cells[column] for column in others]
            if any(map(privacy.withholds, entries)) or privacy.is_sensitive(row) or privacy.matches(cells):
                self.sensitive_rows += 1
                for entry in entries:
                    entry.is_sensitive = True

    def _judge(self, batch: pa.RecordBatch, rows: list[list[Entry]]) -> None:
        if not (judged := [(task, task.expected) for task in self._workload.tasks if task.expected]):
            return
        # A request table's row has its own labels or schema.
        columns = list({name for task, column in judged for name in (column, *task.columns)})
        for row, entries in zip(read_rows([batch], columns), rows, strict=True):
            members = self._workload.by_member(entries)
            for task, column in judged:
                # A row whose own labels, schema or expected value cannot be read has nothing to be judged by.
                with suppress(RowError):
                    if own := members.get((task.name, task.item)):
                        answer, expected = _answer(own), expected_of(row[column], task.item)
                        text, is_example = answer.text if answer else None, task.is_example(row, self._workload.chat)
                        decoding = task.decoding(row)
                        name = self._withholding(decoding) if own[0].is_sensitive else str
                        self.quality[task.name].add(decoding, text, expected, is_example, name)

    def _withholding(self, decoding: Decoding) -> Callable[[str], str]:
        """A job's labels and fields are its own text. A request table's are the row's."""
        names = decoding.labels or (decoding.json_schema or {}).get("properties", ())
        return lambda name: name if self._workload.job.tasks and name in names else WITHHELD

    def _result(self, entries: list[Entry]) -> dict[str, Any]:
        result: dict[str, Any] = {"run_id": self._run_id, "row": self.rows, "status": "ok"}
        if failures := [entry for entry in entries if entry.error_code]:
            result |= {"status": "error", "error_code": failures[0].error_code, "error": failures[0].error}
        answers: dict[str, dict[int | None, Entry | None]] = {}
        for (task, item), own in self._workload.by_member(entries).items():
            answers.setdefault(task, {})[item] = _answer(own)
        for task in answers.keys() - {entry.task for entry in failures}:
            columns = self._workload.task_columns[task]
            result |= zip(columns.fields, columns.cells(answers[task]), strict=True)
        totals = map(sum, zip(_NO_TOKENS, *map(_tokens, entries), strict=True))
        for column, total in zip(TOKEN_COLUMNS, totals, strict=True):
            result[column] = total
            self.tokens[column] += total
        result["cache"] = max((entry.cache for entry in entries), key=CACHE_LEVELS.index, default="none")

        attempts = {entry.attempt for entry in entries if entry.attempt}
        self.rows += 1
        self.resumed_rows += bool(attempts) and self._attempt not in attempts
        self.cut_answers += sum(map(_is_cut, entries))
        self.failures.add(entries)
        return result

    def _ledger_columns(self, entries: list[Entry]) -> dict[str, Any]:
        return {
            "run_id": [self._run_id] * len(entries),
            "status": ["error" if entry.error_code else "ok" for entry in entries],
            **{name: list(map(attrgetter(name), entries)) for name in _LEDGER_FIELDS},
        }


def _answer(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.stage == "answer" and not entry.error_code), None)


def _is_cut(entry: Entry) -> bool:
    return entry.finish_reason == "length" and entry.stage == "answer" and not entry.error_code


def _entries_by_row(rounds: Sequence[Round]) -> Iterator[list[Entry]]:
    """A row of which every task was left out has none."""
    shares = amortize([planned.entry_files for planned in rounds])
    streams = [_with_shares(planned, *own) for planned, own in zip(rounds, shares, strict=True)]
    done = 0
    for row, entries in groupby(heapq.merge(*streams, key=attrgetter("row")), key=attrgetter("row")):
        yield from ([] for _ in range(done, row))
        yield [entry for entry in entries if entry.stage != WAITING]
        done = row + 1
    yield from ([] for _ in range(done, rounds[0].rows))


def _with_shares(planned: Round, shared: Numbers, amortized: Numbers) -> Iterator[Entry]:
    for entry, reused, share in zip(planned.entries(), map(int, shared), map(float, amortized), strict=True):
        entry.shared_tokens, entry.amortized_tokens = reused, share
        yield entry


class _Writer:
    """Gathers small batches into row groups of a useful size."""

    def __init__(self, file: Any, schema: pa.Schema) -> None:
        self._schema = schema.with_metadata(TABLE_METADATA)
        self.names = schema.names
        self._writer = pq.ParquetWriter(file, self._schema, compression="zstd")
        self._batches: list[pa.RecordBatch] = []
        self._size = 0

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()

    def add(self, columns: dict[str, Any]) -> None:
        """Each column is a list or an Arrow array."""
        self._batches.append(pa.RecordBatch.from_pydict(columns, schema=self._schema))
        self._size += self._batches[-1].nbytes
        if self._size >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        batches, self._batches, self._size = self._batches, [], 0
        if batches:
            self._writer.write_table(pa.Table.from_batches(batches))
