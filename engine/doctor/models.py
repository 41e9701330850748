"""The model that a check runs, and the path that the engine took for it."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from prefixflow.engine.decoding.decoder import Decoder
from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.engine import Engine
from prefixflow.engine.errors import EngineError
from prefixflow.engine.measure.llamas import Llama
from prefixflow.engine.models.fused import can_fuse
from prefixflow.engine.models.loading import choose_device, choose_dtype, load_model
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.split import can_split
from prefixflow.engine.models.weightless import find_footprint
from prefixflow.engine.request import Request
from prefixflow.engine.tree import Tokens

_KERNELS = {"cuda": "triton", "cpu": "native"}


def chosen(subject: Subject) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of a run with default options. A card becomes the current one, where Triton launches."""
    device = choose_device(subject.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, choose_dtype(None, device)


def load(subject: Subject, otherwise: Llama, **changes: Any) -> PreTrainedModel:
    device, dtype = chosen(subject)
    if subject.model:
        return load_model(subject.model, None, device, None)
    model = otherwise.build(device, dtype, **changes)
    for weight in model.parameters():  # As published weights are, which lets the CPU kernels keep them in 16 bits.
        weight.data.copy_(weight.data.bfloat16())
    return model


def pool_bytes(model: PreTrainedModel, slots: int, rows: int) -> int:
    """Enough for all rows to run at once, with some to spare. A tree has fewer branch points than rows."""
    footprint = find_footprint(model.config, ModelOptions(), model.device, model.dtype, None)
    return max(2**20, footprint.kv_memory(5 * slots // 4, states=2 * rows))


def shared_prompts(rng: random.Random, vocabulary: int, prefix: int, rows: int, own: int) -> list[list[int]]:
    """Random tokens: rows of `own` tokens below one prefix."""
    opening = rng.choices(range(vocabulary), k=prefix)
    return [opening + rng.choices(range(vocabulary), k=own) for _ in range(rows)]


def answer_all(engine: Engine, prompts: Sequence[Sequence[int] | Tokens], decoders: Sequence[Decoder]) -> None:
    engine.submit(Request(id, np.asarray(prompts[id], np.int32), decoder) for id, decoder in enumerate(decoders))
    while engine.busy:
        for completion in engine.step():
            if completion.error:
                raise EngineError(str(completion.error))


def path_finding(engine: Engine, model: PreTrainedModel, fuse: bool = True) -> Finding:
    """Whether the engine took the fastest path that there is for this model and device."""
    on_card = model.device.type == "cuda"
    forward = "fused" if fuse and can_fuse(model) else "stock"
    if on_card and (forward == "fused" or can_split(model)):
        forward = "graphs"
    ran, best = (engine.attention, engine.forward), (_KERNELS.get(model.device.type, "portable"), forward)
    dtype = str(model.dtype).removeprefix("torch.")
    line = "ran with {} attention, {} forward".format(*ran) + f", {dtype}"
    figures: dict[str, str | float] = {"attention": engine.attention, "forward": engine.forward, "dtype": dtype}
    if engine.forward == "graphs":
        line += f"; {engine.graph_steps} of {engine.graph_steps + engine.eager_steps} steps in a graph"
        figures |= {"graph_steps": engine.graph_steps, "eager_steps": engine.eager_steps}
    if ran == best:
        return Finding(Status.OK, [line], figures)
    return Finding(Status.SLOWER, [line + "; the usual is {} attention, {} forward".format(*best)], figures)
