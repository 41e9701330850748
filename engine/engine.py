"""The engine: submit requests, step, collect completions."""

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from prefixflow.engine.decoding.native import checked_native_picker
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.decoding.settings import GREEDY, Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.errors import EngineError, OutgrownError, RequestError
from prefixflow.engine.loop import StepLoop, TokenCounts
from prefixflow.engine.memory import is_out_of_memory
from prefixflow.engine.models.config import context_window, end_tokens, rotary_switch
from prefixflow.engine.models.loading import check_attention, choose_device, load_model
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.plain import PlainRunner
from prefixflow.engine.prefixes import PrefixMover, PrefixStore
from prefixflow.engine.request import Completion, Request
from prefixflow.engine.runners.startup import Startup, on_device
from prefixflow.engine.running import FIRST_ROOM
from prefixflow.engine.scheduler import Scheduler
from prefixflow.engine.tree import branch_points, shareable_length, tree_order

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 8192, "mps": 2048}
_STEP_READS = {"cpu": 256, "cuda": 1024, "mps": 256}
_AHEAD_DEVICES = {"cuda"}
"""A CPU has nothing to overlap with the host's work, so running ahead would only waste tokens."""


class Engine:
    """Runs a decoder model over many prompts, computing each shared prefix once.

    Args:
        model: A hub name, a folder, or a loaded transformers model, which keeps its device and dtype.
        revision: The hub revision to load.
        adapter: A LoRA adapter: a folder, `owner/name` or `owner/name@revision`.
        model_options: For transformers: keys of the model's config, `quantization_config`, `trust_remote_code`.
        device: `cpu`, `cuda`, `cuda:N` or `mps` (untried). By default a CUDA device if there is one.
        dtype: `float32`, `bfloat16` or `float16`. By default float32 on a CPU and bfloat16 on a GPU.
        kv_memory: The size of the KV pool in bytes. By default it is sized from free memory.
        share: False reuses nothing, with the same batching.
        attention: `portable`, `native` (CPU), `triton` (GPU), or `auto` for the fastest that works at start-up.
        fuse: False runs the stock transformers model as it is, neither fused nor with packed products.
        step_tokens: The most tokens in one forward pass.
        prefixes: A store from which prefixes are loaded, and to which each request's `keep` is offered.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        *,
        revision: str | None = None,
        adapter: str | Path | None = None,
        model_options: Mapping[str, Any] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        kv_memory: int | None = None,
        share: bool = True,
        attention: str = "auto",
        fuse: bool = True,
        step_tokens: int | None = None,
        prefixes: PrefixStore | None = None,
    ) -> None:
        self._device = choose_device(device) if isinstance(model, str | Path) else model.device
        check_attention(attention, self._device)
        if not isinstance(kv_memory, int | None):
            raise EngineError(f"kv_memory is a whole number of bytes, not {kv_memory!r}")
        if isinstance(model, str | Path):
            model = load_model(model, revision, self._device, dtype, adapter, ModelOptions(model_options))
        elif adapter or model_options:
            raise EngineError("adapter and model_options need the model's name or folder, not a loaded model")
        model.eval()
        self.end_tokens = end_tokens(model)
        self._counts = TokenCounts()
        self._window = context_window(model.config)
        self._vocabulary: int = model.config.get_text_config().vocab_size
        # Spans of different engines meet in one run's records, so each engine counts from its own random start.
        self._spans = itertools.count(secrets.randbits(62))
        self._refused: list[Completion] = []
        self._plain_queue: deque[Request] = deque()
        self._rotary_switch = rotary_switch(model.config)
        self._warned_of_switch = False
        self._may_switch: dict[int, Request] = {}
        """Requests on the tree whose answer, if it gets long enough, has to start again through transformers."""
        self._switched: dict[int, Completion] = {}

        kind = self._device.type
        with on_device(self._device):
            self._setup = setup = Startup(model, attention).set_up(
                fuse, kv_memory, step_tokens or _STEP_TOKENS[kind], _STEP_READS[kind]
            )
        self.attention = setup.attention if setup else "transformers"
        """The attention back end that runs."""
        self.forward = setup.forward if setup else "stock"
        """`stock`, `fused`, or `graphs`, which is either of them, captured."""
        # Only kept if it can be needed, since the fused forward may have its own copy of the weights.
        self._plain = PlainRunner(model) if setup is None or self._rotary_switch else None
        if self._plain and setup is None:
            self._plain.check()
        capacity, max_tokens = (setup.capacity, setup.max_tokens) if setup else (0, 1)
        most_states = setup.most_states if setup else None
        # A step that runs ahead may turn out to be wrong, and a state could not take it back.
        depth = 2 if (kind in _AHEAD_DEVICES or self.attention == "triton") and most_states is None else 1
        self._scheduler = Scheduler(
            capacity, self._spans, share=share, max_tokens=max_tokens, max_reads=_STEP_READS[kind], depth=depth
        )
        self._scheduler.admission.longest = self._rotary_switch
        self._scheduler.admission.most_states = most_states
        self._share = share
        self.use_prefixes(prefixes)
        sampler = Sampler(checked_native_picker()) if self.attention == "native" else Sampler()
        self._loop = StepLoop(self._scheduler, setup.runner, sampler, self._counts) if setup else None

    @property
    def forward_tokens(self) -> int:
        """Tokens run through the model so far, also for requests that have not ended."""
        return self._counts.forward

    @property
    def decode_tokens(self) -> int:
        """Of those, the ones that came after a prompt."""
        return self._counts.decode

    @property
    def discarded_tokens(self) -> int:
        """Tokens of steps that had to be run again."""
        return self._counts.discarded

    @property
    def graph_steps(self) -> int:
        """Steps that ran as a graph."""
        return self._setup.graphs.steps if self._setup and self._setup.graphs else 0

    @property
    def eager_steps(self) -> int:
        """Steps on the tree that ran launch by launch: those that missed every graph, or all where there is none."""
        return self._setup.eager.steps if self._setup else 0

    @property
    def waiting(self) -> int:
        """Requests that have not started."""
        return len(self._scheduler.waiting) + len(self._plain_queue)

    @property
    def busy(self) -> bool:
        """Whether `step` has completions still to give."""
        return bool(self.waiting or self._scheduler.running or self._refused)

    @property
    def is_stalled(self) -> bool:
        """Whether held KV has to be released before anything more can run."""
        return self._scheduler.is_stalled and not self._plain_queue

    def use_prefixes(self, prefixes: PrefixStore | None) -> None:
        """In place of the store that it has."""
        admission = self._scheduler.admission
        admission.prefixes = None
        if prefixes and self._share and admission.most_states is not None:
            logger.warning("A model with recurrent layers shares prefixes within a run, but stores none for the next.")
        elif prefixes and self._share and self._setup:
            admission.prefixes = PrefixMover(self._setup.pool, prefixes)

    def request(self, id: int, prompt: Sequence[int], sampling: Sampling = GREEDY) -> Request:
        """A request for free text that ends at any of the model's end tokens."""
        return Request(id, np.asarray(prompt, np.int32), TextDecoder(sampling, self.end_tokens))

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling | Sequence[Sampling] = GREEDY
    ) -> list[Completion]:
        """Answer all prompts, with one setting for all or one for each. Completions come in the prompts' order."""
        if self.busy:
            raise EngineError("generate needs an idle engine: step until the submitted requests have ended")
        settings = [sampling] * len(prompts) if isinstance(sampling, Sampling) else sampling
        self.submit(self.request(id, *pair) for id, pair in enumerate(zip(prompts, settings, strict=True)))
        completions: list[Completion] = []
        while self.busy:
            completions += self.step()
        return sorted(completions, key=lambda completion: completion.id)

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue requests, in the order of their tree, behind those already submitted."""
        self._scheduler.waiting += self._for_tree(requests)

    def follow(self, requests: Iterable[Request], released: Iterable[int]) -> None:
        """Queue requests ahead of all others, with the KV that they share kept, and end the hold of these ids."""
        self._scheduler.admission.follow(self._for_tree(requests), released)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Run one forward pass, and return the requests that ended."""
        ended, self._refused = self._refused, []
        with on_device(self._device):
            if self._loop and (self._scheduler.running or self._scheduler.waiting):
                ended += filter(None, map(self._settle, self._loop.step()))
            elif self._plain and self._plain_queue:
                done = self._run_plain(self._plain, self._plain_queue.popleft())
                ended.append(_after(first, done) if (first := self._switched.pop(done.id, None)) else done)
        return ended

    def _settle(self, completion: Completion) -> Completion | None:
        """What the scheduler ended, unless it is to run again."""
        request = self._may_switch.pop(completion.id, None)
        if not isinstance(completion.error, OutgrownError):
            return completion
        if request and completion.error.needed > (self._rotary_switch or 0):
            self._warn_of_switch()
            self._plain_queue.append(request)
            self._switched[request.id] = completion
            return None
        return replace(completion, error=self._kv_error(completion.error.needed))

    def _run_plain(self, plain: PlainRunner, request: Request) -> Completion:
        try:
            completion = plain.run(request, next(self._spans))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"out of memory on a prompt of {len(request.prompt):,} tokens"
            return Completion(request.id, error=RequestError("out_of_memory", message))
        tokens = completion.computed_tokens + completion.decode_tokens
        self._counts.decode += tokens if request.id in self._switched else completion.decode_tokens
        self._counts.forward += tokens
        return completion

    def _for_tree(self, requests: Iterable[Request]) -> list[Request]:
        """Those that the scheduler can take, in order. The others are refused, or queued to run one at a time."""
        taken: list[Request] = []
        for request in sorted(requests, key=lambda request: tree_order(request.prompt, request.fence)):
            try:
                (taken if self._can_share(request) else self._plain_queue).append(request)
            except RequestError as error:
                self._refused.append(Completion(request.id, error=error))
        return taken if self._scheduler.admission.most_states is None else _with_branch_points(taken)

    def _can_share(self, request: Request) -> bool:
        """Raises `RequestError` if it cannot run at all."""
        prompt, decoder = request.prompt, request.decoder
        length = len(prompt) + decoder.max_tokens
        if len(prompt) == 0:
            raise RequestError("empty_prompt", "the prompt has no tokens")
        if prompt.min() < 0 or prompt.max() >= self._vocabulary:
            raise RequestError("invalid_token", f"the prompt has a token outside the model's {self._vocabulary:,}")
        if self._window and length > self._window:
            raise RequestError("too_long", f"prompt and answer take {length:,} tokens; the window is {self._window:,}")
        if self._setup is None:
            return False
        if self._rotary_switch and len(prompt) + min(decoder.max_tokens, FIRST_ROOM) > self._rotary_switch:
            self._warn_of_switch()
            return False
        if (needed := len(prompt) + min(decoder.room, FIRST_ROOM)) > self._setup.capacity:
            raise self._kv_error(needed)
        if self._rotary_switch and length > self._rotary_switch:
            self._may_switch[request.id] = request
        return True

    def _warn_of_switch(self) -> None:
        if not self._warned_of_switch:
            self._warned_of_switch = True
            logger.warning(
                "Past %d tokens this model's rotary scaling depends on the length, so longer requests run "
                "one at a time through transformers and share nothing.",
                self._rotary_switch,
            )

    def _kv_error(self, needed: int) -> RequestError:
        assert self._setup is not None
        return RequestError(
            "kv_memory",
            f"the request needs KV memory for {needed:,} tokens ({needed * self._setup.slot_bytes / 1e6:,.1f} MB), "
            f"but the pool holds {self._setup.capacity:,}: raise --kv-memory",
        )


def _with_branch_points(requests: list[Request]) -> list[Request]:
    """They are in tree order. A prompt's last token always runs, for its logits."""
    shared = [shareable_length(a.prompt, a.fence, b.prompt[:-1], b.fence) for a, b in itertools.pairwise(requests)]
    return [
        replace(request, branch_points=sorted({*own, *(p for p in request.branch_points if p <= len(request.prompt))}))
        for request, own in zip(requests, branch_points([0, *shared]), strict=False)
    ]


def _after(first: Completion, second: Completion) -> Completion:
    """The answer of a request's second run, with the work of both. Others may have used the first one's span."""
    again = first.decode_tokens + second.computed_tokens + second.decode_tokens
    shares = {name: getattr(first, name) for name in ("computed_tokens", "cached_tokens", "span", "uses")}
    return replace(second, decode_tokens=again, **shares)
