"""Stock models in the two parts that a graph needs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prefixflow.engine.kv import make_pool
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.models.split import SplitModel, can_split
from prefixflow.engine.models.stock import StockModel
from tests.engine.models.test_stock import ARCHITECTURES
from tests.tiny import build_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {name: ARCHITECTURES[name] for name in ("gemma2", "gemma3_text", "gpt_oss", "mixtral")} | {
    "gemma": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
}


class HostReads(TorchDispatchMode):
    """Notes each operation that would wait for a card, or take a new tensor from the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if waits or func is torch.ops.aten.lift_fresh.default:
            self.found.append(func)
        return func(*args, **kwargs or {})


@torch.no_grad()
def run_in_parts(model):
    """The host's reads in the layers, the logits of the two parts, and those of the whole."""
    stock, (tokens, rows) = StockModel(model), (torch.arange(6), torch.tensor([1, 5]))
    split, pool = SplitModel(model, stock), make_pool(stock.kv_shapes, 6, model.dtype, model.device)
    inputs, attend = Inputs(tokens, tokens, tokens), lambda queries, kv, scoring: queries
    with HostReads() as reads:
        hidden = split.hidden(inputs, pool, attend)
    return reads.found, split.logits(hidden, rows), stock.forward(inputs, rows, pool, attend)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_never_wait_for_the_host_and_the_parts_make_the_whole(family):
    model = build_model(family, **FAMILIES[family]).bfloat16()
    reads, logits, expected = run_in_parts(model)
    assert can_split(model) and not reads
    torch.testing.assert_close(logits, expected)


def test_experts_that_run_in_a_loop_wait_for_the_host_and_get_no_graph():
    model = build_model("qwen3_moe", **EXPERTS)
    model.set_experts_implementation("eager")
    assert run_in_parts(model)[0] and not can_split(model)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [((9, 0), torch.bfloat16, True), ((9, 0), torch.float16, False), ((8, 6), torch.bfloat16, False)],
)
def test_experts_get_a_graph_only_on_cards_that_group_them(capability, dtype, expected, monkeypatch):
    model = build_model("qwen3_moe", **EXPERTS).to(dtype)
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert can_split(model) == expected
