"""The layers that can answer a request without the model, from the safest to the riskiest."""

from collections.abc import Mapping, Sequence

from prefixflow.pipeline.caches.aliases import as_cached
from prefixflow.pipeline.caches.database import CacheSettings, Database, PrefixSettings
from prefixflow.pipeline.caches.keys import Keys
from prefixflow.pipeline.caches.results import ResultStore
from prefixflow.pipeline.caches.semantic.own_model import AnswerAlone, choose_verifier
from prefixflow.pipeline.caches.semantic.subjects import Subjects, check_packages
from prefixflow.pipeline.caches.upkeep import drop_expired, make_room
from prefixflow.pipeline.identity import kv_scope
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.records import Answer, Request, unpacked


class ResultCache:
    def __init__(
        self, job: Job, builder: RequestBuilder, settings: CacheSettings, answer_alone: AnswerAlone | None = None
    ) -> None:
        """For one model. Without its back end it only looks for exact answers, and starts no cache or model."""
        self._builder, self._settings = builder, settings
        self._database = Database(settings.folder, create=bool(answer_alone))
        self._model = model = as_cached(builder.model, self._database)
        self._results, self._keys = ResultStore(self._database, settings, model.name), Keys(model, job)
        self._semantic = None
        if answer_alone and (semantic := job.semantic_cache):
            check_packages()
            from prefixflow.pipeline.caches.semantic.layer import SemanticLayer
            from prefixflow.pipeline.caches.semantic.store import NeighborStore

            self._semantic = SemanticLayer(
                semantic,
                Subjects(builder.drafter.tasks, model, semantic.embedder, job.cache_ignore),
                choose_verifier(semantic.verifier, builder, answer_alone),
                NeighborStore(self._database, settings, model.name),
                self._results,
            )

    @property
    def prefix_settings(self) -> PrefixSettings | None:
        """Where workers keep prefixes. None if the cache has proved unusable, which has been said once."""
        openings = list(map(unpacked, dict.fromkeys(self._builder.encoder.openings.values())))
        settings = PrefixSettings(self._settings, self._model.name, kv_scope(self._model), openings)
        return self._database.read(lambda _: settings)

    def sources(self, round_index: int) -> list[Source]:
        """The planner itself finds the duplicates among what these leave, by the keys that they get here."""
        return [self._exact, self._semantic.source(round_index)] if self._semantic else [self._exact]

    def remember(self, answers: Sequence[Answer], run_id: str) -> None:
        """Store what the model has just answered."""
        privacy = self._builder.drafter.privacy
        good = [each for each in answers if each.key and not each.error_code and not privacy.withholds(each)]
        # Without its length, nothing says which limits an answer fits.
        self._results.add([each for each in good if each.counted_by != "nobody"], run_id)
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

    def _exact(self, requests: list[Request], drafts: Mapping[int, Draft]) -> list[Answer]:
        for request, key in zip(requests, self._keys.of_many(requests, drafts), strict=True):
            request.key = key
        stored, answers = self._results.find(request.key for request in requests), []
        for request in requests if stored else ():
            if hit := next((each for each in stored.get(request.key, ()) if each.fits(request)), None):
                self._results.use(hit)
                answers.append(hit.answer_for(request, "exact"))
        if self._semantic:
            answered = {answer.order for answer in answers}
            self._semantic.enrol([request for request in requests if request.order in answered], drafts)
        return answers
