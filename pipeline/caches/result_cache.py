"""The layers that can answer a request without the model, from the safest to the riskiest."""

from collections.abc import Mapping, Sequence

from prefixflow.pipeline.caches.database import Database, PrefixSettings
from prefixflow.pipeline.caches.keys import Keys
from prefixflow.pipeline.caches.results import ResultStore
from prefixflow.pipeline.caches.semantic.subjects import check_packages
from prefixflow.pipeline.caches.upkeep import drop_expired, make_room
from prefixflow.pipeline.identity import kv_scope
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.planning.requests import fixed_openings
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.run.checked_job import Workload


class Cascade:
    def __init__(self, workload: Workload, run_id: str = "") -> None:
        """Without a run it only looks for exact answers: it starts no cache, and loads no model."""
        self._workload, self._run_id = workload, run_id
        self._settings = workload.cache_settings
        self._database = Database(self._settings.folder, create=bool(run_id))
        self._results = ResultStore(self._database, self._settings, workload.model.name)
        self._keys = Keys(workload, self._database)
        self._semantic = None
        if run_id and (settings := workload.job.semantic_cache):
            check_packages()
            from prefixflow.pipeline.caches.semantic.layer import SemanticLayer

            self._semantic = SemanticLayer(workload, self._keys.model, settings, self._database, self._results)

    @property
    def for_workers(self) -> PrefixSettings | None:
        """Where they keep prefixes. None if the cache has proved unusable, which has been said once."""
        openings = {tokens.tobytes(): tokens for tokens in fixed_openings(self._workload).values()}
        model = self._keys.model
        settings = PrefixSettings(self._settings, model.name, kv_scope(model), list(openings.values()))
        return self._database.read(lambda _: settings)

    def sources(self, round_index: int) -> list[Source]:
        """The planner itself finds the duplicates among what these leave, by the keys that they get here."""
        return [self._exact, self._semantic.source(round_index)] if self._semantic else [self._exact]

    def remember(self, entries: Sequence[Entry]) -> None:
        """Store what the model has just answered."""
        privacy = self._workload.privacy
        good = [e for e in entries if e.key and not e.error_code and not privacy.withholds(e)]
        self._results.add(good, self._run_id)
        self._results.flush()
        make_room(self._database, self._settings.size)

    def finish(self) -> None:
        if self._semantic:
            self._semantic.finish()
        self._results.flush()
        if self._settings.ttl:
            drop_expired(self._database)
        make_room(self._database, self._settings.size)

    def close(self) -> None:
        self._database.close()

    def _exact(self, requests: list[Planned], drafts: Mapping[int, Draft]) -> list[Entry]:
        self._identify(requests, drafts)
        stored, entries = self._results.find([request.key for request in requests]), []
        for request in requests:
            if answer := next((each for each in stored.get(request.key, ()) if each.fits(request)), None):
                self._results.use(answer)
                entries.append(answer.entry_for(request, "exact"))
        if self._semantic:
            answered = {entry.order for entry in entries}
            self._semantic.enrol([request for request in requests if request.order in answered], drafts)
        return entries

    def _identify(self, requests: list[Planned], drafts: Mapping[int, Draft]) -> None:
        for request in requests:
            request.key = self._keys.of(request, drafts[request.order])
