"""The C kernels against PyTorch and the reference, at each vector width that this processor has."""

import platform
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, silu

from prefixflow.engine import Engine
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerShape
from prefixflow.engine.native.layers import Ending, Layout, PackedLinear
from prefixflow.engine.native.library import kernels
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node
from tests.engine.attention.trees import random_layer, random_step
from tests.engine.oracle import assert_matches_transformers
from tests.engine.workloads import random_prompts
from tests.tiny import build_model
from tests.trials import trials

NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []
LAYERS = {
    "groups of three": (9, LayerShape(3, 64, 64), {}),
    "a KV head each": (2, LayerShape(2, 8, 8), {}),
    "a group wider than a tile": (70, LayerShape(1, 4, 4), {}),
    "large heads": (2, LayerShape(1, 576, 512), {"scale": 0.04}),
    "keys that cannot be paired": (2, LayerShape(1, 7, 10), {}),
    "window of one": (2, LayerShape(1, 8, 8), {"window": 1}),
    "window": (2, LayerShape(1, 8, 8), {"window": 170}),
    "chunks": (2, LayerShape(1, 8, 8), {"window": 37, "is_chunked": True}),
    "everything": (4, LayerShape(2, 10, 7), {"window": 9, "softcap": 1.5, "sinks": torch.tensor([-1.0, 0, 2, 4])}),
}


@pytest.fixture(scope="module", autouse=True, params=["", *NARROWER])
def compiler(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc {request.param}")
        kernels.cache_clear()
        yield
    kernels.cache_clear()


def layer_of(inputs, outputs, layout):
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    if layout != Layout.WHOLE:
        layer.bfloat16()
    return layer if layout == Layout.PAIRED else layer.float()


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("ending", Ending)
def test_products_equal_torchs_and_write_no_other_row(ending, layout):
    torch.manual_seed(0)
    for count, inputs, outputs, threads in [
        (0, 8, 8, 2),
        (1, 1, 1, 3),
        (7, 33, 70, 1),
        (13, 4200, 64, 2),
        (301, 40, 130, 3),
        (20, 40, 130, 64),
    ]:
        torch.set_num_threads(threads)
        layers = [layer_of(inputs, outputs, layout) for _ in range(2)]
        packed, rows = PackedLinear(layers, ending), torch.randn(count, inputs + 3) * 3
        before = torch.randn(count + 1, packed.width)
        packed(rows, out := before.clone())
        can_pair = kernels().can_pair() and inputs % 2 == 0
        assert packed.layout == (Layout.HALVED if layout == Layout.PAIRED and not can_pair else layout)
        rows = rows.bfloat16() if packed.layout == Layout.PAIRED else rows
        first, second = (layer.double()(rows[:, :inputs].double()).float() for layer in layers)
        gates = {Ending.GATE: silu(first), Ending.GELU_GATE: gelu(first, approximate="tanh")}
        expected = gates[ending] * second if ending in gates else torch.cat([first, second], dim=1)
        width = expected.shape[1]
        expected += before[:count, :width] if ending == Ending.ADD else 0
        torch.testing.assert_close(out[:count, :width], expected, atol=5e-5, rtol=1e-5)
        assert out[count].equal(before[count])


def test_halving_the_weights_changes_no_bit():
    layer, other, rows = layer_of(100, 64, Layout.HALVED), layer_of(100, 1, Layout.WHOLE), torch.randn(9, 100)
    halved, whole = PackedLinear([layer]), PackedLinear([layer, other])
    halved(rows, first := torch.empty(9, halved.width))
    whole(rows, second := torch.empty(9, whole.width))
    assert (halved.layout, whole.layout) == (Layout.HALVED, Layout.WHOLE) and first.equal(second[:, :64])


def test_the_gate_holds_over_the_whole_range():
    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    rows = torch.tensor([*torch.linspace(-30, 30, 601), -1e4, -200, 200, 1e4, 1e18, torch.nan])[:, None]
    (packed := PackedLinear([layer, layer], Ending.GATE))(rows, out := torch.empty(len(rows), packed.width))
    torch.testing.assert_close(out[:, :1], silu(rows) * rows, rtol=3e-6, atol=1e-25, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_equals_the_reference_on_random_trees(layer, dtype, tolerance):
    heads, shape, settings = LAYERS[layer]
    for trial in range(trials(2, 4)):
        torch.set_num_threads(1 + trial % 3)
        step, filled = random_step(random.Random(f"{layer} {trial}"))
        queries, kv = random_layer(step, filled, shape, dtype, "cpu", heads)
        scoring = Scoring(**{"scale": 0.3} | settings)
        actual = NativeAttention(step)(queries.float(), kv, scoring)
        expected = ReferenceAttention(step)(queries.float(), kv, scoring)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_requests_overflow_does_not_reach_its_neighbors(dtype):
    builder = StepBuilder()
    for row in range(3):
        builder.add(Node(None, 0, 5, [Extent(5 * row, 5)]), 4, [0])
    step = builder.build()
    queries, kv = random_layer(step, [*range(5), *range(10, 15)], LayerShape(2, 8, 8), dtype, "cpu")
    outputs = NativeAttention(step)(queries, kv, Scoring(0.3))
    assert outputs[[0, 2]].isfinite().all() and outputs[1].isnan().all()


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_model_of_odd_sizes_equals_transformers(architecture):
    torch.set_num_threads(2)
    sizes = {"hidden_size": 36, "intermediate_size": 75, "vocab_size": 101, "head_dim": 10}
    model = build_model(architecture, num_attention_heads=6, num_key_value_heads=2, **sizes).bfloat16().float()
    engine = Engine(model, kv_memory=2**20, attention="native")
    assert engine.forward == "fused"
    assert_matches_transformers(engine, model, random_prompts(random.Random(0), 12, vocabulary=96, longest_run=60))
