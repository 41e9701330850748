"""How a request's answer is made: from stored settings to the engine's decoder, and from its tokens back to text."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache, partial

from prefixflow.engine.decoding.decoder import Decoder
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.prompts.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 256
_PER_REQUEST = {"max_tokens", "seed"}


class Decoding(SamplingSettings):
    @cached_property
    def stored(self) -> str:
        return self.model_dump_json(exclude=_PER_REQUEST, exclude_none=True)


@lru_cache(maxsize=1024)
def _load(stored: str) -> Decoding:
    return Decoding.model_validate_json(stored)


class Decoders:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def decoder(self, stored: str, max_tokens: int, seed: int) -> Decoder:
        settings = _load(stored).given()
        stops = settings.pop("stop", None)
        sampling = Sampling(max_tokens=max_tokens, seed=seed, **settings)
        return TextDecoder(sampling, self._end_tokens, partial(self._has_stop, stops) if stops else None)

    def text(self, stored: str, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode([token for token in tokens if token not in self._end_tokens])
        starts = [text.find(stop) for stop in _load(stored).stop or () if stop in text]
        return text[: min(starts, default=None)]

    def _has_stop(self, stops: list[str], tokens: Sequence[int]) -> bool:
        # A token has at least one byte. The extra ones cover a space that decoding drops at the start.
        reach = max(len(stop.encode()) for stop in stops) + 2
        tail = self._tokenizer.decode(tokens[-reach:], control_tokens=True)
        return any(stop in tail for stop in stops)
