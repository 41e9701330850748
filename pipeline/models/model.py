"""What planning, the caches and the results know of a model. Its back end fills it in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from prefixflow.engine.footprint import Footprint
from prefixflow.pipeline.models.folder import ModelFolder
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import Message


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    name: str
    version: str
    """Changes whenever the model does, as a hub commit or a hash of a folder's contents does."""
    chat: ChatFormat
    window: int | None = None
    tokens_per_second: float = 1000
    """A rough guess, good for sizing shards and nothing else."""
    workers: int = 1
    """Among so many the shards are divided."""
    reads_messages: bool = False
    """Its requests need their `conversation`."""
    refusal: Callable[[Any, Sequence[Message]], str | None] = lambda decoding, messages: None
    """What it cannot do of a request, if anything, as the end of a sentence."""
    counts_spans: bool = True
    """Its answers say whose tokens they used, and how many ran after the prompt."""
    in_table_order: bool = False
    """Its requests go as a plain client would send them, for a comparison."""
    is_priced: bool = False
    counted_by: str = "model"
    """What counts its tokens in a plan: `model`, `tokenizer`, `tiktoken` or `estimate`."""
    uses_branch_points: bool = False
    """It can share a prefix only where it is told beforehand that prompts part."""
    holds_kv: bool = False
    """It can keep a prompt's KV for the requests that wait for its answer."""
    footprint: Footprint | None = None
    """Whether it shares, and the memory that it takes. None if it runs out of sight."""
    device: str | None = None
    dtype: str | None = None
    adapter: str | None = None
    adapter_version: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Other settings that change its answers. They are stored, so they hold no secret."""
    added_end_tokens: frozenset[int] = frozenset()
    """Tokens that end an answer, though the model's own settings lack them. Answers depend on them; KV does not."""
    folders: tuple[ModelFolder, ...] = ()
    """Those of the model and its adapter that are on this machine, and so can be overwritten."""

    @property
    def lasting_name(self) -> str:
        """The same wherever its folder or its server is, and whatever the hub's latest commit."""
        name = self.version if any(folder.version == self.version for folder in self.folders) else self.name
        return f"{name} with {self.adapter_version}" if self.adapter else name

    def known_as(self, versions: Mapping[str, str]) -> Self:
        """With other names for the versions of its folders."""
        adapter = self.adapter_version and versions.get(self.adapter_version, self.adapter_version)
        return replace(self, version=versions.get(self.version, self.version), adapter_version=adapter)
