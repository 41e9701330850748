"""Which back end answers each task."""

import datetime
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from prefixflow.pipeline.backends.backend import Backend
from prefixflow.pipeline.backends.engine.backend import EngineBackend
from prefixflow.pipeline.backends.engine.checkpoint import Checkpoint
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.semantic import OWN_MODEL
from prefixflow.pipeline.job.server import LOCAL, Server
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.templated import TemplatedTask
from prefixflow.pipeline.templates.paths import with_date

_TEMPLATE_DATE = datetime.date(2026, 1, 1)
"""What a chat template prints as today, so that results carry over from night to night. It is in their keys."""
_OF_THE_JOBS_MODEL: dict[str, object] = {"revision": None, "adapter": None, "model_options": {}}
_OF_THE_ENGINE = ("device", "dtype", "attention", "kv_memory", "isolate", "workers", "ray_address")
_PROBE = [{"role": "user", "content": "?"}]


class Kept:
    """Models that stay loaded from run to run, one for each name."""

    def __init__(self) -> None:
        self._backends: dict[tuple[str, Path], tuple[object, EngineBackend]] = {}

    def backend(
        self, name: tuple[str, Path], made_from: object, options: Options, read: Callable[[], Checkpoint]
    ) -> Backend:
        before, backend = self._backends.get(name, (None, None))
        if backend and before == made_from and all(folder.is_current() for folder in backend.model.folders):
            return backend
        if backend:
            backend.close()
        self._backends[name] = made_from, (backend := EngineBackend(read(), options, partial(self._free_card, options)))
        return backend

    def close(self) -> None:
        for _, backend in self._backends.values():
            backend.close()

    def _free_card(self, options: Options) -> None:
        """Without `kv_memory`, an engine takes all of a card's memory."""
        for _, backend in self._backends.values():
            if backend.model.device != "cpu" and not options.kv_memory:
                backend.close()


def choose_backends(
    job: Job, options: Options, tasks: TaskGraph, date: datetime.date, kept: Kept | None, *, is_own_model: bool
) -> dict[str, Backend]:
    """By task. Tasks with one model get one object. Unless `is_own_model`, a batch file's lines named the model."""
    asked = job.template_date or ("run" if tasks.uses_date else _TEMPLATE_DATE)
    local = partial(_local, options=options, date=date, today=None if asked == "run" else asked, kept=kept)

    @cache
    def backend(own_name: str | None, server: Server | None) -> Backend:
        if not (name := own_name or options.model or job.model):
            raise JobError("the job has no model: pass --model with a hub name or a folder, or set the 'model' key")
        own = job.model_copy(update=_OF_THE_JOBS_MODEL) if own_name else job
        if server:
            from prefixflow.pipeline.backends.server.backend import ServerBackend  # With its HTTP client.

            _check_for_server(own, options)
            return ServerBackend(with_date(name, date), server, own, options, date)
        if own_name or is_own_model:
            return local(with_date(name, date), Path.cwd() if name == options.model else job.folder, own)
        try:
            return local(name, Path.cwd(), own)
        except JobError as error:
            raise JobError(f"the lines name the model {job.model}; to run another, pass --model. {error}") from None

    places = {task: _place(job, options, task) for task in tasks.names}
    has_own = bool(job.tasks) and all(task.server or task.model for task in job.tasks.values())
    if options.server and options.server.url != (LOCAL,) and has_own:
        raise JobError("--server replaces the job's server, but every task has a model or a server of its own")
    _check_options(options, [server for _, server in places.values()])
    backends = {task: backend(*place) for task, place in places.items()}
    for task in tasks:
        if isinstance(task, TemplatedTask):
            _check_task(job, task, backends[task.name])
    return backends


def _place(job: Job, options: Options, name: str) -> tuple[str | None, Server | None]:
    """The task's own model, if it has one, and its server."""
    task, server = job.task(name) if job.tasks else None, options.server or job.server
    if job.server and options.server and bool(job.server.provider) == bool(options.server.provider) is False:
        own = {"url": options.server.url, "api_key_env": options.server.api_key_env}  # A key is for one address.
        server = options.server if options.server.url == (LOCAL,) else job.server.model_copy(update=own)
    if task and (task.server or task.model) and not (options.server and options.server.url == (LOCAL,)):
        server = task.server
    return task.model if task else None, None if server is None or server.url == (LOCAL,) else server


def _local(
    name: str,
    folder: Path,
    job: Job,
    options: Options,
    date: datetime.date,
    today: datetime.date | None,
    kept: Kept | None,
) -> Backend:
    read = partial(Checkpoint.read, name, folder, job, options, date, today)
    if kept is None:
        return EngineBackend(read(), options)
    keys = job.model_dump(include={*_OF_THE_JOBS_MODEL, "chat_template_options"})
    keys |= options.model_dump(include={*_OF_THE_ENGINE, "raw"}) | {"shares": options.cache != "off"}
    return kept.backend(
        (name, folder), (keys, date, today, options.model in (None, job.model) or not job.revision), options, read
    )


def _check_options(options: Options, servers: list[Server | None]) -> None:
    if options.max_cost is not None and not any(servers):
        raise JobError("--max-cost caps what a server bills, and this job has none")
    if options.salt and not any(servers):
        raise JobError("salt keeps a server's cache out of a measurement, and this job has none")
    for name in _OF_THE_ENGINE if all(servers) else ():
        if getattr(options, name) != Options.model_fields[name].default:
            raise JobError(f"--{name.replace('_', '-')} is for a model that runs here, and this job's runs on a server")


def _check_for_server(job: Job, options: Options) -> None:
    given = {f"'{key}'": getattr(job, key) for key in (*_OF_THE_JOBS_MODEL, "template_date")} | {"--raw": options.raw}
    given["the semantic cache's 'verifier: model'"] = job.semantic_cache and job.semantic_cache.verifier == OWN_MODEL
    for name in filter(given.get, given):
        raise JobError(f"{name} cannot be used with a server. Leave it out, or pass --server local.")


def _check_task(job: Job, task: TemplatedTask, backend: Backend) -> None:
    model = backend.model
    if refusal := model.refusal(task.own_decoding, _PROBE):
        raise JobError(f"task '{task.name}': the model {model.name} {refusal}")
    must_fit = job.fitting(task.name).long_documents != "error" or job.long_conversations != "error"
    if must_fit and model.reads_messages and not (model.window or job.max_context):
        raise JobError(
            f"task '{task.name}' cuts long texts to the window, but the server's is unknown: set max_context"
        )
