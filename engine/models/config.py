"""What the engine needs to know from a transformers config."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

STATE_LAYERS = {"conv", "hybrid", "linear_attention", "mamba"}
"""What configs call the layers that pass a state from token to token."""


def is_recurrent(config: PreTrainedConfig) -> bool:
    return not STATE_LAYERS.isdisjoint(getattr(config.get_text_config(), "layer_types", None) or ())


def context_window(config: PreTrainedConfig) -> int | None:
    """The most tokens in a prompt and its answer. None if the model sets no limit."""
    text = config.get_text_config()
    window: int | None = getattr(text, "max_position_embeddings", None)
    for rope in _rope_settings(text):
        if window and rope.get("rope_type") == "dynamic":
            return int(window * rope["factor"])
    return window


def stretch_window(config: PreTrainedConfig) -> None:
    """Model cards say to add a YaRN factor to config.json, and leave the window there as it was."""
    text = config.get_text_config()
    for rope in _rope_settings(text):
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            trained = rope.setdefault("original_max_position_embeddings", text.max_position_embeddings)
            text.max_position_embeddings = max(text.max_position_embeddings, int(rope["factor"] * trained))


def rotary_switch(config: PreTrainedConfig) -> int | None:
    """The length past which rotary frequencies depend on the sequence's length, so that its keys cannot be shared."""
    text = config.get_text_config()
    for rope in _rope_settings(text):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(text.max_position_embeddings)
    return None


def has_dynamic_rotary(config: PreTrainedConfig) -> bool:
    """Whether the frequencies keep changing with each token past the switch, instead of changing once."""
    return any(rope.get("rope_type") == "dynamic" for rope in _rope_settings(config.get_text_config()))


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    """The window that transformers' own mask gives this layer."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    # A checkpoint's config may carry the key although its architecture has no window and ignores it.
    return (text.sliding_window or None) if hasattr(type(text), "sliding_window") else None


def kv_elements_per_token(config: PreTrainedConfig) -> int:
    """A guess from the usual keys, for a model whose true shapes cannot be found without its weights."""
    text = config.get_text_config()
    elements = 0
    for layer in text.per_layer_config if hasattr(text, "num_hidden_layers") else ():
        if heads := getattr(layer, "num_attention_heads", 0):
            size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            elements += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * size
    return elements


def end_tokens(model: PreTrainedModel) -> frozenset[int]:
    named = getattr(model.generation_config, "eos_token_id", None)
    if named is None:
        named = getattr(model.config.get_text_config(), "eos_token_id", None)
    return frozenset([named] if isinstance(named, int) else named or ())


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One set of rotary settings, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]
