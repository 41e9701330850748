"""Each check passes on sound code, and fails on the fault that it is there for."""

import pytest
import torch

from prefixflow.engine import Engine
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.decoding.decoder import Read
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.doctor import kernels, logits, machine, models, sampling, speed
from prefixflow.engine.doctor.findings import Status, Subject, judged
from prefixflow.engine.measure import ceiling
from prefixflow.engine.measure.llamas import Llama
from prefixflow.engine.native import library
from prefixflow.engine.native.layers import RmsNorm
from prefixflow.engine.runners.kernel_checks import Row
from prefixflow.engine.step import StepBuilder
from tests.engine.devices import KERNEL_DEVICES
from tests.engine.models.test_stock import shift_positions
from tests.families import FAMILIES
from tests.tiny import build_model, save_model

CPU = Subject(device="cpu")
TINY = Llama("tiny", 2, 64, 64, heads=4, kv_heads=2, vocabulary=256)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(logits, "_SMALL", TINY)
    monkeypatch.setattr(kernels, "_PREFIX", 160)
    monkeypatch.setattr(kernels, "_ROWS", [Row(9, 3), Row(2, 1)])
    monkeypatch.setattr(sampling, "_VOCABULARY", 800)


def scaled(kind):
    def fault(monkeypatch):
        call = kind.__call__
        monkeypatch.setattr(kind, "__call__", lambda *arguments: call(*arguments) * 1.01)

    return fault


def no_norm(monkeypatch):
    monkeypatch.setattr(RmsNorm, "__call__", lambda _, rows, out: out.copy_(rows))


def one_draw_for_all(monkeypatch):
    read = Sampler.read
    monkeypatch.setattr(Sampler, "read", lambda own, rows, reads: read(own, rows, [same(each) for each in reads]))

    def same(each):
        return Read(each.sampling) if each.sampling.temperature else each


def wrong_positions(monkeypatch):
    """Past those that the check at start-up reaches."""
    build = StepBuilder.build

    def shifted(builder):
        step = build(builder)
        return shift_positions(step) if len(step.tokens) > 100 else step

    monkeypatch.setattr(StepBuilder, "build", shifted)


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (kernels.check_portable_attention, scaled(PortableAttention)),
        (kernels.check_attention_kernel, scaled(NativeAttention)),
        (kernels.check_layer_kernels, no_norm),
        (sampling.check_sampling, one_draw_for_all),
        (logits.check_stock_forward, wrong_positions),
        (logits.check_fused_forward, wrong_positions),
    ],
)
def test_a_check_passes_and_then_finds_its_fault(check, fault, monkeypatch):
    assert check(CPU).status == Status.OK
    fault(monkeypatch)
    assert check(CPU).status == Status.FAILED


def test_rounding_to_16_bits_passes_and_a_fault_in_them_does_not(monkeypatch):
    monkeypatch.setattr(models, "choose_dtype", lambda *_: torch.bfloat16)
    found = logits.check_fused_forward(CPU)
    assert found.status != Status.FAILED and 1e-3 < found.figures["error"] < found.figures["tolerance"] < 0.1
    wrong_positions(monkeypatch)
    assert logits.check_fused_forward(CPU).status == Status.FAILED


def test_graphs_that_never_ran_do_not_pass():
    assert logits.check_graphs(CPU).status == Status.SLOWER


@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_the_triton_kernels_pass(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(kernels, "_KINDS", kernels._KINDS[1:2])
    monkeypatch.setattr(kernels, "LLAMA_8B", TINY)
    for check in (kernels.check_triton_attention, kernels.check_triton_layers):
        assert check(torch.float16, torch.device(device)).status == Status.OK


def test_an_error_that_is_not_a_number_fails():
    assert judged({"fine": 0, "broken": float("nan")}, 1, "").status == Status.FAILED


def test_a_missing_compiler_shows_as_a_slower_path(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    library.kernels.cache_clear()
    kernel, forward = kernels.check_attention_kernel(CPU), logits.check_fused_forward(CPU)
    assert (kernel.status, forward.status) == (Status.SLOWER, Status.SLOWER)
    assert "install gcc" in kernel.lines[0] and forward.figures["attention"] == "portable"


def test_a_model_outside_the_llama_family_is_checked_stock(tmp_path):
    subject = Subject(str(save_model(tmp_path, model_type="gpt2", window=100)), "cpu")
    checks = logits.check_stock_forward, logits.check_fused_forward, logits.check_graphs
    assert [check(subject).status for check in checks] == [Status.OK, Status.SKIPPED, Status.SKIPPED]


def test_the_graphs_of_a_stock_model_are_checked(tmp_path):
    subject = Subject(str(save_model(tmp_path, model_type="gemma3_text", window=100)), "cpu")
    assert logits.check_graphs(subject).status == Status.SLOWER  # Not skipped. A CPU captures none.


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_the_pool_of_a_check_holds_states_and_expanded_kv(family):
    model, slots, rows = build_model(family, **FAMILIES[family]), 4000, 600
    setup = Engine(model, kv_memory=models.pool_bytes(model, slots, rows))._setup
    assert setup.capacity >= slots and (setup.most_states is None or setup.most_states > rows)


def test_a_card_that_pytorch_cannot_use_is_pointed_out(monkeypatch):
    monkeypatch.setattr(machine, "_driver", lambda: "1.2")
    assert machine.describe(CPU).status == Status.OK
    found = machine.describe(Subject())
    assert found.status == Status.SLOWER and "PyTorch cannot use the GPU" in found.lines[-1]
    assert machine.describe(Subject(device="cuda")).status == Status.FAILED


def test_the_speed_is_the_needed_arithmetic_over_the_limit(monkeypatch, tiny_model):
    monkeypatch.setattr(ceiling, "SIZES", [(8, 8, 8)])
    monkeypatch.setattr(ceiling, "SECONDS_EACH", 0)
    monkeypatch.setattr(speed, "_ROWS", 10)
    monkeypatch.setattr(speed, "count_flops", lambda model, work: len(work.positions))
    figures = speed.measure_speed(Subject(str(tiny_model), "cpu")).figures
    assert (figures["prefix_tokens"], figures["rows"]) == (512 - 48, 10)
    tokens = figures["share_of_limit"] * figures["limit_flops_per_second"] * figures["seconds"]
    assert tokens == pytest.approx(464 + 10 * 47, abs=2)
