"""One timed job, on whichever prefixflow is on the path. It is a script, and uses nothing that older commits lack.

The model is one random layer, 16 wide, under a real tokenizer, and the time inside it is left out. Its logits are
raised for the tokens that would go on with some sample answer, so that it is about as sure as a trained model.
"""

import gc
import hashlib
import json
import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from prefixflow.engine.runners.eager import EagerRunner
from prefixflow.engine.step import Step, ranges
from prefixflow.pipeline import Job, run_job

_THINGS = ["card", "transfer", "refund", "account", "payment", "order", "invoice", "address", "pin", "fee", "balance"]
_TROUBLES = ["not_working", "declined", "pending", "lost_or_stolen", "charged_twice", "limit_reached", "change"]
_LABELS = [f"{thing}_{trouble}" for trouble in _TROUBLES for thing in _THINGS]
_WORDS = [
    *("river", "morning", "letter", "garden", "window", "market", "silver", "engine", "winter", "doctor", "island"),
    *("bridge", "candle", "forest", "pepper", "ticket", "yellow", "castle", "pocket", "summer", "button", "desert"),
]
_FIELDS = {
    "customer": {"type": "string"},
    "product": {"type": ["string", "null"]},
    "quantity": {"type": "integer"},
    "is_urgent": {"type": "boolean"},
    "topic": {"enum": _THINGS},
}
_FEW, _SYSTEM_WORDS = 100, 300
_CONTEXT, _SURE = 4, 25.0
"""A token that follows the last so many in some sample answer gains so much in its logit."""


def task_and_answers(case: str, draws: random.Random) -> tuple[dict[str, Any], list[str]]:
    if case.endswith("labels"):
        labels = draws.sample(_LABELS, int(case.split()[0]))
        return {"labels": labels}, labels
    if case == "text":
        return {"max_tokens": 8}, [" ".join(draws.choices(_WORDS, k=4)) for _ in range(200)]
    answers = [
        {
            "customer": " ".join(draws.choices(_WORDS, k=2)),
            "product": draws.choice([None, " ".join(draws.choices(_WORDS, k=3))]),
            "quantity": draws.randrange(100),
            "is_urgent": draws.random() < 0.5,
            "topic": draws.choice(_THINGS),
        }
        for _ in range(200)
    ]
    schema = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
    return {"schema": schema, "max_tokens": 120}, list(map(json.dumps, answers))


class FreeModel:
    """Stands between the engine and its model, and counts the time that the engine need not answer for."""

    def __init__(self, tokenizer: Any, answers: list[str]) -> None:
        self.seconds = 0.0
        opening = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], add_generation_prompt=True)
        self._next: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._contexts: dict[int, tuple[int, ...]] = defaultdict(tuple)
        """By slot: its token and the few before it."""
        for answer in answers:
            path = [*opening.input_ids[-_CONTEXT:], *tokenizer.encode(answer), tokenizer.eos_token_id]
            for place in range(_CONTEXT, len(path)):
                self._next[tuple(path[place - _CONTEXT : place])].add(path[place])

    def install(self) -> None:
        run = EagerRunner.__call__

        def timed(runner: EagerRunner, step: Step, picks: torch.Tensor | None = None) -> torch.Tensor:
            if sys._getframe(1).f_code.co_name != "_launch":  # A check at start-up.
                return run(runner, step, picks)
            started, logits = time.process_time(), run(runner, step, picks)
            contexts = self._contexts_after(step)
            if places := [(row, token) for row, context in enumerate(contexts) for token in self._next[context]]:
                logits[tuple(torch.tensor(places).T)] += _SURE
            self.seconds += time.process_time() - started
            return logits

        EagerRunner.__call__ = timed  # type: ignore[assignment,method-assign]

    def _contexts_after(self, step: Step) -> list[tuple[int, ...]]:
        blocks, before = step.blocks, np.full(len(step.tokens), -1)
        counts = blocks.end_query - blocks.first_query
        queries, block = ranges(blocks.first_query, counts), np.arange(len(counts)).repeat(counts)
        offsets = step.positions[queries] - 1 - blocks.position[block]
        has_it = (offsets >= 0) & (offsets < blocks.length[block])
        before[queries[has_it]] = (blocks.slot[block] + offsets)[has_it]
        for slot, earlier, token in zip(step.slots.tolist(), before.tolist(), step.tokens.tolist(), strict=True):
            self._contexts[slot] = (*self._contexts[earlier], token)[-_CONTEXT:]
        return [self._contexts[slot] for slot in step.slots[step.logit_rows].tolist()]


def save_model(tokenizer: Any, folder: Path) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings: dict[str, Any] = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, **sizes}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(initializer_range=0.5, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def trial(tokenizer_name: str, case: str, rows: int) -> dict[str, Any]:
    """Processor seconds for `rows` further rows: the difference between two runs, after one to warm up.

    With 4,000 or more, both are past the first rows, which the warnings about a job look at.
    """
    draws, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(tokenizer_name)
    task, answers = task_and_answers(case, draws)
    system, model = " ".join(draws.choices(_WORDS, k=_SYSTEM_WORDS)), FreeModel(tokenizer, answers)
    model.install()
    torch.set_num_threads(1)  # A second thread would count its waiting.
    gc.set_threshold(200_000)  # As the command does.
    seconds = []
    with TemporaryDirectory() as folder:
        save_model(tokenizer, Path(folder, "model"))
        for number, size in enumerate((_FEW, rows // 2, rows // 2 + rows)):
            texts = [" ".join(draws.choices(_WORDS, k=draws.randint(8, 24))) for _ in range(size)]
            pq.write_table(pa.table({"text": texts}), table := f"{folder}/rows.parquet")
            job = Job(
                model=f"{folder}/model", input=table, system=system, tasks={"answer": {"prompt": "{{ text }}", **task}}
            )
            started = time.process_time() - model.seconds
            result = run_job(
                job, f"{folder}/run{number}", cache_dir=f"{folder}/cache{number}", device="cpu", kv_memory="256MB"
            )
            seconds.append(time.process_time() - model.seconds - started)
        return {
            "seconds": seconds[2] - seconds[1],
            "answers": hashlib.sha256(repr(result.ledger["text"].to_list()).encode()).hexdigest(),
            "decode_tokens": result.summary["decode_tokens"] * rows / size,
            "failed_rows": result.summary["failed_rows"],
        }


if __name__ == "__main__":
    print(json.dumps(trial(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
