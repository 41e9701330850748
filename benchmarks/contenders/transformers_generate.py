"""transformers' `generate`, on left-padded batches of rows of similar length."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from benchmarks.contenders.contender import Run
from benchmarks.workload import Row, Workload

_BATCH_TOKENS = 8192


class TransformersGenerate:
    name = "transformers"
    shares_prefixes = False

    def __init__(self, model: PreTrainedModel) -> None:
        self._model: Any = model

    def run(self, workload: Workload) -> Run:
        answers: dict[int, list[int]] = {}
        computed = 0
        start = time.perf_counter()
        for batch in _batches(workload.rows):
            rows = [workload.rows[index] for index in batch]
            answers.update(zip(batch, self._generate(rows, workload.end_tokens), strict=True))
            computed += len(rows) * len(rows[0].prompt)
        seconds = time.perf_counter() - start
        return Run(seconds, computed, [answers[index] for index in sorted(answers)])

    def _generate(self, rows: list[Row], end_tokens: frozenset[int]) -> list[list[int]]:
        width = len(rows[0].prompt)
        tokens = torch.tensor([[0] * (width - len(row.prompt)) + row.prompt for row in rows])
        mask = torch.tensor([[0] * (width - len(row.prompt)) + [1] * len(row.prompt) for row in rows])
        output = self._model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=max(row.max_tokens for row in rows),
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=0,
            # Leaving this empty would bring back the model's own, so name a token that it cannot give.
            eos_token_id=sorted(end_tokens) or self._model.config.get_text_config().vocab_size,
        )
        return [
            _until_end(answer[: row.max_tokens], end_tokens)
            for row, answer in zip(rows, output[:, width:].tolist(), strict=True)
        ]


def _batches(rows: list[Row]) -> Iterator[list[int]]:
    """Row indices, longest prompt first."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index].prompt))
    while order:
        size = max(1, _BATCH_TOKENS // len(rows[order[0]].prompt))
        yield order[:size]
        order = order[size:]


def _until_end(answer: list[int], end_tokens: frozenset[int]) -> list[int]:
    return next((answer[: index + 1] for index, token in enumerate(answer) if token in end_tokens), answer)
