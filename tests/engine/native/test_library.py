import pytest
import torch

from prefixflow.engine import Engine, EngineError, Sampling
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.native.layers import PackedLinear
from prefixflow.engine.native.library import build, kernels
from tests.engine.oracle import generated


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "no C compiler named no-such-cc"), ("cc -no-such-flag", "no-such-flag")]
)
def test_without_a_working_compiler_it_falls_back_with_a_notice(llama, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    kernels.cache_clear()
    engine = Engine(llama, kv_memory=2**20)
    assert (engine.attention, engine.forward) == ("portable", "fused") and cause in caplog.text
    assert engine.generate([[3, 4]], Sampling(max_tokens=2))[0].tokens == generated(llama, [3, 4], 2)
    with pytest.raises(EngineError, match=cause):
        Engine(llama, attention="native")


def test_wrong_results_of_the_kernels_lead_to_the_portable_back_end(llama, monkeypatch, caplog):
    monkeypatch.setattr(NativeAttention, "into", lambda self, out, *rest: out.zero_())
    engine = Engine(llama, kv_memory=2**20)
    assert (engine.attention, engine.forward) == ("portable", "fused") and "The CPU kernels" in caplog.text


def test_an_unwritable_cache_folder_is_named_with_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"file/prefixflow .*set TORCH_HOME"):
        build("cc")


def test_the_compiler_may_stand_behind_a_launcher():
    with pytest.raises(OSError, match="no-such-flag"):  # The launcher itself would stop at the first of our flags.
        build("env cc -no-such-flag")


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_torchs_default_dtype_plays_no_part(llama, default, fuse):
    expected = generated(llama, [3, 4], 4)
    torch.set_default_dtype(default)
    try:
        engine = Engine(llama, kv_memory=2**20, attention="native", fuse=fuse)
        assert engine.forward == ("fused" if fuse else "stock")
        assert engine.generate([[3, 4]], Sampling(max_tokens=4))[0].tokens == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_offloaded_weights_are_refused_and_not_read():
    with pytest.raises(TypeError, match="meta"):
        PackedLinear([torch.nn.Linear(8, 8, device="meta")])


def test_it_is_compiled_once():
    built = build("cc").stat()
    assert build("cc").stat().st_ino == built.st_ino


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    whole = build("cc")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "prefixflow").mkdir()
    (tmp_path / "prefixflow" / whole.name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    assert build("cc").stat().st_size == whole.stat().st_size


@pytest.mark.parametrize(
    ("dtype", "units", "attention"),
    [
        (torch.bfloat16, {}, "native"),
        (torch.bfloat16, {"amx_bf16": True}, "portable"),
        (torch.float32, {"amx_bf16": True}, "native"),
        (torch.float16, {}, "portable"),
    ],
)
def test_the_back_end_follows_the_dtype_and_the_matrix_units(llama, caplog, monkeypatch, dtype, units, attention):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    assert Engine(llama.to(dtype), kv_memory=2**20).attention == attention and not caplog.text


def test_float16_is_refused(llama):
    with pytest.raises(EngineError, match="needs float32 or bfloat16 on a CPU"):
        Engine(llama.half(), attention="native")
