"""Tiny random models and real tokenizers, built in a moment and without the network."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from prefixflow.engine.models.loading import auto_class

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"

CHATML = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% if system is not none or tools %}"
    "<|im_start|>system\n{{ system or '' }}"
    "{% for tool in tools or [] %}{{ '\\n' }}<tool>{{ tool | tojson }}</tool>{% endfor %}"
    "<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages[(0 if system is none else 1):] %}"
    "<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ (call.function or call) | tojson }}</tool_call>"
    "{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MAY_THINK = CHATML + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
ALWAYS_THINKS = CHATML + "{{ '<think>\\n' }}"

SENTENCES = (
    "system\nYou are a careful assistant. Answer the question about the document in one short sentence.",
    "user\nWhat kind of contract is this? Who are the parties, and when does the lease end?",
    "assistant\nThe tenant shall pay the rent on the first day of each month.\n\nThe landlord keeps the roof dry.",
    "Returns are accepted within 30 days, and the refund takes 5 to 10 days. It's free; we don't charge for it.",
    "The river runs past the old mill, under the bridge and into the sea.  The weather is cold in the morning.",
    'tool\n{"name": "weather", "arguments": {"city": "Lisbon", "days": 3}, "type": "function"}',
    "Please summarize the following text, then list the names, the dates and the numbers: 2024, 100, 1000.",
    "Yes, the billing dispute is settled. No, the order has not arrived.\n\n\n    Thank you for your patience!",
    "Un café très chaud, señor. 你好，世界。 🙂",  # noqa: RUF001
)

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def build_tokenizer(
    kind: str = "byte_level", *, chat_template: str | None = CHATML, adds_start_token: bool = False
) -> PreTrainedTokenizerFast:
    """A BPE tokenizer: `byte_level` as in GPT-2, or `metaspace` as in SentencePiece, which marks a text's start."""
    if kind == "byte_level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token=END_OF_TEXT))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=[END_OF_TEXT, TURN_START, TURN_END],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(SENTENCES, trainer)
    if adds_start_token:
        tokenizer.post_processor = processors.TemplateProcessing(f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=END_OF_TEXT,
        eos_token=TURN_END,
        pad_token=END_OF_TEXT,
        extra_special_tokens=[TURN_START],
        chat_template=chat_template,
    )


def build_model(model_type: str = "llama", *, seed: int = 0, **settings: object) -> PreTrainedModel:
    """A random model with transformers' eager attention. `settings` go to its config."""
    return random_model(AutoConfig.for_model(model_type, **(SIZES | settings)), seed)


def random_model(config: PreTrainedConfig, seed: int = 0, auto: object = None) -> PreTrainedModel:
    """Built by the `auto` class, or else by the one that the engine would load it with.

    With transformers' own small initial weights, attention is nearly uniform and the output hardly depends on the
    context. These are large enough that a lost token or a wrong position changes it.
    """
    width = getattr(config.get_text_config(), "hidden_size", SIZES["hidden_size"])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = (auto or auto_class(config)).from_config(config, attn_implementation="eager", dtype=torch.float32)
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.3 * width**-0.5)
            elif name.endswith("sinks"):
                weight.normal_(mean=1.0)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()


def save_model(
    folder: Path, *, tokenizer: PreTrainedTokenizerFast | None = None, window: int = 512, **settings: object
) -> Path:
    """Write a model and its tokenizer to `folder`. `settings` go to `build_model`."""
    tokenizer = build_tokenizer() if tokenizer is None else tokenizer
    fitted = {"vocab_size": len(tokenizer), "max_position_embeddings": window, "eos_token_id": tokenizer.eos_token_id}
    build_model(**(fitted | settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
