"""Each kernel alone against its reference, on random numbers in the shapes of well-known models."""

from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import nn
from torch.nn.functional import gelu, silu
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from prefixflow.engine.attention.backend import Backend, LayerKind
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.attention.tile_shapes import Kernel
from prefixflow.engine.doctor.findings import Finding, Status, Subject, judged
from prefixflow.engine.doctor.models import chosen
from prefixflow.engine.kv import LayerShape
from prefixflow.engine.measure.llamas import LLAMA_8B
from prefixflow.engine.models.fused import FusedModel
from prefixflow.engine.native.layers import Ending, PackedLinear, RmsNorm
from prefixflow.engine.native.library import kernels
from prefixflow.engine.runners.kernel_checks import (
    OPERATIONS,
    TOLERANCE,
    Row,
    made_up_layer,
    made_up_step,
    operation_error,
    worst_error,
)

_KINDS = (
    LayerKind(32, LayerShape(8, 128, 128)),
    LayerKind(9, LayerShape(3, 64, 64), has_window=True, has_sinks=True),
    LayerKind(8, LayerShape(4, 256, 256), has_softcap=True),
)
_PREFIX, _ROWS = 400, [Row(70, 18), Row(9, 1), Row(400, 1, is_below_prefix=False), Row(2, 2, is_below_prefix=False)]


def check_portable_attention(subject: Subject) -> Finding:
    device, dtype = chosen(subject)
    return _judge_attention("PyTorch", dict.fromkeys(_KINDS, PortableAttention), dtype, device)


def check_attention_kernel(subject: Subject) -> Finding:
    device, dtype = chosen(subject)
    if missing := _without_kernels(device):
        return missing
    if device.type == "cpu":
        return _judge_attention("C", dict.fromkeys(_KINDS, NativeAttention), dtype, device)
    return check_triton_attention(dtype, device)


def check_layer_kernels(subject: Subject) -> Finding:
    device, dtype = chosen(subject)
    if missing := _without_kernels(device):
        return missing
    return _check_native_layers() if device.type == "cpu" else check_triton_layers(dtype, device)


def check_triton_attention(dtype: torch.dtype, device: torch.device) -> Finding:
    from prefixflow.engine.runners.tuning import checked_backend

    launches = {kind: Kernel.choose(kind.heads, *kind.shape[:2], dtype, device) for kind in _KINDS}
    backends = {kind: checked_backend(kind, launch, device) for kind, launch in launches.items()}
    return _judge_attention("Triton", backends, dtype, device)


@torch.inference_mode()
def check_triton_layers(dtype: torch.dtype, device: torch.device) -> Finding:
    from prefixflow.engine.kernels.layers import TritonOps

    model = replace(LLAMA_8B, layers=1, mlp_width=2048, vocabulary=8).build(device, dtype)
    for weight in model.parameters():
        if weight.ndim == 1:  # A new norm's weights are all one, and would not be missed.
            weight.normal_()
    llama = FusedModel(model).llama
    errors = {name: operation_error(TritonOps(), name, llama) for name in OPERATIONS}
    return judged(errors, TOLERANCE[dtype], "Triton norm, rotation and gate")


def _without_kernels(device: torch.device) -> Finding | None:
    if device.type == "cuda":
        return None if find_spec("triton") else Finding(Status.SLOWER, ["the triton package is not installed"])
    if device.type != "cpu":
        return Finding(Status.SKIPPED, [f"there are none for {device.type}"])
    try:
        kernels()
    except OSError as error:
        return Finding(Status.SLOWER, [str(error)])
    return None


@torch.inference_mode()
def _judge_attention(
    name: str, backends: dict[LayerKind, Backend], dtype: torch.dtype, device: torch.device
) -> Finding:
    """On a prefill and a decoding row below a long prefix, a long row alone, and a new prompt."""
    step, errors = made_up_step(_PREFIX, _ROWS), {}
    for kind, backend in backends.items():
        layer = made_up_layer(step, kind, dtype, device)
        errors[str(kind)] = worst_error(backend(step)(*layer), ReferenceAttention(step)(*layer))
    return judged(errors, TOLERANCE[dtype], f"{name}, {len(backends)} kinds of layer")


@torch.inference_mode()
def _check_native_layers() -> Finding:
    torch.manual_seed(0)
    rows, errors = torch.randn(37, 576), {}
    for bits in (32, 16):
        layers = [nn.Linear(576, 200) for _ in range(2)]
        for layer in layers if bits == 16 else ():
            layer.weight.copy_(layer.weight.bfloat16())
        first, second = (layer(rows) for layer in layers)
        both = torch.cat([first, second], dim=1)
        gated = {Ending.GATE: silu(first) * second, Ending.GELU_GATE: gelu(first, approximate="tanh") * second}
        for ending, expected in ({Ending.STORE: both, Ending.ADD: both + 1} | gated).items():
            packed = PackedLinear(layers, ending)
            packed(rows, out := torch.ones(len(rows), packed.width))
            errors[f"{ending.name.lower()}, {bits} bits"] = worst_error(out[:, : expected.shape[1]], expected)
    norm = LlamaRMSNorm(rows.shape[1])
    norm.weight.normal_()
    RmsNorm(norm.weight, norm.variance_epsilon)(rows, out := torch.zeros_like(rows))
    errors["norm"] = worst_error(out, norm(rows))
    return judged(errors, TOLERANCE[torch.float32], "C products and norm")
