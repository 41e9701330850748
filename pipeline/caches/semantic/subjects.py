"""Which requests the semantic cache deals with, what it compares of them, and with which others."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.identity import result_scope
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.records import Request
from prefixflow.pipeline.tables.names import template_name, template_names
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.templated import TemplatedTask
from prefixflow.pipeline.templates.template import to_json


class Subject(NamedTuple):
    request: Request
    scope: str
    """Only rows of one scope may answer for each other."""
    cells: tuple[str, ...]
    has_labels: bool


def check_packages() -> None:
    if not all(map(find_spec, ("sentence_transformers", "usearch"))):
        raise JobError("'semantic_cache' needs sentence-transformers and usearch: pip install 'prefixflow[embeddings]'")


class Subjects:
    def __init__(self, graph: TaskGraph, model: Model, embedder: str, cache_ignore: Sequence[str]) -> None:
        tasks, ignored = [task for task in graph if isinstance(task, TemplatedTask)], template_names(cache_ignore)
        self._model = model
        self._columns = {
            (t.name, t.item): sorted({c for c in t.shown if template_name(c) not in ignored}) for t in tasks
        }
        self._shared = {(t.name, t.item): [t.identity(model.chat), embedder] for t in tasks}

    def among(self, requests: Iterable[Request], drafts: Mapping[int, Draft]) -> Iterator[Subject]:
        """Those that ask, without sampling, for the final answer to a whole row that may be stored."""
        for request in requests:
            row, prompt = drafts[request.order].row, drafts[request.order].prompt
            decoding, own = load_decoding(request.decoding), self._columns[member := (request.task, request.item)]
            is_whole = isinstance(prompt, Prompt) and not prompt.fitted_by and request.stage == "answer"
            if is_whole and own and not decoding.temperature and not request.is_sensitive:
                parts = [[result_scope(self._model, decoding), *self._shared[member]], own, request.tenant]
                scope = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
                cells = tuple(value if isinstance(value := row[column], str) else to_json(value) for column in own)
                yield Subject(request, scope, cells, bool(decoding.labels) or decoding.is_label_list)
