"""What the pipeline should give, found by transformers and by brute force."""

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
