"""The semantic cache as a run's planning sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from prefixflow.pipeline.caches.results import ResultStore, StoredAnswer
from prefixflow.pipeline.caches.semantic.embedder import Cells, Embedder, Vectors
from prefixflow.pipeline.caches.semantic.index import VectorIndex
from prefixflow.pipeline.caches.semantic.matcher import Matcher, Neighbor, Query, candidate
from prefixflow.pipeline.caches.semantic.store import Embedded, NeighborStore
from prefixflow.pipeline.caches.semantic.subjects import Subject, Subjects
from prefixflow.pipeline.caches.semantic.verifiers import Verifier
from prefixflow.pipeline.job.semantic import SemanticSettings
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.records import Answer, Request


@dataclass
class SemanticLayer:
    _settings: SemanticSettings
    _subjects: Subjects
    _verifier: Verifier
    _store: NeighborStore
    _results: ResultStore

    def source(self, round_index: int) -> Source:
        """In the first round, a request waits for a row like it that is about to be answered."""
        return partial(self._settle, {}, _Leaders(self._settings) if round_index == 0 else None)

    def enrol(self, requests: Sequence[Request], drafts: Mapping[int, Draft]) -> None:
        """These have exact answers, which may be from before the job had a semantic cache."""
        self._store.add(self._embed(self._store.missing(list(self._subjects.among(requests, drafts)))))

    def finish(self) -> None:
        self._store.drop_unanswered()

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(Embedder(self._settings.embedder), self._verifier)

    def _settle(
        self,
        indexes: dict[str, VectorIndex],
        leaders: "_Leaders | None",
        requests: list[Request],
        drafts: Mapping[int, Draft],
    ) -> list[Answer]:
        embedded = self._embed(list(self._subjects.among(requests, drafts)))
        if not embedded:
            return []
        queries, stored = self._look_up(embedded, indexes)
        matches = self._matcher.matches(queries, self._settings)
        answers, misses = [], []
        for (subject, vector), match in zip(embedded, matches, strict=True):
            request = subject.request
            if match:
                self._results.use(answer := stored[request.order, match.number])
                answers.append(answer.answer_for(request, "semantic", match.similarity))
            elif leaders and leaders.should_wait(subject, vector):
                answers.append(Answer(*request.origin(), is_waiting=True))
            else:
                misses.append((subject, vector))
        self._store.use([match.number for match in matches if match])
        self._store.add(misses)
        return answers

    def _embed(self, subjects: Sequence[Subject]) -> list[Embedded]:
        readable = [subject for subject in subjects if self._matcher.embedder.fits(subject.cells)]
        vectors = self._matcher.embedder.embed([subject.cells for subject in readable]) if readable else []
        return list(zip(readable, vectors, strict=True))

    def _look_up(
        self, embedded: Sequence[Embedded], indexes: dict[str, VectorIndex]
    ) -> tuple[list[Query], dict[tuple[int, int], StoredAnswer]]:
        """A query for each subject, and the answers by the request's order and the neighbour's number."""
        nearest = []
        for subject, vector in embedded:
            if subject.scope not in indexes:
                indexes[subject.scope] = self._store.index(subject.scope, vector.shape)
            nearest.append(indexes[subject.scope].nearest(vector, self._settings.neighbors))
        rows = self._store.rows({number for found in nearest for number, _ in found})
        stored = self._results.find([row.key for row in rows.values()])
        queries, answers = [], {}
        for ((request, _, cells, has_labels), _), found in zip(embedded, nearest, strict=True):
            neighbors = []
            for number, similarity in found:
                known = stored.get(rows[number].key, ()) if number in rows else ()
                if answer := next((each for each in known if each.fits(request)), None):
                    answers[request.order, number] = answer
                    label = answer.text if has_labels else None
                    neighbors.append(Neighbor(number, similarity, rows[number].cells, label))
            queries.append(Query(cells, neighbors))
        return queries, answers


class _Leaders:
    """The rows that the model is about to answer."""

    def __init__(self, settings: SemanticSettings) -> None:
        self._settings = settings
        self._indexes: dict[str, VectorIndex] = {}
        self._cells: list[Cells] = []
        self._keys: set[bytes | None] = set()

    def should_wait(self, subject: Subject, vector: Vectors) -> bool:
        """One that should not becomes a leader itself. A leader's duplicates are answered with it anyway."""
        if subject.request.key in self._keys:
            return False
        if subject.scope not in self._indexes:
            self._indexes[subject.scope] = VectorIndex(vector.shape)
        index = self._indexes[subject.scope]
        found = index.nearest(vector, self._settings.neighbors)
        neighbors = [Neighbor(number, similarity, self._cells[number]) for number, similarity in found]
        if candidate(Query(subject.cells, neighbors), self._settings):
            return True
        index.add([len(self._cells)], [vector])
        self._cells.append(subject.cells)
        self._keys.add(subject.request.key)
        return False
