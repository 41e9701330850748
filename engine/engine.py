"""The engine: submit requests, step, collect completions."""

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Backend
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.decoding.sampler import read_logits
from prefixflow.engine.decoding.settings import GREEDY, Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.errors import EngineError, RequestError
from prefixflow.engine.kv import make_pool, slot_bytes
from prefixflow.engine.memory import default_kv_bytes, is_out_of_memory
from prefixflow.engine.models.config import context_window, end_tokens, rotary_switch
from prefixflow.engine.models.loading import choose_device, choose_dtype, load_model
from prefixflow.engine.models.model import Model
from prefixflow.engine.models.plain import PlainRunner
from prefixflow.engine.models.probe import Probe
from prefixflow.engine.models.stock import StockModel
from prefixflow.engine.request import Completion, Request
from prefixflow.engine.scheduler import Scheduler
from prefixflow.engine.tree import tree_order

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_STEP_READS = {"cpu": 256, "cuda": 1024}


class Engine:
    """Runs a decoder model over many prompts, computing each shared prefix once.

    Args:
        model: A hub name, a folder, or a loaded transformers model, which keeps its device and dtype.
        revision: The hub revision to load.
        device: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one.
        dtype: `float32`, `bfloat16` or `float16`. By default float32 on a CPU and bfloat16 on a GPU.
        kv_memory: The size of the KV pool in bytes. By default it is sized from free memory.
        share: False reuses nothing, with the same batching.
        step_tokens: The most tokens in one forward pass.
    """

    @torch.inference_mode()
    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        *,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        kv_memory: int | None = None,
        share: bool = True,
        step_tokens: int | None = None,
    ) -> None:
        if isinstance(model, str | Path):
            place = choose_device(device)
            model = load_model(model, revision, place, choose_dtype(dtype, place))
        model.eval()
        self.end_tokens = end_tokens(model)
        self.discarded_tokens = 0
        """Tokens of steps that had to be run again."""
        self._window = context_window(model.config)
        self._vocabulary: int = model.config.get_text_config().vocab_size
        # Spans of different engines meet in one run's records, so each engine counts from its own random start.
        self._spans = itertools.count(secrets.randbits(62))
        self._refused: list[Completion] = []
        self._plain = PlainRunner(model)
        self._plain_queue: deque[Request] = deque()
        self._rotary_switch = rotary_switch(model.config)
        self._warned_of_switch = False

        self._backend: Backend = PortableAttention
        self._model = _tree_model(model, self._backend)
        self.attention = "portable" if self._model else "transformers"
        """The attention back end that runs."""
        shapes = self._model.kv_shapes if self._model else []
        self._slot_bytes = max(1, slot_bytes(shapes, model.dtype))
        capacity = (default_kv_bytes(model.device) if kv_memory is None else kv_memory) // self._slot_bytes
        try:
            self._pool = make_pool(shapes, capacity, model.dtype, model.device)
        except RuntimeError as error:
            raise EngineError(f"no room for a KV pool of {self._size(capacity)}: lower --kv-memory") from error
        self._scheduler = Scheduler(
            capacity,
            self._spans,
            share=share,
            max_tokens=step_tokens or _STEP_TOKENS[model.device.type],
            max_reads=_STEP_READS[model.device.type],
        )

    @property
    def waiting(self) -> int:
        """Requests that have not started."""
        return len(self._scheduler.waiting) + len(self._plain_queue)

    @property
    def busy(self) -> bool:
        """Whether `step` has completions still to give."""
        return bool(self.waiting or self._scheduler.running or self._refused)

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
        for request in sorted(requests, key=lambda request: tree_order(request.prompt)):
            try:
                self._queue_for(request).append(request)
            except RequestError as error:
                self._refused.append(Completion(request.id, error=error))

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Run one forward pass, and return the requests that ended."""
        ended, self._refused = self._refused, []
        if self._model and (self._scheduler.running or self._scheduler.waiting):
            ended += self._step_tree(self._model)
        elif self._plain_queue:
            ended.append(self._run_plain(self._plain_queue.popleft()))
        return ended

    def _step_tree(self, model: Model) -> list[Completion]:
        batch = self._scheduler.schedule()
        try:
            logits = model.forward(batch.step, self._pool, self._backend(batch.step))
            readings = read_logits(logits, batch.reads) if batch.reads else []
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._shrink(len(batch.step.tokens))
            return []
        return self._scheduler.commit(batch, readings)

    def _shrink(self, tokens: int) -> None:
        if tokens == 1:
            raise EngineError("out of memory on a step of one token: lower --kv-memory or use a smaller model")
        self.discarded_tokens += tokens
        self._scheduler.max_tokens = tokens // 2
        logger.warning("Out of memory on a step of %d tokens. Going on with steps of %d.", tokens, tokens // 2)

    def _run_plain(self, request: Request) -> Completion:
        try:
            return self._plain.run(request, next(self._spans))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"out of memory on a prompt of {len(request.prompt):,} tokens"
            return Completion(request.id, error=RequestError("out_of_memory", message))

    def _queue_for(self, request: Request) -> deque[Request]:
        """The queue that can run a request. Raises `RequestError` if neither can."""
        prompt, decoder = request.prompt, request.decoder
        length = len(prompt) + decoder.max_tokens
        if len(prompt) == 0:
            raise RequestError("empty_prompt", "the prompt has no tokens")
        if prompt.min() < 0 or prompt.max() >= self._vocabulary:
            raise RequestError("invalid_token", f"the prompt has a token outside the model's {self._vocabulary:,}")
        if self._window and length > self._window:
            raise RequestError("too_long", f"prompt and answer take {length:,} tokens; the window is {self._window:,}")
        if self._model is None:
            return self._plain_queue
        if self._rotary_switch and length > self._rotary_switch:
            if not self._warned_of_switch:
                self._warned_of_switch = True
                logger.warning(
                    "Past %d tokens this model's rotary scaling depends on the length, so longer requests run "
                    "one at a time through transformers and share nothing.",
                    self._rotary_switch,
                )
            return self._plain_queue
        needed, capacity = len(prompt) + decoder.room, self._scheduler.tree.slots.capacity
        if needed > capacity:
            raise RequestError(
                "kv_memory",
                f"the request needs KV memory for {needed:,} tokens ({self._size(needed)}), "
                f"but the pool holds {capacity:,}: raise --kv-memory",
            )
        return self._scheduler.waiting

    def _size(self, slots: int) -> str:
        return f"{slots * self._slot_bytes / 1e6:,.1f} MB"


def _tree_model(model: PreTrainedModel, backend: Backend) -> Model | None:
    """The model made ready to run on the tree. None, after a warning, if it would not run right there."""
    try:
        stock = StockModel(model)
        if Probe(model).passes(stock, backend):
            return stock
        reason = "its logits on a shared prefix differ from its own"
    except Exception as error:  # An unknown architecture can fail in any way, and transformers may still run it.
        reason = str(error)
    logger.warning(
        "%s cannot share prefixes: %s. Requests run one at a time through transformers.", type(model).__name__, reason
    )
    return None
