"""A request's key: a hash of everything that can change its answer, except `max_tokens`.

An answer that ended by itself is the same under any limit that it fits, so the limit is checked at lookup.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.identity import result_scope
from prefixflow.pipeline.job.caching import CachingSettings
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.front_coding import common_start
from prefixflow.pipeline.records import KEY_BYTES, Request
from prefixflow.pipeline.tasks.prompt import Prompt

_SPACES = re.compile(r"\s+")


class Keys:
    def __init__(self, model: Model, settings: CachingSettings) -> None:
        self._model, self._normalize, self._ignored = model, sorted(set(settings.normalize)), settings.cache_ignore
        self._opening = lru_cache(maxsize=1024)(self._hash_decoding)

    def of_many(self, requests: Sequence[Request], drafts: Mapping[int, Draft]) -> list[bytes]:
        """What all prompts begin with is hashed once."""
        if self._normalize or self._ignored or self._model.reads_messages or not requests:
            return [self.of(request, drafts[request.order]) for request in requests]
        start, keys = common_start([request.prompt for request in requests]), []

        @lru_cache(maxsize=1024)
        def begun(decoding: str, seed: int | None, tenant: str | None) -> "hashlib._Hash":
            digest = self._opening(decoding)[0].copy()
            digest.update(ascii((seed, tenant)).encode() + start)
            return digest

        for request in requests:
            seed = request.seed if self._opening(request.decoding)[1] else None
            digest = begun(request.decoding, seed, request.tenant).copy()
            digest.update(request.prompt[len(start) :])
            keys.append(digest.digest()[:KEY_BYTES])
        return keys

    def of(self, request: Request, draft: Draft) -> bytes:
        digest, is_sampled = self._opening(request.decoding)
        digest = digest.copy()
        digest.update(ascii((request.seed if is_sampled else None, request.tenant)).encode())
        if self._normalize or self._ignored:
            digest.update(self._loose_text(draft))
        else:  # Tokens that are only estimated have other numbers in every run.
            digest.update(request.conversation.encode() if request.conversation else request.prompt)
        return digest.digest()[:KEY_BYTES]

    def _hash_decoding(self, stored: str) -> tuple["hashlib._Hash", bool]:
        decoding = load_decoding(stored)
        opening = json.dumps([result_scope(self._model, decoding), self._normalize, bool(self._ignored), stored])
        return hashlib.sha256(opening.encode()), bool(decoding.temperature)

    def _loose_text(self, draft: Draft) -> bytes:
        assert isinstance(draft.prompt, Prompt)
        tokenizer, text = self._model.chat.tokenizer, draft.prompt.text
        if self._ignored:
            masks = draft.task.masks(draft.row, self._model.chat.date, self._ignored)
            for rendered, masked in sorted(masks, key=lambda mask: -len(mask[0])):
                # Where it stands twice, one may be in the document or a turn, which must count.
                if text.count(shown := tokenizer.escape(rendered)) == 1:
                    text = text.replace(shown, tokenizer.escape(masked))
        # Control tokens are set apart first, so that no text can be normalized into one.
        return json.dumps([self._normalized(piece) for piece in tokenizer.pieces(text)]).encode()

    def _normalized(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text) if "unicode" in self._normalize else text
        text = text.casefold() if "case" in self._normalize else text
        return _SPACES.sub(" ", text).strip() if "spacing" in self._normalize else text
