"""Runs the real launch code on tensors without storage, and compiles each launch for a card instead of making it.

It is a program, because a process that has loaded Triton's interpreter cannot compile:

    python -m tests.engine.kernels.compiler CAPABILITY HEADS,KV_HEADS,SIZE,DTYPE[,FEATURE...] ...

For each layer it prints a line of JSON, with the compiler's report on each launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from prefixflow.engine.attention.backend import LayerKind, Scoring
from prefixflow.engine.attention.tile_shapes import Card, Kernel
from prefixflow.engine.attention.tiled import TiledAttention
from prefixflow.engine.attention.tiles import ITEM_FIELDS, TilePlan
from prefixflow.engine.kernels.layers import TritonOps
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.ops import Norm, Rotation

TOKENS = 5
META = torch.device("meta")


def launch_layer(card, heads, kv_heads, size, dtype, features):
    def numbers(*shape):
        return torch.empty(shape, dtype=dtype, device=META)

    def indices(*shape):
        return torch.empty(shape, dtype=torch.int64, device=META)

    kv = LayerKV(LayerShape(kv_heads, size, size), 1001, dtype, META)
    merged = numbers(TOKENS, heads + 2 * kv_heads, size)
    scoring = Scoring(
        scale=0.1,
        window=100 if "window" in features else None,
        softcap=30.0 if "softcap" in features else None,
        sinks=numbers(heads) if "sinks" in features else None,
        is_chunked="chunks" in features,
    )
    plan = TilePlan(indices(1, ITEM_FIELDS), indices(1, ITEM_FIELDS), indices(TOKENS + 1), indices(TOKENS))
    for kernel in Kernel.candidates(heads, kv_heads, size, dtype, card):
        kernels = {LayerKind.of(heads, kv.shape, scoring): kernel}
        TiledAttention(indices(TOKENS), lambda _: plan, kernels)(merged[:, :heads], kv, scoring)
    if "fused" in features:
        ops, hidden, norm = TritonOps(), numbers(TOKENS, heads * size), Norm(numbers(size), 1e-6)
        for update in (None, hidden):
            ops.add_norm(hidden, update, Norm(numbers(heads * size), 1e-6))
        for norms in (None, (norm, norm)):
            ops.rotate_and_store(merged, Rotation(*numbers(2, TOKENS, size).float()), norms, indices(TOKENS), kv)
        ops.gate(numbers(TOKENS, 7 * heads * size))


def report(kernel, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "tile": [options.get(name) for name in ("ROWS", "KEYS", "num_warps", "num_stages")],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)", ptx))),
        "loads_16_bytes": bool(re.search(r"cp\.async\.cg|ld\.global\.v4\.b32", ptx)),
    }


def main(capability, *layers):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    reports, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        reports.append(report(run(function, *arguments, warmup=True, **options), options))

    triton.JITFunction.run = compile_only
    for layer in layers:
        heads, kv_heads, size, dtype, *features = layer.split(",")
        launch_layer(Card(int(capability), 1), int(heads), int(kv_heads), int(size), getattr(torch, dtype), features)
        print(json.dumps({layer: reports}), flush=True)
        reports.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
