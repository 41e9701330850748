"""`model_options`, checked and sorted by where they go. transformers itself would ignore many a mistyped key."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from difflib import get_close_matches
from inspect import signature
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters
from transformers.quantizers.auto import AutoQuantizationConfig

from prefixflow.engine.errors import EngineError

_DOWNLOAD_KEYS = ("token", "local_files_only")
_HUB_KEYS = (*_DOWNLOAD_KEYS, "trust_remote_code", "code_revision")
_WEIGHT_KEYS = ("quantization_config", "variant", "use_safetensors")
_SET_ELSEWHERE = {
    "dtype": "--dtype",
    "torch_dtype": "--dtype",
    "device": "--device",
    "device_map": "--device",
    "revision": "the job's 'revision'",
    "attn_implementation": "--attention",
}
_ROPE_KEYS = {*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate"}


class ModelOptions:
    """Raises `EngineError` for a wrong key or value."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        given = dict(given or {})
        if taken := sorted(given.keys() & _SET_ELSEWHERE):
            raise EngineError(f"model_options: '{taken[0]}' cannot be given here: use {_SET_ELSEWHERE[taken[0]]}")
        if not isinstance(given.setdefault("trust_remote_code", False), bool):
            raise EngineError("model_options: 'trust_remote_code' is true or false, without quotes")
        self.hub = {key: given.pop(key) for key in _HUB_KEYS if key in given}
        """For the config, the tokenizer and the weights alike."""
        self.download = {key: self.hub[key] for key in _DOWNLOAD_KEYS if key in self.hub}
        """Those of them that change no answer."""
        self.weights = {key: given.pop(key) for key in _WEIGHT_KEYS if key in given}
        if (quantization := self.weights.get("quantization_config")) is not None:
            self.weights["quantization_config"] = _quantization(quantization)
        self._changes = given

    @property
    def token(self) -> str | None:
        return self.hub.get("token")

    def change(self, config: PreTrainedConfig) -> None:
        """Set the remaining keys in the config of the language model."""
        if not (changes := deepcopy(self._changes)):
            return
        text = config.get_text_config()
        known = [*text.to_dict(), *text.attribute_map, *_HUB_KEYS, *_WEIGHT_KEYS]
        try:
            if getattr(text, "rope_parameters", None):
                changes = _with_whole_rope(changes, text)
            _require_known(changes, known, "model_options")
            for key, value in changes.items():
                setattr(text, key, value)
            text.validate()
        except EngineError:
            raise
        except Exception as error:  # Each of the config's own checks raises its own kind.
            raise EngineError(f"model_options: {' '.join(str(error).split())}") from error


def _with_whole_rope(changes: dict[str, Any], config: Any) -> dict[str, Any]:
    """transformers would replace all rotary settings, so losing the model's base frequency, and keep the window."""
    # Most model cards still use the older names.
    given = changes.pop("rope_scaling", None) or {}, changes.pop("rope_parameters", None) or {}
    if not all(isinstance(part, dict) for part in given):
        raise EngineError("model_options.rope_parameters: expected keys with values")
    asked = given[0] | given[1] | ({"rope_theta": changes.pop("rope_theta")} if "rope_theta" in changes else {})
    if not asked:
        return changes
    own, window = config.rope_parameters, config.max_position_embeddings
    if kinds := [kind for kind, settings in own.items() if isinstance(settings, dict)]:
        _require_known(asked, kinds, "model_options.rope_parameters")
        scaled = [_scaled(own[kind], asked[kind], window) for kind in asked]
        whole = own | dict(zip(asked, scaled, strict=True))
    else:
        scaled = [whole := _scaled(own, asked, window)]
    stretched = [
        int(rope["factor"] * rope.get("original_max_position_embeddings", window))
        for rope in scaled
        if rope["rope_type"] in ("yarn", "linear") and rope.get("factor")
    ]
    return {"max_position_embeddings": max(stretched, default=window), **changes, "rope_parameters": whole}


def _scaled(own: dict[str, Any], asked: dict[str, Any], window: int) -> dict[str, Any]:
    asked = {"rope_type" if key == "type" else key: value for key, value in asked.items()}
    _require_known(asked, _ROPE_KEYS | own.keys(), "model_options.rope_parameters")
    kind = asked.get("rope_type", own["rope_type"])
    if kind not in (kinds := ["default", *ROPE_INIT_FUNCTIONS]):
        raise EngineError(f"model_options.rope_parameters: unknown rope_type {kind!r}: use {', '.join(kinds)}")
    if "factor" in asked and kind == "default":
        raise EngineError("model_options.rope_parameters: 'factor' needs a 'rope_type', such as yarn")
    if not (isinstance(factor := asked.get("factor", 1), int | float) and factor >= 1):
        raise EngineError(f"model_options.rope_parameters: 'factor' is a number from 1 up, not {factor!r}")
    if kind != own["rope_type"]:
        own = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
    trained = {"original_max_position_embeddings": window} if kind in ("yarn", "llama3", "longrope") else {}
    return trained | own | asked


def _quantization(given: Any) -> Any:
    if not isinstance(given, dict):
        raise EngineError("model_options.quantization_config: expected keys with values")
    try:
        quantization = AutoQuantizationConfig.from_dict(deepcopy(given))
    except Exception as error:  # Each method's config raises its own kind.
        raise EngineError(f"model_options.quantization_config: {error}") from error
    known = [*signature(type(quantization)).parameters, *vars(quantization), "quant_method"]
    _require_known(given, known, "model_options.quantization_config")
    return quantization


def _require_known(given: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for key in given:
        if key not in known:
            offered = sorted({name for name in known if not name.startswith("_")})
            nearest = get_close_matches(str(key), offered, n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The keys here are: {', '.join(offered)}."
            raise EngineError(f"{place}: unknown key '{key}'. {hint}")
