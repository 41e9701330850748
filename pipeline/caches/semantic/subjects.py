"""Which requests the semantic cache deals with, what it compares of them, and with which others."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.identity import result_scope
from prefixflow.pipeline.backends.engine.checkpoint import ModelInfo
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.templates.template import to_json
from prefixflow.pipeline.records import Planned
from prefixflow.pipeline.tables.names import template_name, template_names
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.tasks.templated import TemplatedTask
from prefixflow.pipeline.run.checked_job import Workload


class Subject(NamedTuple):
    request: Planned
    scope: str
    """Only rows of one scope may answer for each other."""
    cells: tuple[str, ...]
    has_labels: bool


def check_packages() -> None:
    if not all(map(find_spec, ("sentence_transformers", "usearch"))):
        raise JobError("'semantic_cache' needs sentence-transformers and usearch: pip install 'prefixflow[embeddings]'")


def subjects_of(
    workload: Workload, model: ModelInfo, embedder: str, requests: Iterable[Planned], drafts: Mapping[int, Draft]
) -> Iterator[Subject]:
    """Those that ask, without sampling, for the final answer to a whole row that may be stored."""
    tasks = [task for task in workload.tasks if isinstance(task, TemplatedTask)]
    ignored = template_names(workload.job.cache_ignore)
    columns = {(t.name, t.item): sorted({c for c in t.shown if template_name(c) not in ignored}) for t in tasks}
    shared = {(t.name, t.item): [t.identity(workload.chat), embedder] for t in tasks}
    for request in requests:
        _, _, row, ask, _ = drafts[request.order]
        decoding, own = load_decoding(request.decoding), columns[member := (request.task, request.item)]
        is_whole = isinstance(ask, Ask) and not ask.fitted_by and request.stage == "answer"
        if is_whole and own and not decoding.temperature and not request.is_sensitive:
            parts = [[result_scope(model, decoding), *shared[member]], own, request.tenant]
            scope = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
            cells = tuple(value if isinstance(value := row[column], str) else to_json(value) for column in own)
            yield Subject(request, scope, cells, bool(decoding.labels) or decoding.is_label_list)
