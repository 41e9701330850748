"""What an unfinished run has answered, from the files of its rounds. It writes nothing, since the run may be alive."""

from pathlib import Path
from typing import NamedTuple

import polars as pl

from prefixflow.pipeline.job.task import ESCALATED
from prefixflow.pipeline.records import elapsed
from prefixflow.pipeline.store.answer_files import read_stats
from prefixflow.pipeline.store.durable import is_whole_parquet, read_json
from prefixflow.pipeline.store.rounds import RoundFolder, round_folders
from prefixflow.pipeline.store.shard_answers import begun_shards

_COPIED = {"text": pl.String, "probability": pl.Float64, "error_code": pl.String, "error": pl.String}
_OWN = {"order": pl.Int64, "row": pl.Int64, "task": pl.String, "item": pl.Int64, "stage": pl.String}
_OWN |= {"is_sensitive": pl.Boolean, "is_waiting": pl.Boolean}


class SoFar(NamedTuple):
    rows: int | None
    """None until the first round is planned."""
    answers: pl.DataFrame
    answered: pl.Series
    """The rows for which nothing is left to ask."""
    seconds_left: float | None
    """Of the round under way."""

    def results(self) -> pl.DataFrame:
        """Each task's answer as the model's text."""
        answers = self.answers.filter(pl.col("row").is_in(self.answered.implode()))
        failures = answers.drop_nulls("error_code").unique("row", keep="first").select("row", "error_code", "error")
        final = answers.filter(pl.col("stage").is_in(["answer", "retry"]), pl.col("error_code").is_null())
        final = final.with_columns(pl.col("task").str.strip_suffix(ESCALATED)).sort("item", maintain_order=True)
        results = self.answered.to_frame("row")
        for (task,), own in final.group_by("task", maintain_order=True):
            if own["item"].null_count():
                own = own.unique("row", keep="last").select(
                    "row", pl.col("text").alias(task), pl.col("probability").alias(f"{task}_probability")
                )
            else:
                own = own.group_by("row").agg(pl.struct(answer="text").alias(task))
            results = results.join(own, "row", "left")
        status = pl.when(pl.col("error_code").is_null()).then(pl.lit("ok")).otherwise(pl.lit("error"))
        return results.join(failures, "row", "left").with_columns(status=status).sort("row")


def read_so_far(work: Path) -> SoFar:
    planned = [(folder, plan) for folder in round_folders(work) if (plan := read_json(folder.path / "plan.json"))]
    if not planned:
        return SoFar(None, pl.DataFrame(schema=_OWN | _COPIED), pl.Series("row", [], pl.Int64), None)
    rounds = [_answers(folder) for folder, _ in planned]
    (folder, plan), (last, files), rows = planned[-1], rounds[-1], planned[0][1]["rows"]
    is_retried = (
        pl.col("error_code").eq_missing("invalid_answer") & (pl.col("stage") == "answer") & pl.col("text").is_not_null()
    )
    is_note = ~pl.col("stage").is_in(["answer", "retry"]) & pl.col("error_code").is_null()
    is_open = pl.col("is_waiting") | is_retried | is_note
    asked = pl.read_parquet(folder.traffic, columns=["order", "row"], glob=False).join(last, "order", "anti")
    answered = pl.int_range(rows, eager=True).alias("row")
    answered = answered.filter(~answered.is_in(pl.concat([asked["row"], last.filter(is_open)["row"]]).implode()))
    requests = sum(shard[0] for shard in plan["shards"])
    done, seconds = max(0, requests - len(asked)), elapsed(read_stats(files), "engine_seconds")
    answers = pl.concat([own for own, _ in rounds]).filter(~pl.col("is_waiting") & ~is_retried)
    return SoFar(rows, answers, answered, seconds * (requests - done) / done if done else None)


def _answers(folder: RoundFolder) -> tuple[pl.DataFrame, list[Path]]:
    files = list(filter(is_whole_parquet, [folder.settled, *folder.path.glob("answers-*.parquet")]))
    files += [part for begun in begun_shards(folder.path).values() for part in begun.parts]
    answers = pl.concat(_scan(file).select(*_OWN, *_COPIED) for file in files).collect()
    repeats = _scan(folder.unanswered_duplicates).select(*_OWN, "repeats")
    copies = repeats.join(answers.lazy().select(*_COPIED, repeats="order"), "repeats").drop("repeats")
    return pl.concat([answers, copies.collect()]), files


def _scan(file: Path) -> pl.LazyFrame:
    """Without follow-ups, which a later round has too."""
    answers = pl.scan_parquet(file, glob=False)
    if "is_waiting" in answers.collect_schema():
        return answers.filter(~pl.col("is_follow_up"))
    version_1 = {
        "is_waiting": pl.col("stage") == "waiting",
        "repeats": pl.col("matched_row"),
        "is_sensitive": pl.lit(False),
    }
    return answers.filter(pl.col("order") >= 0).with_columns(**version_1)
