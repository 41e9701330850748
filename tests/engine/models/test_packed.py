"""Stock models on the CPU's packed products."""

import gc
import weakref

import pytest
import torch

from prefixflow.engine import Engine, Sampling
from prefixflow.engine.models import packed
from prefixflow.engine.runners import startup
from tests.engine.models.test_stock import ARCHITECTURES
from tests.engine.oracle import assert_matches_transformers, generated
from tests.engine.targets import Target
from tests.families import RECURRENT
from tests.tiny import build_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FAMILIES = {name: ARCHITECTURES[name] for name in ("gemma3_text", "gpt_oss")} | {"qwen3_moe": EXPERTS} | RECURRENT
PROMPTS = [[*range(9), 20], [*range(9), 30, 31], [7]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_model_gives_transformers_logits_and_leaves_the_model_as_it_was(family, caplog):
    model = build_model(family, **FAMILIES[family])
    before = list(model.modules()), {name: weight.clone() for name, weight in model.state_dict().items()}
    engine = Engine(model, kv_memory=2**22)
    assert "packed" not in caplog.text
    assert_matches_transformers(engine, model, PROMPTS, tolerance=3e-4)
    assert list(model.modules()) == before[0]
    torch.testing.assert_close(dict(model.state_dict()), before[1], atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfloat16_it_is_packed_too_and_as_near_as_transformers(family, caplog):
    subject = Target("cpu", torch.bfloat16, "native").place(build_model(family, **FAMILIES[family]))
    assert any(isinstance(module, packed._Linear) for module in packed.packed_twin(subject.model).modules())
    engine = subject.engine(kv_memory=2**22)
    assert "packed" not in caplog.text
    assert_matches_transformers(engine, subject.reference, PROMPTS, tolerance=subject.tolerance)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_moe", "lfm2"])
def test_the_weights_are_held_once_when_the_model_is_let_go(family):
    model = build_model(family, **FAMILIES[family])
    engine, expected = Engine(model, kv_memory=2**22), generated(model, PROMPTS[0], 3)
    weights = {name: weakref.ref(each) for name, each in model.named_parameters() if name.endswith(("j.weight", "j"))}
    del model
    gc.collect()
    assert weights and not [name for name, weight in weights.items() if weight() is not None]
    assert engine.generate(PROMPTS[:1], Sampling(max_tokens=3))[0].tokens == expected


@pytest.mark.parametrize("has_room", [True, False])
def test_wrong_products_or_too_little_memory_leave_the_model_unpacked(has_room, monkeypatch, caplog):
    monkeypatch.setattr(packed._Experts, "forward", lambda _, rows, *routing: rows)
    monkeypatch.setattr(startup, "can_copy", lambda model: has_room)
    model = build_model("qwen3_moe", **EXPERTS)
    engine = Engine(model, kv_memory=2**20)
    assert engine.attention == "native"
    assert ("packed products cannot run" in caplog.text) == has_room
    assert_matches_transformers(engine, model, PROMPTS)


@pytest.mark.parametrize(("activation", "is_fused"), [("silu", True), ("gelu_pytorch_tanh", True), ("gelu", False)])
@torch.no_grad()
def test_a_block_is_fused_only_if_the_kernel_has_its_activation(activation, is_fused):
    model = build_model("gemma3_text", hidden_activation=activation)
    own, twin = model.model.layers[0], packed.packed_twin(model).model.layers[0]
    assert isinstance(twin.mlp, packed._Gated) == is_fused and isinstance(twin.input_layernorm, packed._Norm)
    rows = torch.randn(1, 7, 32)
    torch.testing.assert_close(twin.mlp(twin.input_layernorm(rows)), own.mlp(own.input_layernorm(rows)))
