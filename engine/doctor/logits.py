"""The engine's log-probabilities against transformers' own."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.decoding.decoder import Answer, Decoding, Feed, Read
from prefixflow.engine.doctor.findings import Finding, Status, Subject, judged
from prefixflow.engine.doctor.models import answer_all, load, path_finding, pool_bytes, shared_prompts
from prefixflow.engine.engine import Engine
from prefixflow.engine.measure.llamas import Llama
from prefixflow.engine.models.config import context_window
from prefixflow.engine.models.fused import can_fuse
from prefixflow.engine.models.split import can_split
from prefixflow.engine.runners.probe import TOLERANCE, InFloat32
from prefixflow.engine.tree import Tokens

_SMALL = Llama("small", 2, 512, 1024, heads=4, kv_heads=2, vocabulary=4096)
_STEPS, _SCORED, _COMPARED_ROWS = 3, 1024, 4
_TIMES_OWN_ROUNDING = 2.5

Tree = tuple[int, int, int]
"""The tokens of a prefix, the rows below it, and each row's own tokens."""


@dataclass
class _Recorder:
    """Goes on with given tokens, so that a near tie cannot part the engine from its reference."""

    tokens: Sequence[int]
    scored: Sequence[int]
    logprobs: list[Sequence[float]] = field(default_factory=list)
    max_tokens = room = _STEPS

    def decode(self, prompt: Tokens) -> Decoding:
        for fed in [[], *([token] for token in self.tokens)]:
            (reading,) = yield Feed(fed, [Read(scored=self.scored)])
            self.logprobs.append(reading.logprobs)
        return Answer([], "length")


def check_stock_forward(subject: Subject) -> Finding:
    """A model that has no fused forward runs as it does in a job, so on a CPU with packed products."""
    model = _model(subject)
    return _compare(model, [(150, 12, 9)], fuse=not can_fuse(model))


def check_fused_forward(subject: Subject) -> Finding:
    """On a card, the prefill is larger than any graph."""
    if not can_fuse(model := _model(subject)):
        return Finding(Status.SKIPPED, [f"{type(model).__name__} runs stock"])
    return _compare(model, [(700, 100, 30) if model.device.type == "cuda" else (150, 12, 9)], fuse=True)


def check_graphs(subject: Subject) -> Finding:
    """Small and large graphs, and then a small one again: all share their working memory."""
    if not (can_fuse(model := _model(subject)) or can_split(model)):
        return Finding(Status.SKIPPED, [f"{type(model).__name__} runs stock, without graphs"])
    found = _compare(model, [(40, 1, 3), (600, 7, 20), (300, 90, 5), (100, 600, 2), (30, 2, 4)], fuse=True)
    is_idle = found.status == Status.OK and not found.figures.get("graph_steps")
    return replace(found, status=Status.SLOWER) if is_idle else found


def _model(subject: Subject) -> PreTrainedModel:
    # With the usual small weights, attention is nearly uniform, and a lost token or a wrong position would not show.
    return load(subject, _SMALL, initializer_range=1.3 * _SMALL.width**-0.5)


@torch.no_grad()
def _compare(model: PreTrainedModel, trees: list[Tree], fuse: bool) -> Finding:
    """The tolerance follows from how far rounding alone moves transformers' own logits, on the same rows."""
    rng, vocabulary = random.Random(0), model.config.get_text_config().vocab_size
    scored = rng.sample(range(vocabulary), min(_SCORED, vocabulary))
    slots = sum(prefix + rows * (own + _STEPS) for prefix, rows, own in trees)
    engine = Engine(model, kv_memory=pool_bytes(model, slots, max(rows for _, rows, _ in trees)), fuse=fuse)
    errors, tolerance = {}, TOLERANCE[torch.float32]
    for prefix, rows, own in trees:
        prefix = min(prefix, (context_window(model.config) or sys.maxsize) - own - _STEPS)
        prompts = shared_prompts(rng, vocabulary, prefix, rows, own)
        recorders = [_Recorder(rng.sample(range(vocabulary), _STEPS - 1), scored) for _ in prompts]
        answer_all(engine, prompts, recorders)
        compared = rng.sample(range(rows), min(rows, _COMPARED_ROWS))
        texts = [[*prompts[row], *recorders[row].tokens] for row in compared]
        theirs = _own_logprobs(model, texts, scored)
        try:
            exact = _in_float32(model, texts, scored) if model.dtype != torch.float32 else theirs
            tolerance = max(tolerance, _TIMES_OWN_ROUNDING * _error(theirs, exact))
        except RuntimeError:  # Quantized layers and fused experts may take nothing but 16 bits.
            exact, tolerance = theirs, TOLERANCE[model.dtype]
        ours = torch.from_numpy(np.array([recorders[row].logprobs for row in compared]))
        errors[f"{rows} rows below {prefix} tokens"] = _error(ours, exact)
    right, path = judged(errors, tolerance, "against transformers"), path_finding(engine, model, fuse)
    status = path.status if right.status == Status.OK else right.status
    return replace(right, status=status, lines=right.lines + path.lines, figures=right.figures | path.figures)


def _own_logprobs(model: PreTrainedModel, texts: list[list[int]], scored: list[int]) -> Tensor:
    """[texts, steps, scored], each text alone and without a cache."""
    found = []
    for text in texts:
        tokens = torch.tensor([text], device=model.device)
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        found.append(logits[0, -_STEPS:].float().log_softmax(-1)[:, scored].cpu())
    return torch.stack(found)


def _in_float32(model: PreTrainedModel, texts: list[list[int]], scored: list[int]) -> Tensor:
    """Each weight is widened as it is used, since a card may have no room for the whole model in float32."""
    with InFloat32():
        return _own_logprobs(model, texts, scored)


def _error(logprobs: Tensor, exact: Tensor) -> float:
    """Relative to how much the tokens differ from each other."""
    return float((logprobs - exact).norm() / (exact - exact.mean(-1, keepdim=True)).norm())
