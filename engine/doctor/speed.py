"""The speed of a batch, as a share of the device's measured limit."""

import random
import time

import numpy as np
import torch

from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.doctor.models import answer_all, chosen, load, path_finding, pool_bytes, shared_prompts
from prefixflow.engine.engine import Engine
from prefixflow.engine.measure.arithmetic import count_flops, layer_weights, needed_work
from prefixflow.engine.measure.ceiling import measure_ceiling
from prefixflow.engine.measure.limits import Limits, measure_limits
from prefixflow.engine.measure.llamas import LLAMA_1B, LLAMA_8B, LLAMA_135M, Llama
from prefixflow.engine.memory import free_bytes
from prefixflow.engine.models.config import context_window

_SECONDS_AT_THE_LIMIT = 4
_PREFIX, _ROWS, _OWN, _NEW = 1000, 1024, 32, 16
"""The batch on a device that is fast enough. A slower one gets a shorter prefix and fewer rows."""
_FEWEST_ROWS = 8
_CARD_BYTES = {LLAMA_8B: 36 * 2**30, LLAMA_1B: 8 * 2**30}


def measure_speed(subject: Subject) -> Finding:
    device, dtype = chosen(subject)
    if device.type == "mps":
        return Finding(Status.SKIPPED, ["the limits of an Apple GPU are not measured"])
    limits, llama = _limits(device, dtype), _llama_for(device)
    model = load(subject, llama)
    tokens = int(_SECONDS_AT_THE_LIMIT * limits.flops_per_second / (2 * layer_weights(model)))
    prefix = min(_PREFIX, max(_OWN, tokens // 4), (context_window(model.config) or 2 * _PREFIX) - _OWN - _NEW)
    rows = min(_ROWS, max(_FEWEST_ROWS, (tokens - prefix) // (_OWN + _NEW)))
    memory = pool_bytes(model, prefix + rows * (_OWN + _NEW), rows)
    engine = Engine(model, kv_memory=min(memory, free_bytes(device) // 2))

    rng, vocabulary = random.Random(0), model.config.get_text_config().vocab_size
    # A card compiles kernels, and claims memory, as it first meets a batch of this size.
    warm_up = shared_prompts(rng, vocabulary, *((prefix, rows) if device.type == "cuda" else (1, 1)), _OWN)
    prompts = shared_prompts(rng, vocabulary, prefix, rows, _OWN)
    _, seconds = _timed(engine, warm_up), _timed(engine, prompts)

    if device.type == "cpu":  # Other programs may have slowed the first measurement, and a low limit would flatter.
        limits = Limits(*map(max, limits, _limits(device, dtype)))
    rate = count_flops(model, needed_work(prompts, [[0] * _NEW] * rows)) / seconds
    share, path = rate / limits.flops_per_second, path_finding(engine, model)
    name = subject.model or f"the {llama.name} Llama shape"
    lines = [
        f"{share:.0%} of the limit: {_rate(rate, 'FLOP')} of needed arithmetic, {rows / seconds:,.1f} rows a second",
        f"measured limits: {_rate(limits.flops_per_second, 'FLOP')}, {_rate(limits.bytes_per_second, 'B')}",
        f"{name}: {rows:,} rows of {_OWN} tokens below a prefix of {prefix:,}, {_NEW} new tokens each",
    ]
    figures: dict[str, str | float] = {"model": name, "rows": rows, "prefix_tokens": prefix, "seconds": seconds}
    figures |= {"share_of_limit": share, **{f"limit_{key}": value for key, value in limits._asdict().items()}}
    return Finding(path.status, lines + path.lines, figures | path.figures)


def _limits(device: torch.device, dtype: torch.dtype) -> Limits:
    limits = measure_limits(device, dtype)
    if device.type != "cpu":
        return limits
    return limits._replace(flops_per_second=max(limits.flops_per_second, measure_ceiling().flops_per_second))


def _llama_for(device: torch.device) -> Llama:
    free = free_bytes(device) if device.type == "cuda" else 0
    return next((llama for llama, needed in _CARD_BYTES.items() if free >= needed), LLAMA_135M)


def _timed(engine: Engine, prompts: list[list[int]]) -> float:
    """With no end tokens, so that every answer runs to its limit."""
    arrays = [np.array(prompt, np.int32) for prompt in prompts]
    decoders = [TextDecoder(Sampling(max_tokens=_NEW), ())] * len(prompts)
    start = time.perf_counter()
    answer_all(engine, arrays, decoders)
    return time.perf_counter() - start


def _rate(per_second: float, unit: str) -> str:
    return f"{per_second / 1e12:,.1f} T{unit}/s" if per_second >= 1e12 else f"{per_second / 1e9:,.0f} G{unit}/s"
