"""What fails at start-up costs speed and not answers, unless `triton` was asked for."""

from dataclasses import replace

import pytest
import torch

from prefixflow.engine import Engine, EngineError, Sampling
from prefixflow.engine.attention.backend import LayerKind
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.tile_shapes import Card
from prefixflow.engine.attention.tiles import Tiling
from prefixflow.engine.child import Child
from prefixflow.engine.kv import LayerShape
from prefixflow.engine.ops import TorchOps
from prefixflow.engine.runners import startup
from tests.engine.devices import KERNEL_DEVICES
from tests.engine.oracle import generated
from tests.tiny import build_model

triton = pytest.importorskip("triton")

from prefixflow.engine.attention import tiled  # noqa: E402
from prefixflow.engine.kernels.layers import TritonOps  # noqa: E402
from prefixflow.engine.runners import graphs, tuning  # noqa: E402


def wrong_attention(monkeypatch):
    monkeypatch.setattr(tiled.TiledAttention, "__call__", lambda _, queries, kv, scoring: queries)


def wrong_operation(monkeypatch):
    monkeypatch.setattr(TritonOps, "gate", lambda _, both: TorchOps().gate(both) * torch.nan)


def wrong_on_a_models_strides(monkeypatch):
    attend = tiled.TiledAttention.__call__

    def misread(attention, queries, kv, scoring):
        return attend(attention, queries if queries.is_contiguous() else -queries, kv, scoring)

    monkeypatch.setattr(tiled.TiledAttention, "__call__", misread)


def compile_error(monkeypatch):
    def compile_kernel(*arguments, **options):
        raise triton.CompilationError("def attend_tiles(): ...", None, "no such instruction")

    monkeypatch.setattr(tiled.attend_tiles, "run", compile_kernel)


def failed_capture(monkeypatch):
    def capture(forward):
        raise RuntimeError("CUDA error: capture was invalidated\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(graphs, "_recorder", lambda device: capture)


def stale_replay(monkeypatch):
    def capture(forward):
        hidden = forward()
        return lambda: hidden

    monkeypatch.setattr(graphs, "_recorder", lambda device: capture)


ALL = {"add_norm", "rotate_and_store", "gate"}
# What is said, and what stays: attention, the Triton operations, and graphs.
FAULTS = [
    (wrong_attention, "differ from the portable back end's", ("portable", ALL, False)),
    (wrong_on_a_models_strides, "logits on a shared prefix differ", ("portable", ALL, False)),
    (wrong_operation, "gate cannot run this model: its results differ", ("triton", ALL - {"gate"}, True)),
    (compile_error, "no such instruction", ("portable", ALL, False)),
    (failed_capture, "capture was invalidated", ("triton", ALL, False)),
    (stale_replay, "differ from the portable back end's", ("triton", ALL, False)),
]


def assert_answers(engine, model):
    assert engine.generate([[3, 4]], Sampling(max_tokens=2))[0].tokens == generated(model, [3, 4], 2)


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize(("fault", "cause", "kept"), FAULTS)
def test_auto_warns_and_falls_back_where_triton_refuses(fault, cause, kept, device, monkeypatch, caplog):
    model = build_model(num_hidden_layers=1).to(device)
    monkeypatch.setattr(startup, "_TRITON_DEVICES", {device})
    fault(monkeypatch)
    with pytest.raises(EngineError, match=cause):
        Engine(model, kv_memory=2**20, attention="triton", step_tokens=2)
    engine = Engine(model, kv_memory=2**20, step_tokens=2)
    assert cause in caplog.text
    assert_answers(engine, model)
    ops = engine._setup.eager.model.ops
    fused = {name for name in ALL if isinstance(getattr(ops, name).__self__, TritonOps)}
    assert (engine.attention, fused, engine.graph_steps > 0) == kept
    assert engine.forward == ("graphs" if device == "cuda" and engine.graph_steps else "fused")


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_a_fault_in_one_kind_of_layer_leaves_the_kernel_to_the_others(device, monkeypatch, caplog):
    kinds = ["sliding_attention", "full_attention"]
    model = build_model("qwen3", use_sliding_window=True, sliding_window=6, layer_types=kinds).to(device)
    attend, windows = tiled.TiledAttention.__call__, []

    def wrong_in_a_window(attention, queries, kv, scoring):
        windows.append(scoring.window)
        return queries if scoring.window else attend(attention, queries, kv, scoring)

    monkeypatch.setattr(startup, "_TRITON_DEVICES", {device})
    monkeypatch.setattr(tuning, "_TIMED_DEVICES", set())
    monkeypatch.setattr(tiled.TiledAttention, "__call__", wrong_in_a_window)
    engine = Engine(model, kv_memory=2**20)
    assert (engine.attention, engine.forward) == ("triton+portable", "fused")
    assert "layers with 4 heads of size 8 and a window" in caplog.text
    windows.clear()
    assert_answers(engine, model)
    assert windows == [None, None]


def in_the_plan(change):
    def fault(monkeypatch):
        plan = Tiling.plan
        monkeypatch.setattr(Tiling, "plan", lambda tiling, step: change(plan(tiling, step)))

    return fault


def a_key_lost_at_each_split(tiles):
    def change(plan):
        items = getattr(plan, tiles)
        items[(items[:, 4] > 0) & (items[:, 3] > 100), 3] -= 1
        return plan

    return in_the_plan(change)


def in_the_scoring(**changes):
    def fault(monkeypatch):
        attend = tiled.TiledAttention.__call__
        monkeypatch.setattr(
            tiled.TiledAttention,
            "__call__",
            lambda self, *layer: attend(self, *layer[:2], replace(layer[2], **changes)),
        )

    return fault


SMALL_FAULTS = {
    "split wide tiles": (a_key_lost_at_each_split("wide"), {}),
    "split narrow tiles": (a_key_lost_at_each_split("narrow"), {}),
    "a window one key too long": (in_the_scoring(window=151), {"has_window": True}),
    "no soft cap": (in_the_scoring(softcap=None), {"has_softcap": True}),
    "no sinks": (in_the_scoring(sinks=None), {"has_sinks": True}),
}


@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize("name", SMALL_FAULTS)
def test_the_check_notices_a_small_fault_on_each_path_even_in_bfloat16(name, device, monkeypatch):
    fault, features = SMALL_FAULTS[name]
    layer = LayerKind(2, LayerShape(1, 16, 16), **features), torch.bfloat16, torch.device(device)
    assert tuning.tune(*layer, may_yield=False)
    fault(monkeypatch)
    with pytest.raises(ArithmeticError):
        tuning.tune(*layer, may_yield=False)


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize(
    ("seconds", "may_yield", "stages"),
    [
        ({3: 2, 4: 1, "portable": 9}, True, 4),
        ({3: 1, 4: 2, "portable": 0.9}, True, 3),
        ({3: 2, "portable": 9}, True, 3),
        ({3: 2, 4: 2, "portable": 1}, True, None),
        ({3: 2, 4: 3, "portable": 1}, False, 3),
    ],
)
def test_the_fastest_launch_that_fits_is_chosen(seconds, may_yield, stages, device, monkeypatch):
    def timed(backend):
        if backend is PortableAttention:
            return seconds["portable"]
        (kernel,) = backend.keywords["kernels"].values()
        if kernel.wide.stages not in seconds:
            raise triton.OutOfResources(2, 1, "shared memory")
        return seconds[kernel.wide.stages]

    monkeypatch.setattr(Card, "of", lambda device: Card(90, 132))
    monkeypatch.setattr(tuning, "_TIMED_DEVICES", {device})
    monkeypatch.setattr(tuning, "_stopwatch", lambda *layer: timed)
    kernel = tuning.tune(LayerKind(2, LayerShape(1, 16, 16)), torch.float16, torch.device(device), may_yield)
    assert (kernel and kernel.wide.stages) == stages


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_a_kernel_that_loses_its_timing_gives_way_to_the_portable_back_end(llama, device, monkeypatch, caplog):
    llama.to(device)
    monkeypatch.setattr(startup, "_TRITON_DEVICES", {device})
    monkeypatch.setattr(tuning, "_TIMED_DEVICES", {device})
    monkeypatch.setattr(tuning, "_TIMED_PREFIX", 8)
    monkeypatch.setattr(tuning, "_TIMED_ROWS", tuning._TIMED_ROWS[-1:])
    monkeypatch.setattr(tuning, "_PORTABLE_LEAD", 0)
    engine = Engine(llama, kv_memory=2**20)
    assert engine.attention == "portable" and "times as fast" in caplog.text
    assert_answers(engine, llama)


@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_sound_kernels_pass_the_whole_check_in_silence(device, caplog):
    model = build_model(num_hidden_layers=1, num_key_value_heads=1).to(device, torch.bfloat16)
    assert Engine(model, kv_memory=2**20, attention="triton").attention == "triton"
    assert not caplog.text


@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_triton_refuses_a_model_that_cannot_share(device):
    with pytest.raises(EngineError, match="cannot share prefixes"):
        Engine(build_model("bloom").to(device), kv_memory=2**20, attention="triton")


def answer_after_a_refused_capture():
    def wait_for_the_device(_, inputs):
        inputs[0].sum().item()

    llama = build_model()
    llama.cuda().get_input_embeddings().register_forward_pre_hook(wait_for_the_device)
    engine = Engine(llama, kv_memory=2**20)
    assert (engine.attention, engine.forward) == ("triton", "fused")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_answers(engine, llama)


@pytest.mark.gpu
def test_the_card_still_works_after_a_capture_that_the_driver_refused(caplog):
    """In a process of its own: PyTorch 2.11's allocator goes on as if capturing, which later tests would meet."""
    with Child() as child:
        child.call(answer_after_a_refused_capture, timeout=300)
    assert "CUDA graphs cannot run this model" in caplog.text


def test_triton_on_a_cpu_needs_the_interpreter(llama, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(EngineError, match="TRITON_INTERPRET=1"):
        Engine(llama, attention="triton")


def test_a_fused_forward_that_differs_gives_way_to_the_stock_model(llama, caplog):
    llama.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: -output)
    engine = Engine(llama, kv_memory=2**20)
    assert (engine.attention, engine.forward) == ("native", "stock")
    assert "The fused forward cannot run" in caplog.text
    assert_answers(engine, llama)
