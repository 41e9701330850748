"""Each Triton operation equals its plain twin."""

import pytest
import torch

from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.ops import Norm, Rotation, TorchOps
from tests.engine.devices import KERNEL_DEVICES

pytest.importorskip("triton")

from prefixflow.engine.kernels.layers import TritonOps

TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.005, torch.bfloat16: 0.04}
pytestmark = [pytest.mark.parametrize("device", KERNEL_DEVICES), pytest.mark.parametrize("dtype", TOLERANCE, ids=str)]


@pytest.fixture
def assert_twins_agree(dtype, device):
    """Takes a function of the operations and a source of random tensors."""

    def results(ops, compute):
        generator = torch.Generator().manual_seed(0)
        return compute(ops, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))

    def check(compute):
        actual, expected = results(TritonOps(), compute), results(TorchOps(), compute)
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])

    return check


@pytest.mark.parametrize(("width", "has_update"), [(64, False), (576, True), (4096, True)])
def test_add_norm(assert_twins_agree, width, has_update):
    def compute(ops, normal):
        hidden = normal(3, width)
        return ops.add_norm(hidden, normal(3, width) if has_update else None, Norm(normal(width), 0.1)), hidden

    assert_twins_agree(compute)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 80), (4, 1, 128)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rotate_and_store(assert_twins_agree, heads, kv_heads, size, has_norms, dtype, device):
    def compute(ops, normal):
        kv = LayerKV(LayerShape(kv_heads, size, size), 7, dtype, torch.device(device))
        kv.write(torch.arange(7, device=device), *normal(2, kv_heads, 7, size))
        angles, slots = normal(3, size // 2).float().repeat(1, 2), torch.tensor([6, 0, 3], device=device)
        norms = (Norm(normal(size), 0.1), Norm(normal(size), 0.1)) if has_norms else None
        rotation = Rotation(angles.cos(), angles.sin())
        queries = ops.rotate_and_store(normal(3, heads + 2 * kv_heads, size), rotation, norms, slots, kv)
        return queries, kv.keys, kv.values

    assert_twins_agree(compute)


def test_results_are_rounded_to_the_nearest_as_on_a_card(dtype, device):
    both = torch.randn(4, 1024, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    exact = TorchOps().gate(both.double())
    lean = ((TritonOps().gate(both).double() - exact) / exact).mean()
    assert lean.abs() < max(torch.finfo(dtype).eps / 20, 1e-6)


@pytest.mark.parametrize("width", [48, 1536])
def test_gate(assert_twins_agree, width):
    assert_twins_agree(lambda ops, normal: ops.gate(normal(3, 2 * width)))
