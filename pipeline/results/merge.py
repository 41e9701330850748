"""Writes `results.parquet` and `ledger.parquet` from the stored rounds, a batch of rows at a time."""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.task import ESCALATED
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import WITHHELD, Answer, to_array
from prefixflow.pipeline.results.amortize import Numbers, amortize
from prefixflow.pipeline.results.batch_replies.files import batch_replies
from prefixflow.pipeline.results.columns import (
    CACHE_LEVELS,
    LEDGER_SCHEMA,
    SPAN_COLUMNS,
    SUMMED_COLUMNS,
    TOKEN_COLUMNS,
    VERDICTS_SCHEMA,
    results_schema,
)
from prefixflow.pipeline.results.metrics import Outcome, Quality
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.tables.mixed import as_kept
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tasks.expected import expected_of
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.tasks.retry import settled
from prefixflow.pipeline.tasks.task import StandaloneTask

logger = logging.getLogger(__name__)

_ROW_GROUP_BYTES = 32 << 20
_LEDGER_FIELDS = [name for name in LEDGER_SCHEMA.names if name not in ("run_id", "status", "model", *SUMMED_COLUMNS)]
_tokens = attrgetter(*TOKEN_COLUMNS)

Finals = dict[str, dict[int | None, Answer | None]]


class Merge:
    """It counts the totals as it writes."""

    def __init__(
        self,
        tasks: TaskGraph,
        models: Mapping[str, Model],
        input: Input,
        privacy: Privacy,
        run_id: str,
        attempt: str,
    ) -> None:
        self._tasks, self._input, self._privacy = tasks, input, privacy
        self._judged = [task for task in tasks if task.expected]
        self._models, self._run_id, self._attempt = models, run_id, attempt
        self.rows = self.resumed_rows = self.sensitive_rows = self.cut_answers = self.corrected_values = 0
        self.uncounted = 0
        """Answers whose reply had no usage."""
        self.billed: defaultdict[str, float] = defaultdict(int)
        """What servers counted for the requests that they answered."""
        counts_spans = any(model.counts_spans for model in models.values())
        self.tokens: dict[str, float | None] = {
            c: 0 if counts_spans or c not in SPAN_COLUMNS else None for c in TOKEN_COLUMNS
        }
        self.tokens["usd"] = 0 if any(model.is_priced for model in models.values()) else None
        """The sums of what is known."""
        self.failures = Failures()
        self._verdicts: list[tuple[int, str, str, bool | None]] = []
        escalating = [name for task in tasks if task.escalates for name in (task.escalates[0], task.name)]
        self.spent: dict[str, Any] = {name: Counter(rows=0, computed_tokens=0, usd=0) for name in escalating}
        self.sources = {task: Counter(values=0, unfound=0, unfound_rows=0) for task in tasks.sourced}
        self.quality = {task.name: Quality(input.table.class_names(task.expected)) for task in tasks if task.expected}

    def write(self, folder: RunFolder, rounds: Sequence[Round], model: str | None) -> None:
        """`model` is the name that a batch file's replies give."""
        schema = results_schema(self._input, self._tasks)
        reads_rows = self._judged or self._tasks.sourced or self._tasks.calibrators or self._tasks.corrections.texts
        columns = list({*self._input.prompt_columns, *(task.expected or "" for task in self._judged)}) * bool(
            reads_rows
        )
        by_row = iter(counting(_answers_by_row(rounds), "Writing results", "rows", rounds[0].plan.rows))
        with (
            durable(folder.results) as results_file,
            durable(folder.ledger) as ledger_file,
            durable(folder.verdicts) as verdicts_file,
            _writer(verdicts_file, VERDICTS_SCHEMA) as add_verdicts,
            _writer(results_file, schema) as add_results,
            _writer(ledger_file, LEDGER_SCHEMA) as add_ledger,
            batch_replies(self._tasks, model, folder, self._run_id) as add_lines,
        ):
            for batch in folder.input_batches():
                rows = list(map(settled, islice(by_row, len(batch))))
                self._check_passages(batch, rows)
                if self._privacy.has_sensitive:
                    self._mark_sensitive(batch, rows)
                rows = list(map(self._tasks.validated, rows))
                add_lines(batch, rows)
                kept = as_kept(batch, self._input.kept, schema)
                counts = [list(map(self._counts, answers)) for answers in rows]
                inputs = self._tasks.prepared(read_rows([batch], columns)) if columns else repeat(None)
                made = list(map(self._result, rows, counts, inputs))
                add_results({name: [row.get(name) for row in made] for name in schema.names} | kept)
                add_ledger(
                    self._ledger_columns([answer for answers in rows for answer in answers]) | self._summed(counts)
                )
                add_verdicts(
                    {name: [each[at] for each in self._verdicts] for at, name in enumerate(VERDICTS_SCHEMA.names)}
                )
                self._verdicts.clear()
            if known := [replace(answer, stage="calibration") for answers in by_row for answer in answers]:
                add_ledger(self._ledger_columns(known) | self._summed([list(map(self._counts, known))]))
        for task, quality in self.quality.items():
            if quality.unreachable_rows:
                message = "task '%s': %d rows expect an answer that it cannot give, such as %s. They count as wrong."
                logger.warning(message, task, quality.unreachable_rows, quality.unreachable_example)

    def _check_passages(self, batch: pa.RecordBatch, rows: list[list[Answer]]) -> None:
        """An answer that its passage does not hold stays in the ledger only, under a stage of its own."""
        for index, answers in enumerate(rows):
            if any(answer.chunk_start is not None for answer in answers):
                [row] = read_rows([batch.slice(index, 1)], self._input.prompt_columns)
                members = self._tasks.by_member(answers)
                for task in self._tasks:
                    if (answer := _final(members.get((task.name, task.item), []))) and not task.supports(row, answer):
                        answer.stage = "unsupported"

    def _mark_sensitive(self, batch: pa.RecordBatch, rows: list[list[Answer]]) -> None:
        """A pattern in an answer, or in any cell that a summary or a report could show, marks the whole row."""
        columns, privacy = self._input.columns, self._privacy
        others = [column for column in columns if column not in self._input.prompt_columns]
        for row, answers in zip(read_rows([batch], columns), rows, strict=True):
            cells = [row.cells[column] for column in others]
            cells += self._tasks.corrections.texts_of(row).values()
            if any(map(privacy.withholds, answers)) or privacy.is_sensitive(row) or privacy.matches(cells):
                self.sensitive_rows += 1
                for answer in answers:
                    answer.is_sensitive = True

    def _finals(self, answers: list[Answer], row: Row | None) -> Finals:
        """Each task's answers by item, after any calibration."""
        finals: Finals = {}
        for (task, item), own in self._tasks.by_member(answers).items():
            final = _final(own)
            finals.setdefault(task, {})[item] = self._tasks.calibrated(final, row) if final and row else final
        return finals

    def _judge(self, row: Row, finals: Finals, is_sensitive: bool) -> None:
        for task in self._judged:
            # A row whose own labels, schema or expected value cannot be read has nothing to be judged by.
            with suppress(RowError):
                if task.item not in finals.get(task.name, ()):
                    continue
                first, second = finals[task.name][task.item], finals.get(task.name + ESCALATED)
                calibrator, decoding = self._tasks.calibrators.get(task.name), task.decoding(row)
                is_known = "calibration_rows" if calibrator and calibrator.is_known(row) else None
                outcome = Outcome(
                    answer=second[task.item] if second else first,
                    first=first,
                    is_escalated=second is not None,
                    nearest=task.nearest_answer(row),
                    left_out="example_rows" if task.is_example(row) else is_known,
                )
                name = self._withholding(decoding) if is_sensitive else str
                cell = expected_of(row[task.expected or ""], task.item)
                if found := self.quality[task.name].add(decoding, outcome, cell, name):
                    self._verdicts.append((self.rows, task.name, *found))

    def _withholding(self, decoding: Decoding) -> Callable[[str], str]:
        """A job's labels and fields are its own text. A request table's are the row's."""
        names = decoding.labels or (decoding.json_schema or {}).get("properties", ())
        is_own = not isinstance(self._tasks.in_order[0], StandaloneTask)
        return lambda name: name if is_own and name in names else WITHHELD

    def _counts(self, answer: Answer) -> tuple[Any, ...]:
        """Its `SUMMED_COLUMNS`, with None for what is unknown."""
        model = self._models[answer.task]
        if model.counts_spans:
            return *_tokens(answer), None
        if answer.counted_by == "nobody":
            self.uncounted += answer.repeats is None
            self.billed["requests"] += answer.repeats is None
            return (None,) * len(SUMMED_COLUMNS)
        if answer.prompt_tokens and not answer.skipped_tokens:
            self.billed["requests"] += 1
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "usd"):
                self.billed[name] += getattr(answer, name) or 0
        tokens = (None if column in SPAN_COLUMNS else getattr(answer, column) for column in TOKEN_COLUMNS)
        return *tokens, (answer.usd or 0.0) if model.is_priced else None

    def _summed(self, rows: list[list[tuple[Any, ...]]]) -> dict[str, Any]:
        """As columns of the ledger. They are added to the totals."""
        each = [counts for row in rows for counts in row]
        columns = {name: list(map(itemgetter(at), each)) for at, name in enumerate(SUMMED_COLUMNS)}
        for name, total in self.tokens.items():
            self.tokens[name] = None if total is None else total + sum(filter(None, columns[name]))
        return columns

    def _result(self, answers: list[Answer], counts: list[tuple[Any, ...]], row: Row | None) -> dict[str, Any]:
        result: dict[str, Any] = {"run_id": self._run_id, "row": self.rows, "status": "ok"}
        if failures := [answer for answer in answers if answer.fails_its_row]:
            result |= {"status": "error", "error_code": failures[0].error_code, "error": failures[0].error}
        finals = self._finals(answers, row)
        if row and answers:
            self._judge(row, finals, answers[0].is_sensitive)
        for task in self._tasks.columns if row and self._tasks.corrections.texts else ():
            if row and (correction := self._tasks.corrections.of(task, row)):
                finals[task], self.corrected_values = {None: correction}, self.corrected_values + 1
        for task in self._tasks.columns.keys() & finals.keys() - {a.task.removesuffix(ESCALATED) for a in failures}:
            columns, final = self._tasks.columns[task], finals.get(task + ESCALATED) or finals[task]
            result |= zip(columns.fields, columns.cells(final, row), strict=True)
        for answer in answers if self.spent else ():
            if (spent := self.spent.get(answer.task)) is not None:
                spent.update(rows=answer.stage == "answer", computed_tokens=answer.computed_tokens, usd=answer.usd or 0)
        self._count_sources(result)
        if len(counts) == 1:
            result |= zip(SUMMED_COLUMNS, counts[0], strict=True)
        else:
            for at, column in enumerate(TOKEN_COLUMNS):
                result[column] = None if None in (own := [each[at] for each in counts]) else sum(own)
            paid = [
                each[-1] for answer, each in zip(answers, counts, strict=True) if self._models[answer.task].is_priced
            ]
            result["usd"] = None if None in paid or self.tokens["usd"] is None else sum(paid)
        result["cache"] = max((answer.cache for answer in answers), key=CACHE_LEVELS.index, default="none")

        attempts = {answer.attempt for answer in answers if answer.attempt}
        self.rows += 1
        self.resumed_rows += bool(attempts) and self._attempt not in attempts
        self.cut_answers += sum(map(_is_cut, answers))
        self.failures.add(answers)
        return result

    def _count_sources(self, result: dict[str, Any]) -> None:
        for task, counts in self.sources.items():
            items = () if f"{task}_sources" in result else result.get(task) or ()
            own = result.get(f"{task}_sources") or [each for item in items for each in item.get("sources") or ()]
            unfound = sum(not source["found"] for source in own)
            counts.update(values=len(own), unfound=unfound, unfound_rows=unfound > 0)

    def _ledger_columns(self, answers: list[Answer]) -> dict[str, Any]:
        return {
            "run_id": [self._run_id] * len(answers),
            "model": [self._models[answer.task].name for answer in answers],
            "status": ["error" if answer.error_code else "ok" for answer in answers],
            **{name: list(map(attrgetter(name), answers)) for name in _LEDGER_FIELDS},
        }


def _final(answers: list[Answer]) -> Answer | None:
    return next((answer for answer in answers if answer.stage == "answer" and not answer.error_code), None)


def _is_cut(answer: Answer) -> bool:
    return answer.finish_reason == "length" and answer.stage == "answer" and not answer.error_code


def _answers_by_row(rounds: Sequence[Round]) -> Iterator[list[Answer]]:
    """A row of which every task was left out has none."""
    shares = amortize([round_.answer_files for round_ in rounds])
    streams = [_with_shares(round_, *own) for round_, own in zip(rounds, shares, strict=True)]
    done = 0
    for row, answers in groupby(heapq.merge(*streams, key=attrgetter("row")), key=attrgetter("row")):
        yield from ([] for _ in range(done, row))
        yield [answer for answer in answers if not answer.is_waiting]
        done = row + 1
    yield from ([] for _ in range(done, rounds[0].plan.rows))


def _with_shares(round_: Round, shared: Numbers, amortized: Numbers) -> Iterator[Answer]:
    for answer, reused, share in zip(round_.answers(), map(int, shared), map(float, amortized), strict=True):
        answer.shared_tokens, answer.amortized_tokens = reused, share
        yield answer


@contextmanager
def _writer(file: BinaryIO, schema: pa.Schema) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gathers small batches into row groups of a useful size. Each of their columns is a list or an Arrow array."""
    schema, batches, size = schema.with_metadata(TABLE_METADATA), list[pa.RecordBatch](), 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:

        def add(columns: dict[str, Any]) -> None:
            nonlocal batches, size
            arrays = [to_array(own, f.type) if isinstance(own := columns[f.name], list) else own for f in schema]
            batches.append(pa.record_batch(arrays, schema=schema))
            if (size := size + batches[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, size = [], 0

        yield add
        if batches:
            writer.write_table(pa.Table.from_batches(batches))
