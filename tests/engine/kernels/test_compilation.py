"""The kernels compile for real cards, which needs none."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from prefixflow.engine.attention.tile_shapes import Card, Kernel

SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024}
"""A T4, the smaller cards of Ampere and after, and an H100."""
WIDE_PRODUCT = {86: "mma.sync", 90: "wgmma.mma_async"}
LAYERS = [
    "32,8,64,bfloat16",
    "32,32,80,float16,window,chunks",
    "32,1,96,float16,window,sinks",
    "32,8,128,bfloat16,fused",
    "8,4,256,bfloat16,softcap",
    "8,2,64,float32,window,softcap,sinks",
    "8,2,256,float32",
]


def candidates(capability, heads, kv_heads, size, dtype, *_):
    return Kernel.candidates(int(heads), int(kv_heads), int(size), getattr(torch, dtype), Card(capability, 1))


def tile_shapes(*layer):
    return {shape for kernel in candidates(*layer) for shape in (kernel.wide, kernel.narrow)}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_compiled_layers_have_each_tile_shape_for_groups_of_up_to_16(capability):
    compiled = set().union(*(tile_shapes(capability, *layer.split(",")) for layer in LAYERS))
    for dtype in ("float32", "float16", "bfloat16"):
        for size in range(8, 257, 8):
            assert all(tile_shapes(capability, group, 1, size, dtype) <= compiled for group in range(1, 17))


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_each_launch_fits_the_card_and_uses_its_tensor_cores(capability, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.engine.kernels.compiler", str(capability), *LAYERS],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        timeout=600,
    )
    for layer, line in zip(LAYERS, output.splitlines(), strict=True):
        launches = wide, narrow, *_ = json.loads(line)[layer]
        assert len(launches) == 3 * len(candidates(capability, *layer.split(","))) + 5 * ("fused" in layer)
        for launch in launches:
            assert launch["shared"] <= SHARED_BYTES[capability], (layer, launch)
            assert launch["loads_16_bytes"], (layer, launch)
        if "float32" in layer:
            assert not wide["products"] + narrow["products"], f"{layer} would be rounded to tf32"
        else:
            if capability in WIDE_PRODUCT:
                assert WIDE_PRODUCT[capability] in wide["products"] and narrow["products"], layer
            # A register or two may spill with another version of the compiler. A tile that is too large spills scores.
            assert all(launch["spilled"] <= 64 for launch in launches), (layer, launches)
