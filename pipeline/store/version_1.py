"""Answers as version 1 of the run folder stored them. They are converted as they are read."""

import pyarrow as pa

from prefixflow.pipeline.answers.scores import load_scores
from prefixflow.pipeline.records import Answer, schema_of, to_table


def upgraded(batch: pa.RecordBatch) -> pa.RecordBatch:
    if "is_waiting" in batch.schema.names:
        return batch
    answers = []
    for values in batch.to_pylist():
        scores = load_scores(values.pop("scores"))
        answers.append(answer := Answer(**values, **scores))
        answer.key, answer.is_follow_up = answer.key or None, answer.order < 0
        if answer.stage == "waiting":
            answer.stage, answer.is_waiting = "answer", True
        if answer.matched_run_id is None:  # An unanswered duplicate has a row but no run. Its `cache` may say "none".
            answer.repeats, answer.matched_row = answer.matched_row, None
    return to_table(answers, schema_of(Answer)).combine_chunks().to_batches()[0]
