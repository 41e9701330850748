"""The keys that say what to do with a document that does not fit. A job or a task may give them."""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from prefixflow.pipeline.validation import Settings

_STRATEGIES_OF = {
    **dict.fromkeys(("reduce", "map_prompt", "reduce_prompt", "note_tokens"), ("map_reduce",)),
    **dict.fromkeys(("chunk_tokens", "chunk_overlap"), ("map_reduce", "retrieve")),
    **dict.fromkeys(("retrieve_order", "embedder"), ("retrieve",)),
    "truncate_keep": ("truncate",),
}


class FittingSettings(Settings):
    long_documents: Literal["error", "truncate", "map_reduce", "retrieve"] = "error"
    chunk_tokens: PositiveInt | None = None
    """The largest chunk. By default as large as fits, or for `retrieve` 256."""
    chunk_overlap: NonNegativeInt = 0
    """Tokens that a chunk repeats of the one before, at most."""
    reduce: Literal["auto", "all", "best"] = "auto"
    """`all` combines every note. `best` answers from the one best passage. `auto` goes by what the task asks."""
    map_prompt: str | None = None
    """The template that follows each chunk. It may place the task's `prompt`."""
    reduce_prompt: str | None = None
    """The template that combines notes. It may place `notes` and the task's `prompt`."""
    note_tokens: PositiveInt | None = None
    """The longest note."""
    retrieve_order: Literal["ends", "document"] = "ends"
    embedder: str | None = None
    """A sentence-transformers model that ranks chunks in place of BM25, and finds `nearest_examples`."""
    truncate_keep: Literal["both", "head", "tail"] = "both"

    @property
    def combines_all(self) -> bool:
        """Whether every note is combined as it stands. Notes to a user's own prompts can mean anything."""
        return self.reduce == "all" or (self.reduce == "auto" and bool(self.map_prompt or self.reduce_prompt))

    def fitting_given(self) -> dict[str, Any]:
        return self.model_dump(include=set(FittingSettings.model_fields), exclude_unset=True)

    def idle_keys(self, strategies: Collection[str]) -> list[str]:
        """The keys given here that none of these choices of `long_documents` reads."""
        given = self.model_fields_set
        return [key for key, own in _STRATEGIES_OF.items() if key in given and set(own).isdisjoint(strategies)]
