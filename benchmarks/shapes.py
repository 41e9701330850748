"""Workloads of random tokens whose prefix tree has a given shape."""

import random
import re

from benchmarks.errors import BenchmarkError
from benchmarks.workload import Row, Workload


def make_workload(shape: str, new_tokens: int, vocabulary: int) -> Workload:
    """One row for each leaf of the tree, in random order.

    A shape is TOKENSxFANOUT for each level: `2000x1,300x8,20x4` is one prefix of 2,000 tokens, 8 documents of 300
    below it, and 4 questions of 20 below each. There are no end tokens, so each answer has `new_tokens` tokens,
    or as many as follow a colon.
    """
    name, (shape, _, length_of_answers) = shape, shape.partition(":")
    if length_of_answers and not (length_of_answers.isdecimal() and int(length_of_answers)):
        raise BenchmarkError(f"shape {name}: the length of its answers must be a number above 0")
    draws = random.Random(shape)
    tokens = range(vocabulary)
    prompts: list[list[int]] = [[]]
    for length, fan_out in levels(shape):
        if fan_out > vocabulary:
            raise BenchmarkError(f"shape {shape}: a fan-out cannot exceed the model's {vocabulary:,} tokens")
        # Siblings differ in their first token, so that nothing is shared by chance.
        prompts = [
            [*parent, first, *draws.choices(tokens, k=length - 1)]
            for parent in prompts
            for first in draws.sample(tokens, fan_out)
        ]
    draws.shuffle(prompts)
    return Workload(name, [Row(prompt, int(length_of_answers or new_tokens)) for prompt in prompts])


def levels(shape: str) -> list[tuple[int, int]]:
    """The tokens and the fan-out of each level."""
    found = []
    for level in shape.split(","):
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", level)):
            raise BenchmarkError(f"shape {shape}: {level!r} is not TOKENSxFANOUT with both above 0, as in 2000x1,20x64")
        found.append((int(match[1]), int(match[2])))
    return found
