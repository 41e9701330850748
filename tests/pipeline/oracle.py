"""What the pipeline should give, found by transformers and by brute force."""

import os
import random

import torch
from transformers import AutoModelForCausalLM

from tests.tiny import SENTENCES


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def chat_ids(tokenizer, messages, **options):
    messages = turns(("user", messages)) if isinstance(messages, str) else messages
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def generate(folder, prompts, max_tokens, **options):
    """The greedy answer to each prompt, run alone."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    options = {"max_new_tokens": max_tokens, "do_sample": False, "pad_token_id": 0, **options}
    inputs = [torch.tensor([prompt]) for prompt in prompts]
    return [model.generate(i, attention_mask=torch.ones_like(i), **options)[0, i.shape[1] :].tolist() for i in inputs]


def prefixes(prompt):
    return [tuple(prompt[: end + 1]) for end in range(len(prompt))]


def tree_size(prompts):
    return len({prefix for prompt in prompts for prefix in prefixes(prompt)})


def nested_prompts(seed=0):
    """Twelve distinct prompts that share on three levels, shuffled."""
    prompts = [
        f"{opening} {document} {question}"
        for opening in SENTENCES[:2]
        for document in SENTENCES[3:5]
        for question in ("Who?", "When does it end?", "When is it?")
    ]
    random.Random(seed).shuffle(prompts)
    return prompts


@torch.inference_mode()
def label_logprobs(model, tokenizer, prompt, labels):
    """For each label: the prompt's text and the label encoded as one, and scored from where the prompt's tokens end."""
    alone, *joined = (tokenizer.encode(prompt + label) for label in ["", *labels])
    start = len(os.path.commonprefix([alone, *joined]))  # noqa: RUF071 (lists of tokens, not paths)
    return torch.tensor([_rest_logprob(model, tokens, start, [model.config.eos_token_id]) for tokens in joined])


def _rest_logprob(model, sequence, start, end_tokens):
    logprobs = model(torch.tensor([sequence])).logits[0, start - 1 :].log_softmax(-1)
    written = sum(row[token] for row, token in zip(logprobs, sequence[start:], strict=False))
    return float(written + logprobs[-1, end_tokens].logsumexp(0))
