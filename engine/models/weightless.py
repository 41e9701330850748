"""Finds a model's footprint by running it on the meta device, where tensors have shapes and no numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from prefixflow.engine.footprint import Footprint
from prefixflow.engine.kv import slot_bytes
from prefixflow.engine.models.adapter import Adapter
from prefixflow.engine.models.config import kv_elements_per_token, rotary_switch
from prefixflow.engine.models.fused import can_fuse
from prefixflow.engine.models.llama import Llama
from prefixflow.engine.models.loading import auto_class, drop_towers
from prefixflow.engine.models.masks import CannotShareError
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.quantization import loads_unpacked, quantization_method
from prefixflow.engine.models.stock import StockModel


@torch.no_grad()
def find_footprint(
    config: PreTrainedConfig, options: ModelOptions, device: torch.device, dtype: torch.dtype, adapter: Adapter | None
) -> Footprint:
    """What start-up will find, unless it then rejects a mask or the logits, which takes values."""
    found = Footprint(
        shares=None,
        forward="stock",
        quantization=quantization_method(config, options),
        weight_bytes=None,
        kv_bytes_per_token=kv_elements_per_token(config) * dtype.itemsize,
    )
    try:
        with _quietly():
            model = _build(config, options, dtype)
            found = replace(found, weight_bytes=sum(weight.nbytes for weight in model.parameters()))
            is_plain = not found.quantization or loads_unpacked(config, options, device)
            if is_plain and can_fuse(model) and (adapter is None or adapter.would_merge(model)):
                shapes = [kind.shape for kind in Llama(model, lambda _: None, lambda *_: None).kinds]
                return replace(found, shares=True, forward="fused", kv_bytes_per_token=slot_bytes(shapes, dtype))
            with _WithoutValues():
                return _on_stock_forward(model, found)
    except Exception as error:  # An unknown architecture can fail in any way, and may still run with its weights.
        return replace(found, reason=_first_line(error))


def _build(config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype) -> PreTrainedModel:
    remote = {key: options.hub[key] for key in ("trust_remote_code", "code_revision") if key in options.hub}
    with torch.device("meta"):
        # The other ways to run experts need to know which were chosen.
        model: PreTrainedModel = auto_class(config).from_config(
            deepcopy(config), dtype=dtype, experts_implementation="batched_mm", **remote
        )
    model.eval()
    return drop_towers(model)


def _on_stock_forward(model: PreTrainedModel, found: Footprint) -> Footprint:
    try:
        stock = StockModel(model)
    except CannotShareError as error:
        found = replace(found, shares=False, reason=str(error))
        try:
            return _with_own_cache(model, found)
        except Exception:  # It runs alone in any case, and the config's usual keys stand for its cache.
            return found
    return replace(
        found,
        shares=True,
        shares_up_to=rotary_switch(model.config),
        kv_bytes_per_token=slot_bytes(stock.kv_shapes, model.dtype),
        state_bytes=stock.mixers.state_bytes,
    )


def _with_own_cache(model: PreTrainedModel, found: Footprint) -> Footprint:
    """What transformers' cache gains with a token is KV, and the rest is state."""
    two, three = (_cache_bytes(model, tokens) for tokens in (2, 3))
    return replace(found, kv_bytes_per_token=three - two, state_bytes=two - 2 * (three - two))


def _cache_bytes(model: PreTrainedModel, tokens: int) -> int:
    output = model(input_ids=torch.zeros(1, tokens, dtype=torch.int64, device="meta"), use_cache=True)
    return _bytes([value for name, value in output.items() if name != "logits"])


def _bytes(held: Any) -> int:
    if isinstance(held, Tensor):
        return held.nbytes if held.is_floating_point() else 0
    if isinstance(held, dict):
        return _bytes(list(held.values()))
    if isinstance(held, list | tuple):
        return sum(map(_bytes, held))
    return _bytes(vars(held)) if hasattr(held, "__dict__") and not callable(held) else 0


class _WithoutValues(TorchFunctionMode):
    """Gives the usual answer to a question about values: no position is past a rotary switch, and a mask is causal."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.__bool__, Tensor.equal) and args[0].is_meta:
            return func is Tensor.equal
        return func(*args, **kwargs or {})


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would warn of kernels that the meta device lacks."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
