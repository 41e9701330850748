"""A task of a job file: the job's parts and the task's own, filled in from a row."""

import datetime
import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from more_itertools import map_except

from prefixflow.pipeline.answers.calibration import Floats
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import JobError, RowError, suggestion
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.spec import Job, Layout
from prefixflow.pipeline.job.task import ESCALATED
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.layout import Parts, Shot, lay_out, paragraphs
from prefixflow.pipeline.prompts.messages import canonical_tools, check_messages
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.names import template_name, template_names
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.examples import AsInput, as_turns, examples_of
from prefixflow.pipeline.tasks.expected import plain_text
from prefixflow.pipeline.tasks.fitting.documents import DocumentFitter
from prefixflow.pipeline.tasks.fitting.earlier_turns import fit_earlier_turns, reserved_tokens
from prefixflow.pipeline.tasks.fitting.note_prompts import NotePrompts
from prefixflow.pipeline.tasks.fitting.notes import span_of
from prefixflow.pipeline.tasks.fitting.rankers import check_embedder
from prefixflow.pipeline.tasks.fitting.support import supports_answer
from prefixflow.pipeline.tasks.fitting.window import Claim, Window
from prefixflow.pipeline.tasks.kinds import Kind
from prefixflow.pipeline.tasks.nearest import Pool
from prefixflow.pipeline.tasks.prompt import ROW_TEXT, Program, Prompt, prompt_for, text_before_row
from prefixflow.pipeline.tasks.references import Reference, References, check_uses
from prefixflow.pipeline.tasks.task import RowTask, with_stand_ins
from prefixflow.pipeline.templates.condition import Condition
from prefixflow.pipeline.templates.template import ESCAPE, Template, to_json
from prefixflow.pipeline.templates.untyped import as_untyped, is_untyped

logger = logging.getLogger(__name__)


class Surroundings(NamedTuple):
    job: Job
    table: Table
    files: JobFiles
    results: References
    """Every task's result columns, by their template names."""


def _expected_column(task: str, column: str | None, table: Table) -> str | None:
    """A job that was tried on rows with known answers goes on to run on rows without."""
    if not column or column in table or not table.names:
        return column
    hint = suggestion(column, table.names)
    logger.warning("Task '%s' gets no metrics: the input has no column '%s' of right answers.%s", task, column, hint)
    return None


class TemplatedTask(RowTask):
    pool: Pool | None = None
    """Its examples, if it looks for those near a row: to show them, or only for their vote in a calibration."""

    def __init__(self, name: str, kind: Kind, sampling: Mapping[str, Any], around: Surroundings) -> None:
        job, table, files, _ = around
        task = job.tasks[name]
        self.name, self._kind, self.validator = name, kind, kind.validator
        self._fitting = fitting = job.fitting(name)
        if fitting.embedder or task.nearest_examples:
            check_embedder("embedder" if fitting.embedder else "nearest_examples")
        self._notes = NotePrompts(fitting, kind.decoding, sampling, f"tasks.{name}")
        self.expected = _expected_column(name, task.expected, table)
        self._job, self._layout, self._day = job, job.chosen_layout, files.day
        self._tools = canonical_tools(job.tools)
        self._context = files.texts(job.context, "context") if job.context else None
        self._system = None if job.system is None else Template(job.system, "system")
        self._prompt = Template(task.prompt, f"tasks.{name}.prompt")
        self._when = None if task.when is None else Condition(task.when, f"tasks.{name}.when")

        templates = list(filter(None, (self._system, self._prompt)))
        # A system turn that places one task's labels is also the other tasks' system turn.
        self._variables: dict[str, object] = {
            variable: ""
            for other in job.tasks.values()
            for variable, value in (("labels", other.labels), ("schema", other.json_schema))
            if value is not None and variable not in self._prompt.names and variable not in table
        }
        self._variables |= filter(None, [kind.variable])
        is_placed = kind.variable and any(kind.variable[0] in template.names for template in templates)
        self._guide = None if is_placed else kind.guide
        self._variables |= {} if task.for_each is None else {"item": None}
        self._templates = every = [*templates, *self._notes.templates]
        tests: list[Template] = [self._when] if self._when else []
        self.references, self.tested = (self._references(own, around) for own in ([*every, *tests], tests))
        self._inputs, self._tested_inputs = (self._inputs_of(own, table) for own in (every, tests))
        """The columns and answers that its prompts read, and that its `when` does."""
        whole = [table.require(column, key) for key in ("document", "messages") if (column := getattr(job, key))]
        self.shown = self._inputs + whole
        self.columns = [name for name in self.shown + self._tested_inputs if name not in self.references]
        self._untyped = [field.name for field in table.schema_of(self.columns) if is_untyped(field)]
        self._untyped += [variable for variable, reference in self.references.items() if reference.labels]
        self.uses_date = "date" not in self.shown and any("date" in template.names for template in [*every, *tests])
        self.uses_item = any("item" in template.names for template in [*every, *tests])
        self._check_intent(every, around)
        own = dict.fromkeys(filter(None, [job.document, *self._inputs]))
        self._own_columns = [column for column in own if column not in self.references]
        as_input = AsInput(self._own_columns, self._as_example, job.sensitive)
        listed, picked, left_out = examples_of(name, task, kind, sampling.get("seed", 0), files, as_input)
        self._example_texts = {plain_text(shot.user) for shot in [*picked, *listed]}
        self.picks_examples, labels = bool(task.nearest_examples), kind.decoding.labels or ()
        if task.nearest_examples or (task.calibration is not None and fitting.embedder and self._example_texts):
            if not self._own_columns:
                raise JobError(f"tasks.{name}: its examples need a column of text in the prompt, to be near to")
            pool = picked if self.picks_examples else [*picked, *listed]
            self.pool = Pool(pool, task.nearest_examples or 1, labels, fitting.embedder)
        picked = self.pool.examples if self.pool and self.picks_examples else picked
        self._examples, self._listed = as_turns([*picked, *listed], *self._around_example), len(picked)
        """The listed ones stand from that place on."""
        self.example_counts = {"examples": len(self._examples), "examples_left_out": left_out} if task.examples else {}
        self.places = {column: f"the column '{column}'" for column in whole}
        for template in reversed(templates):
            self.places |= {name: template.place_of(name) for name in template.names if name in self.columns}

    def for_item(self, index: int, value: Any) -> Self:
        """Raises `JobError` if a template wants what the item does not have."""
        cells = {template_name(str(key)): cell for key, cell in value.items()} if isinstance(value, dict) else {}
        for template in filter(None, [*self._templates, self._when]):
            for field in template.fields_of("item"):
                if template_name(field) not in cells:
                    has = f"Its columns are: {', '.join(map(str, value))}." if cells else "It has no columns."
                    raise JobError(f"{template.place}: the item has no '{field}'.{suggestion(field, cells)} {has}")
                value = value | {field: cells[template_name(field)]}
        other = copy(self)
        other.item, other._variables = index, self._variables | {"item": value}
        if not self._when and other._variables.keys() >= set(self._prompt.names):
            try:
                self._prompt.render(other._variables)
            except RowError as error:  # It would fail every row.
                raise JobError(f"tasks.{self.name}.for_each, item {index}: {error}") from None
        return other

    def escalated(self, below: float, is_local: bool) -> Self:
        """The same prompts, for the second model."""
        other, keys = copy(self), self._job.task(self.name)
        decoding = self._kind.decoding.changed(scores=keys.scores, confidence=is_local and not keys.scores)
        other.name, other.escalates, other.expected = self.name + ESCALATED, (self.name, below), None
        other._kind = replace(self._kind, decoding=decoding)
        return other

    def with_layout(self, layout: Layout) -> Self:
        other = copy(self)
        other._layout = layout
        return other

    def applies(self, row: Row, date: datetime.date) -> bool:
        return not self._when or self._when.holds(self._values(date, {name: row[name] for name in self._tested_inputs}))

    def is_example(self, row: Row) -> bool:
        return bool(self._example_texts) and not self._example_texts.isdisjoint(map(plain_text, self._texts(row)))

    def prepare(self, rows: Sequence[Row]) -> None:
        if self.pool:
            self.pool.prepare(filter(None, map_except(self._texts, rows, RowError)))

    def votes(self, rows: Sequence[Row]) -> Floats | None:
        """How near each label's examples are, as [rows, labels]."""
        self.prepare(rows)
        return np.array([self.pool.pick(self._texts(row)).votes for row in rows], float) if self.pool else None

    def nearest_answer(self, row: Row) -> str | None:
        places = self.pool.pick(self._texts(row)).examples.tolist() if self.pool else []
        return self.pool.examples[places[-1]].assistant if self.pool and places else None

    def _texts(self, row: Row) -> list[str]:
        """What an example would give as its `user` if it were this row, the likeliest first."""
        cells = [str(row[name]) for name in self._own_columns]
        texts = [" ".join(cells), max(cells, key=len, default="")]
        with suppress(RowError):
            texts.append(self._as_turn(row))
        return texts

    def _as_turn(self, row: Row) -> str:
        if not self.references.keys().isdisjoint(self._prompt.names):
            raise RowError("template_error", "the prompt reads another task's answer, so examples need a 'user' column")
        prompt = self._prompt.render(self._values(self._day, {name: row[name] for name in self._own_columns}))
        return paragraphs(self._job.document and row.text(self._job.document), prompt)

    def _as_example(self, row: Row) -> str:
        """The row's one text, where `as_turns` puts the prompt around it."""
        is_one_text = len(self._own_columns) == 1 and any(self._around_example)
        return row.text(self._own_columns[0]) if is_one_text else self._as_turn(row)

    def _examples_for(self, row: Row) -> Sequence[Shot]:
        if not (self.pool and self.picks_examples):
            return self._examples
        return [
            *self._examples[self._listed :],
            *(self._examples[at] for at in self.pool.pick(self._texts(row)).examples),
        ]

    @property
    def own_decoding(self) -> Decoding:
        return self._kind.decoding

    def decoding(self, row: Row) -> Decoding:
        return self._kind.decoding

    def identity(self, chat: ChatFormat) -> str:
        """A hash of everything in its prompts and its decoding that no row gives."""
        date = chat.date if self.uses_date or chat.uses_date else None
        return hashlib.sha256(
            to_json([*self.own_text(chat.raw), date, self._kind.decoding.stored]).encode()
        ).hexdigest()

    def own_text(self, is_raw: bool) -> list[Any]:
        """What the job puts into its prompts, on any day."""
        job, templates = self._job, [template.source for template in (self._system, self._prompt) if template]
        variables = list(map(str, self._variables.values()))
        texts: list[Any] = [templates, self._context, self._guide, self._examples, self._tools, variables]
        texts += [job.task(self.name).nearest_examples, self._fitting.embedder] if self.pool else []
        return [texts, [self._layout, job.document, job.messages, job.chat_template_options, is_raw]]

    def opening(self, chat: ChatFormat) -> str:
        job = self._job
        values = {k: v for k, v in {"date": chat.date, **self._variables}.items() if k not in self._inputs}
        parts = Parts(
            system=self._system.opening(values, ROW_TEXT) if self._system else None,
            context=self._context,
            guide=self._guide,
            examples=[Shot(ROW_TEXT, ROW_TEXT)] if self.picks_examples else self._examples,
            document=job.document and ROW_TEXT,
            earlier=[{"role": "user", "content": ROW_TEXT}] if job.messages else (),
            prompt=self._prompt.opening(values, ROW_TEXT),
        )
        return text_before_row(lay_out(parts, self._layout), self._tools, chat, bool(self._kind.decoding.thinking))

    def masks(self, row: Row, date: datetime.date, ignored: Collection[str]) -> Iterable[tuple[str, str]]:
        values = self._values(date, {name: row[name] for name in self._inputs})
        names = template_names(ignored)
        for template in filter(None, (self._system, self._prompt)):
            shown = [values[name] for name in template.names if template_name(name) not in names]
            if len(shown) < len(template.names) and (rendered := template.render(values).strip()):
                # Not as JSON, whose escapes `normalize` could not see through.
                texts = [f"' {value} '" if isinstance(value, str) else repr(value) for value in shown]
                yield rendered, ROW_TEXT.join([template.source, *texts])

    def prompter(self, chat: ChatFormat) -> Callable[[Row], Prompt] | None:
        """Where rows differ only in the last turn, the others are laid out once."""
        job, fixed = self._job, self._values(chat.date, {})
        is_fitted = self._fitting.long_documents != "error" or job.long_conversations != "error"
        if is_fitted or chat.raw or self._when or self.references or self.picks_examples or job.messages:
            return None
        if self._system and not set(self._system.names).isdisjoint(self._inputs):
            return None
        system = self._system.render(fixed) if self._system else None
        parts = Parts(system=system, context=self._context, guide=self._guide, examples=self._examples, prompt="")
        *turns, last = lay_out(parts, self._layout)

        def prompt(row: Row) -> Prompt:
            values = fixed | as_untyped({name: row[name] for name in self._inputs}, self._untyped)
            document = row.text(job.document) if job.document else None
            content = self._prompt.render(values)
            content = paragraphs(last["content"], content) if last["content"] else content
            turn = {"role": "user", "content": content if document is None else f"{document}\n\n{content}"}
            return prompt_for([*turns, turn], self._tools, self._kind.decoding, chat)

        return prompt

    def program(self, row: Row, window: Window) -> Program:
        fitter = self._fitter(row, window)
        if self._job.long_conversations != "error" and not fitter.fits():
            fitter = yield from fit_earlier_turns(fitter, self._job.long_conversations)
        yield from fitter.program()

    def claims(self, row: Row, window: Window) -> Iterable[Claim]:
        if not self.tested and not self.applies(row, window.chat.date):
            return ()
        fitter = self._fitter(with_stand_ins(row, self), window)
        return fitter.claims(None if self._job.long_conversations == "error" else reserved_tokens(fitter))

    def supports(self, row: Row, answer: Answer) -> bool:
        if answer.chunk_start is None or not self._job.document:
            return True
        document, passage = row.text(self._job.document), span_of(answer)
        if passage == (0, len(document)):  # Older runs give that span to an answer from all the notes.
            return True
        cells = [row[name] for name in self._inputs if name not in self.references and row[name] != document]
        given = " ".join(map(str, [self._prompt.source, self._variables.get("item"), *cells]))
        return supports_answer(passage.of(document), answer.text or "", self._kind.decoding, given)

    def _free_names(self, template: Template) -> list[str]:
        given = [*self._variables, *self._notes.templates.get(template, ())]
        return [variable for variable in template.names if variable not in given]

    def _references(self, templates: list[Template], around: Surroundings) -> References:
        """A task's own name means the column of that name, if there is one."""
        found: dict[str, Reference] = {}
        for template in templates:
            own = {v: each for v in self._free_names(template) if (each := around.results.get(template_name(v)))}
            for variable in [variable for variable in own if variable in around.table]:
                if (other := own.pop(variable).task) != self.name:
                    raise JobError(
                        f"{template.place}: '{variable}' is both a column of the input and an answer of task "
                        f"'{other}'. Rename the task."
                    )
            check_uses(template, own)
            found |= own
        return found

    def _inputs_of(self, templates: list[Template], table: Table) -> list[str]:
        return [
            variable if variable in self.references else table.require(variable, template.place)
            for template in templates
            for variable in self._free_names(template)
            if variable != "date" or variable in table or variable in self.references
        ]

    @cached_property
    def _around_example(self) -> tuple[str, str]:
        """A real turn's text before and behind the row's own. Nothing if more than that one text varies."""
        varying = [name for name in self._prompt.names if name == "item" or name not in self._variables]
        is_question = not varying and bool(self._job.document or self._job.messages)
        is_frame = len(varying) == 1 and varying[0] in self._inputs and not self._job.document
        if not (is_question or is_frame):
            return "", ""
        try:
            prompt = self._prompt.render(self._variables | dict.fromkeys(varying, ROW_TEXT))
        except RowError:  # It needs a list or a number, which an example does not give.
            return "", ""
        before, *behind = (paragraphs(ROW_TEXT, prompt) if is_question else prompt).split(ROW_TEXT)
        return (before, behind[0]) if len(behind) == 1 else ("", "")

    def _check_braces(self, template: Template, around: Surroundings) -> None:
        answers = [name for name, each in around.results.items() if each.task != self.name]
        given = [*self._variables, *self._notes.templates.get(template, ()), *answers * (template is self._prompt)]
        known = template_names([*around.table.names, *given])
        for found in template.single_braces():
            if (name := template_name(found[1])) not in known:
                continue
            way = f"For its value, write {{{{ {name}{(found[2] or '').strip()} }}}}"
            if self._job.document and name == template_name(self._job.document):
                way = "Leave it out, since the document already stands before the prompt"
            raise JobError(
                f"{template.place} has {found[0]}, which the model would see as it is. {way}. "
                f"To keep the braces, write {{% raw %}}{found[0]}{{% endraw %}}."
            )

    def _check_intent(self, templates: list[Template], around: Surroundings) -> None:
        """Jobs that would run, but can hardly be what their author meant."""
        document = self._job.document and template_name(self._job.document)
        for template in templates:
            if document in template_names(template.printed) and self._fitting.long_documents != "error":
                raise JobError(
                    f"{template.place} places the whole of '{self._job.document}', which cannot be made to fit. "
                    "Leave it out: the document, or its chunk, already stands before the prompt."
                )
            self._check_braces(template, around)
        if not self.shown and around.table.names:
            logger.warning("Task '%s' reads no column, so every row gets the same prompt.", self.name)
        variable = self._kind.variable
        if variable and self._job.shares_document and self._system and variable[0] in self._system.names:
            logger.warning(
                "The system turn places the %s of task '%s', so that task cannot share the document with the others.",
                *(variable[0], self.name),
            )

    def _values(self, date: datetime.date, cells: dict[str, Any]) -> dict[str, Any]:
        return {"date": date, **self._variables} | as_untyped(cells, self._untyped)

    def _parts(self, row: Row, values: dict[str, Any]) -> Parts:
        job = self._job
        return Parts(
            system=self._system.render(values) if self._system else None,
            context=self._context,
            guide=self._guide,
            examples=self._examples_for(row),
            document=row.text(job.document) if job.document else None,
            earlier=check_messages(row.nested(job.messages), job.messages) if job.messages else (),
            prompt=self._prompt.render(values),
        )

    def _fitter(self, row: Row, window: Window) -> DocumentFitter:
        chat = window.chat

        def safe(value: Any) -> Any:
            # A raw job's own text may spell control tokens. Its rows' text never does.
            return chat.tokenizer.escape(value) if chat.raw else value

        values = self._values(chat.date, {name: safe(row[name]) for name in self._inputs} | {ESCAPE: safe})
        parts = self._parts(row, values)

        def prompt(decoding: Decoding, parts: Parts) -> Prompt:
            # Only now, so that a text is cut, and its spans are counted, as the row has it.
            if chat.raw:
                parts = replace(parts, document=safe(parts.document), earlier=safe(list(parts.earlier)))
            return prompt_for(lay_out(parts, self._layout), self._tools, decoding, chat)

        final = partial(prompt, self._kind.decoding)
        return DocumentFitter(parts, values, self._fitting, self._notes, window, final, prompt)
