"""A cache from before format version 3 knows a model's folder by a digest of its listing, not of its contents.

Its keys cannot be made again, since no prompt is stored. So it goes on using that name for the contents that it first
meets under it, wherever they are copied to.
"""

import sqlite3

from prefixflow.pipeline.caches.database import Database
from prefixflow.pipeline.models.model import Model


def as_cached(model: Model, database: Database) -> Model:
    aliases = (database.read(_aliases) if model.folders else None) or {}
    if aliases and (unmet := [folder for folder in model.folders if folder.version not in aliases]):
        names = database.read(_model_names) or ()
        rows = [(folder.version, folder.original_among(names).former_version) for folder in unmet]
        database.write(lambda connection: connection.executemany("INSERT OR IGNORE INTO aliases VALUES (?, ?)", rows))
        aliases = database.read(_aliases) or {}
    return model.known_as(aliases)


def _aliases(connection: sqlite3.Connection) -> dict[str, str]:
    return dict(connection.execute("SELECT version, former FROM aliases"))


def _model_names(connection: sqlite3.Connection) -> list[str]:
    return [str(name) for (name,) in connection.execute("SELECT model FROM results UNION SELECT model FROM prefixes")]
