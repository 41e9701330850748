"""A cache from before format version 3 knows a model's folder by a digest of its listing, not of its contents.

Its keys cannot be made again, since no prompt is stored. So it goes on using that name for the contents that it first
meets under it, wherever they are copied to.
"""

from prefixflow.pipeline.caches.database import Database
from prefixflow.pipeline.models.model import Model

_ALIASES = "SELECT version, former FROM aliases"


def as_cached(model: Model, database: Database) -> Model:
    aliases = dict(database.select(_ALIASES)) if model.folders else {}
    if aliases and (unmet := [folder for folder in model.folders if folder.version not in aliases]):
        names = [str(name) for (name,) in database.select("SELECT model FROM results UNION SELECT model FROM prefixes")]
        rows = [(folder.version, folder.original_among(names).former_version) for folder in unmet]
        database.write_each("INSERT OR IGNORE INTO aliases VALUES (?, ?)", rows)
        aliases = dict(database.select(_ALIASES))
    return model.known_as(aliases)
