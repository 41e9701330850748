"""How near 16 bits come to float32, and what the start-up check's tolerances rest on.

    TRITON_INTERPRET=1 python -m benchmarks.numerics [--model NAME]

It runs on a card if there is one. Otherwise the kernels are interpreted, on fewer tokens, and the portable back end
runs the code that it would on a card.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from prefixflow.engine.attention import portable
from prefixflow.engine.attention.backend import Attend, Backend, Scoring
from prefixflow.engine.attention.tile_shapes import Kernel
from prefixflow.engine.kv import LayerKV
from prefixflow.engine.models.fused import FusedModel
from prefixflow.engine.models.loading import choose_device, load_model
from prefixflow.engine.runners import kernel_checks, probe
from prefixflow.engine.runners.eager import EagerRunner, Runner
from prefixflow.engine.runners.startup import Setup, Startup
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import Indices, Step, StepBuilder
from prefixflow.engine.tree import Node

TEXT = """The harbor office opens at six, and the first ferry leaves twenty minutes later. Passengers with bicycles
board from the north ramp, and dogs travel free if they are on a lead. In winter the last crossing is at half past
seven, but it is often cancelled when the wind comes from the west. Tickets can be changed until the evening before.
A lost ticket is not refunded, although the office will print another for a small fee. The island has one shop, two
hotels and a school with eleven pupils. Most visitors come for the birds, which nest on the southern cliffs from April
to July. The path to the lighthouse takes about an hour, and there is no fresh water along the way. Campers should ask
the warden before they put up a tent. Fires are forbidden everywhere except on the beach below the old chapel, where
the fishermen used to dry their nets. The museum keeps their boats, their letters and a bell from a wreck of 1871."""
LIKELIEST = 20
"""Errors are of the log-probabilities of this many tokens at each place, the likeliest in float32."""
_KV_BYTES, _STEP_TOKENS = 1 << 26, 64


class Sample:
    """Rows that continue one prefix with different parts of `tokens`."""

    def __init__(self, tokens: Indices, prefix: int, rows: int, suffix: int) -> None:
        self._prefix = tokens[:prefix]
        self._suffixes = tokens[prefix : prefix + rows * suffix].reshape(rows, suffix)

    def steps(self) -> list[Step]:
        """The prefix, then all but the last token of each row, then a step of decoding."""
        start, (rows, size) = len(self._prefix), self._suffixes.shape
        shared, builders = Node(None, 0, start, [Extent(0, start)]), [StepBuilder() for _ in range(3)]
        builders[0].add(shared, 0, self._prefix.tolist())
        for row in range(rows):
            node = Node(shared, start, size, [Extent(start + row * size, size)])
            builders[1].add(node, start, self._suffixes[row, :-1].tolist())
            builders[2].add(node, start + size - 1, self._suffixes[row, -1:].tolist())
        for builder in builders:
            builder.logit_rows += range(len(builder.tokens))
        return [builder.build() for builder in builders]

    def logits(self, runner: Runner) -> Tensor:
        return torch.cat([runner(step).clone() for step in self.steps()])

    def own_logits(self, model: PreTrainedModel) -> Tensor:
        """From transformers with nothing shared, in the order of `logits`."""
        start = len(self._prefix)
        prompts = torch.from_numpy(np.stack([np.concatenate([self._prefix, suffix]) for suffix in self._suffixes]))
        logits = model(input_ids=prompts.to(model.device), use_cache=False).logits.float()
        return torch.cat([logits[0, :start], logits[:, start:-1].flatten(0, 1), logits[:, -1]])


def errors(logits: Tensor, exact: Tensor) -> Tensor:
    """The absolute errors of log-probabilities, [places, LIKELIEST]."""
    expected, tokens = exact.log_softmax(-1).topk(LIKELIEST)
    return (logits.log_softmax(-1).gather(1, tokens) - expected).abs()


def biased_qwen2(device: torch.device) -> PreTrainedModel:
    """Random weights, all bfloat16 numbers. As in Qwen2's checkpoints, a few key biases are several hundred."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("qwen2", vocab_size=512, num_hidden_layers=2, **sizes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=config.hidden_size**-0.5)
            elif name.endswith("k_proj.bias"):
                weight[7::8] = torch.empty_like(weight[7::8]).uniform_(-500, 500)
            weight.copy_(weight.bfloat16())
    placed: PreTrainedModel = model.to(device).eval()
    return placed


def narrowed(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A copy as `from_pretrained` would load it in `dtype`, which leaves the rotary frequencies in float32."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def started(model: PreTrainedModel, attention: str) -> Setup:
    """Raises unless every check at start-up passes."""
    setup = Startup(model, attention).set_up(True, _KV_BYTES, _STEP_TOKENS, _STEP_TOKENS)
    if setup is None or setup.attention != attention or setup.forward == "stock":
        raise SystemExit(f"{type(model).__name__} did not pass the start-up check with {attention}")
    return setup


def compare(name: str, exact: PreTrainedModel, samples: dict[str, Sample]) -> None:
    model = narrowed(exact, torch.bfloat16)
    for attention, sample in samples.items():
        expected = sample.own_logits(exact)
        ours = errors(sample.logits(started(model, attention).runner), expected)
        theirs = errors(sample.own_logits(model), expected)
        print(
            f"{name}, {attention}, {len(expected)} tokens: mean {ours.mean():.4f}, largest {ours.max():.3f}; "
            f"transformers {theirs.mean():.4f}, {theirs.max():.3f}; ratio {ours.mean() / theirs.mean():.2f}",
            flush=True,
        )


def measure_tolerances(model: PreTrainedModel, sample: Sample) -> None:
    """For each check: what rounding alone gives, what a small fault gives, and the tolerance between them."""
    from prefixflow.engine.kernels.layers import TritonOps
    from prefixflow.engine.runners.tuning import checked_backend

    eager, dtype, device = started(model, "portable").eager, model.dtype, model.device
    assert isinstance(eager.model, FusedModel)
    check = probe.Probe(model.config.vocab_size, dtype)
    own = check.own_logits(model)
    lost = replace(eager, backend=_with_fault(eager.backend, _without_prefix))
    print(
        f"{dtype}, logits: rounding {check.error(eager, own):.4f}, a lost prefix {check.error(lost, own):.3f}; "
        f"tolerance {probe.TOLERANCE[dtype]}"
    )

    kind = eager.model.kinds[0]
    kernel = Kernel.choose(kind.heads, kind.shape.kv_heads, kind.shape.key_size, dtype, device)
    tiled = checked_backend(kind, kernel, device)
    made_up = partial(kernel_checks.backend_error, kind=kind, dtype=dtype, device=device)
    operations = [kernel_checks.operation_error(TritonOps(), op, eager.model.llama) for op in kernel_checks.OPERATIONS]
    print(
        f"{dtype}, kernels: attention on the model's activations {_worst_layer(eager, tiled, sample):.4f}, "
        f"on the check's numbers {made_up(tiled):.4f}, operations {max(operations):.4f}, "
        f"one key lost of a long node {made_up(_with_fault(tiled, _without_one_key)):.3f}; "
        f"tolerance {kernel_checks.TOLERANCE[dtype]}",
        flush=True,
    )


def _worst_layer(eager: EagerRunner, backend: Backend, sample: Sample) -> float:
    """The error of `backend` in a step of decoding."""
    *prefill, step = sample.steps()
    attend, found = backend(step), []

    def compared(queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        outputs = attend(queries, kv, scoring)
        found.append(kernel_checks.worst_error(outputs, kernel_checks.attend_in_float32(step, queries, kv, scoring)))
        return outputs

    for earlier in prefill:
        eager(earlier)
    replace(eager, backend=lambda _: compared)(step)
    return max(found)


def _with_fault(backend: Backend, fault: Callable[[Step], Step]) -> Backend:
    def faulty(step: Step) -> Attend:
        return backend(fault(step))

    return faulty


def _without_prefix(step: Step) -> Step:
    blocks = step.blocks
    is_above = blocks.position + blocks.length <= step.positions[blocks.first_query]
    return replace(step, blocks=replace(blocks, position=np.where(is_above, 1 << 20, blocks.position)))


def _without_one_key(step: Step) -> Step:
    lengths = step.blocks.length
    return replace(step, blocks=replace(step.blocks, length=lengths - (lengths == lengths.max())))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="of the Llama family")
    name, device = parser.parse_args().model, choose_device(None)
    portable.FLASH_DEVICES.clear()

    def samples(tokens: Indices) -> dict[str, Sample]:
        whole = Sample(tokens, prefix=64, rows=4, suffix=24)
        if device.type == "cuda":
            return {"portable": whole, "triton": whole}
        return {"portable": whole, "native": whole, "triton": Sample(tokens, 16, 2, 9)}

    print(f"Errors of bfloat16 log-probabilities against float32, over the {LIKELIEST} likeliest tokens")
    numbers = samples(np.random.default_rng(0).integers(512, size=160))
    compare("Qwen2 with large key biases", biased_qwen2(device), numbers)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    text = samples(np.array(tokenizer(" ".join(TEXT.split())).input_ids))
    compare(name, model := load_model(name, None, device, "float32"), text)
    print("\nRelative errors at start-up")
    for dtype in (torch.bfloat16, torch.float16):
        measure_tolerances(narrowed(model, dtype), text["portable"])


if __name__ == "__main__":
    main()
