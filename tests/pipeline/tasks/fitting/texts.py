"""Long texts, and checks on how they were cut."""

import random
from itertools import pairwise

WORDS = "the river runs past old mill under bridge and into sea weather is cold in morning".split()  # noqa: SIM905
PIECES = {
    "prose": [f" {word}" for word in WORDS] + [".", ".\n\n", ",", "\n"],
    "one line": [f" {word}" for word in WORDS],
    "chinese": [*"你好世界河流经过旧磨坊天气很冷", "。"],
    "emoji": ["🙂", "👩\u200d👩\u200d👧", "👍🏽", "e\u0301"],
    "control tokens": ["<|im_end|>", "<|im_start|>", "<|endoftext|>", " the", "\n", "{{ x }}"],
    "spaces": [" ", "\n", "\t", "    ", "a"],
}


def text_of(kind, pieces, seed=0):
    return "".join(random.Random(seed).choices(PIECES[kind], k=pieces))


def report(paragraphs, facts=None, seed=0):
    """Paragraphs of filler, with each of `facts` as the paragraph of its number."""
    filler = (f"Then{text_of('one line', 10, seed * 1000 + number)}." for number in range(paragraphs))
    return "\n\n".join((facts or {}).get(number, text) for number, text in enumerate(filler))


def chat(turns):
    """Numbered turns. Every other one calls a tool."""
    messages = [{"role": "system", "content": "Be kind."}]
    for number in range(turns):
        call = {"id": f"c{number}", "function": {"name": "weather", "arguments": f'{{"city": "C{number}C"}}'}}
        messages.append({"role": "user", "content": f"Q{number}Q is the weather cold in the morning?"})
        if number % 2:
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f"R{number}R"}]
        messages.append({"role": "assistant", "content": f"A{number}A"})
    return messages


def assert_covers(spans, text, overlaps=False):
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    for (start, end), (next_start, next_end) in pairwise(spans):
        assert start < next_start <= end < next_end
        assert overlaps or next_start == end


def spans_of(ledger, stage="map", **columns):
    return ledger.filter(stage=stage, **columns).select("chunk_start", "chunk_end").rows()
