"""What `cache stats`, `prune` and `clear` do. Here a fault in the cache is an error, and a missing one is not made."""

import sqlite3
from contextlib import closing
from typing import Any

from prefixflow.pipeline.caches import upkeep
from prefixflow.pipeline.caches.database import FILE_NAME, Database, cache_folder
from prefixflow.pipeline.caches.model_memos import forget_models
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.job.caching import duration_seconds
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.validation import user_path


def cache_stats(cache_dir: str | None) -> dict[str, Any]:
    if (database := _open(cache_dir)) is None:
        return {"folder": str(cache_folder(cache_dir)), "bytes": 0, "contents": []}
    with closing(database):
        size, contents = upkeep.size_of(database), upkeep.contents(database)
    return {"folder": str(database.folder), "bytes": size, "contents": contents}


def prune_cache(cache_dir: str | None, cache_size: str | None, unused_for: str | None) -> int:
    limit = Options.of(cache_size=cache_size).cache_size
    if unused_for and unused_for.strip()[-1:].isdigit():  # Meant as days and read as seconds, it would empty the cache.
        raise JobError(f"--unused-for: {unused_for} needs a unit, as in 30d, 12h or 90m")
    try:
        unused_seconds = duration_seconds(unused_for)
    except ValueError as error:
        raise JobError(f"--unused-for: {error}") from None
    if (database := _open(cache_dir)) is None:
        return 0
    with closing(database):
        return upkeep.drop_expired(database, unused_seconds) + upkeep.make_room(database, limit)


def clear_cache(cache_dir: str | None, tenant: str | None, model: str | None) -> int | None:
    """The number of entries removed, or None if the cache was damaged and has been removed whole."""
    if (tenant, model) == (None, None):
        forget_models(cache_folder(Options.of(cache_dir=cache_dir).cache_dir), keep=0)
    if (database := _open(cache_dir)) is None:
        return 0
    folder = model and str(user_path(model).resolve())
    condition = "(?1 IS NULL OR tenant = ?1) AND (?2 IS NULL OR model IN (?2, ?3))"
    try:
        with closing(database):
            return upkeep.remove(database, condition, [tenant, model, folder])
    except RunError as error:
        if type(error.__cause__) is not sqlite3.DatabaseError or (tenant, model) != (None, None):
            raise
    upkeep.destroy(database.folder)
    return None


def _open(cache_dir: str | None) -> Database | None:
    folder = cache_folder(Options.of(cache_dir=cache_dir).cache_dir)
    try:
        return Database(folder, strict=True) if (folder / FILE_NAME).exists() else None
    except OSError as error:
        raise RunError(f"The cache in {folder} cannot be read: {error.strerror}") from None
