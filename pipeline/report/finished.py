"""A finished run, read back for a report."""

import datetime
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.advice.warnings import price_warnings
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Pricing
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.bills import as_billed, bill, describe, money
from prefixflow.pipeline.prices.catalog import Price, load_prices
from prefixflow.pipeline.records import WITHHELD
from prefixflow.pipeline.results.columns import CACHE_LEVELS
from prefixflow.pipeline.store.comparison import ComparisonFolder
from prefixflow.pipeline.store.durable import is_whole_parquet, read_json
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.rounds import RoundFolder
from prefixflow.pipeline.tables.arrow import python_rows

_OWN_MACHINE = "own machine"
_COSTS = pl.Schema({**dict.fromkeys(("run_id", "task", "tenant", "price", "scenario"), pl.String), "usd": pl.Float64})
_PAYER = ["task", "tenant"]
_PROMPT_LENGTH = r"the prompt has ([\d,]+) tokens"
"""A refused request counts no tokens, so only its error tells them."""
_DEAREST, _LABELS, _PAYERS = 10, 20, 40


class FinishedRun:
    def __init__(self, path: Path, pricing: Pricing) -> None:
        compared = ComparisonFolder(path)
        self.folder = RunFolder(compared.on if compared.figures.exists() else path)
        if (summary := read_json(self.folder.summary)) is None or not self.folder.has_results():
            raise JobError(f"{path} is not a finished run: it needs summary.json, results.parquet and ledger.parquet")
        self.summary: dict[str, Any] = summary
        self.comparison = read_json(compared.figures)
        self.warnings: list[dict[str, Any]] = list(summary["warnings"])
        self.prices: list[dict[str, Any]] = []
        self._ledger = pl.scan_parquet(self.folder.ledger, glob=False)
        if "is_sensitive" not in self._ledger.collect_schema():  # Version 1 did not say which rows are.
            self._ledger = self._ledger.with_columns(is_sensitive=pl.lit("sensitive" in summary["job"]))
        if summary.get("server"):  # It does not say whose tokens a request used, so each has those that it computed.
            self._ledger = self._ledger.with_columns(
                pl.col("amortized_tokens").fill_null(pl.col("computed_tokens")),
                pl.col("decode_tokens").fill_null(pl.col("completion_tokens") * (pl.col("skipped_tokens") == 0)),
            )
        self._dollars: Counter[tuple[str, str | None, str, str]] = Counter()
        """By task, tenant, price and scenario."""

        prices = load_prices(pricing.price, datetime.datetime.fromisoformat(summary["started_at"]))
        self.skipped_requests = self._count(pl.len(), pl.col("skipped_tokens") > 0)
        """Those that no model had to answer. No price counts them."""
        rounds = list(self._traffic()) if prices else []
        for price in prices:
            self._add_price(price, rounds)
        if summary.get("usd") is not None:
            paid = self._ledger.drop_nulls("usd").group_by(*_PAYER, "model").agg(pl.sum("usd")).sort(_PAYER).collect()
            self._dollars.update({(task, tenant, model, "measured"): usd for task, tenant, model, usd in paid.rows()})
        self.machine_usd = pricing.hourly_price and self.add_machine(summary, pricing.hourly_price)

    def add_machine(self, summary: dict[str, Any], hourly_price: float) -> float:
        """Price a run's whole time on each worker, divided among the tasks by this run's share of the tokens."""
        dollars = float(summary["seconds"]["total"] * summary["workers"] * hourly_price / 3600)
        scenario = "measured_cache_off" if summary["cache"] == "off" else "measured"
        work = self._ledger.group_by(_PAYER).agg(work=(pl.col("amortized_tokens") + pl.col("decode_tokens")).sum())
        shares = work.select(*_PAYER, (pl.col("work") / pl.sum("work")).fill_nan(1 / pl.len()))
        for task, tenant, share in shares.sort(_PAYER).collect().iter_rows():
            self._dollars[task, tenant, _OWN_MACHINE, scenario] += dollars * share
        return dollars

    @property
    def costs(self) -> pl.DataFrame:
        rows = [(self.summary["run_id"], *key, usd) for key, usd in self._dollars.items()]
        return pl.DataFrame(rows, _COSTS, orient="row").with_columns(pl.col("tenant").replace(self._withheld_tenants))

    @cached_property
    def _withheld_tenants(self) -> dict[str, str]:
        """One whose rows are all sensitive is known by the first of them."""
        tenants = self._ledger.drop_nulls("tenant").group_by("tenant").agg(pl.min("row"), pl.all("is_sensitive"))
        return {tenant: f"{WITHHELD} row {row}" for tenant, row, _ in tenants.filter("is_sensitive").collect().rows()}

    def costs_by(self, column: str) -> dict[Any, list[dict[str, Any]]]:
        """By price and `column`, each scenario's dollars. Only the dearest values of `column` are given."""
        costs = self.costs.drop_nulls(column)
        dearest = costs.group_by(column).agg(pl.sum("usd")).sort("usd", column).tail(_PAYERS)[column]
        costs = costs.filter(pl.col(column).is_in(dearest.to_list()))
        sums = costs.group_by("price", column, "scenario", maintain_order=True).agg(pl.sum("usd"))
        return dict(sums.rows_by_key(["price", column], named=True))

    def layers(self) -> list[dict[str, Any]]:
        """For each kind of reuse, from the weakest: its requests, and the prompt tokens that it saved."""
        saved = (pl.col("cached_tokens") + pl.col("skipped_tokens")).sum()
        found = self._ledger.filter(pl.col("prompt_tokens") > 0).group_by("cache").agg(requests=pl.len(), saved=saved)
        return sorted(found.collect().to_dicts(), key=lambda layer: CACHE_LEVELS.index(layer["cache"]))

    def first_round(self) -> tuple[int, int]:
        """The number of requests that the tree is made of, and their mean length."""
        first = self._ledger.filter(
            pl.col("prompt_tokens") > 0, pl.col("stage") == pl.col("stage").first().over("row", "task")
        )
        requests, tokens = first.select(pl.len(), pl.sum("prompt_tokens")).collect().row(0)
        return requests, tokens // max(1, requests)

    def tokens_by_task(self) -> list[dict[str, Any]]:
        sums = pl.col("computed_tokens", "cached_tokens", "skipped_tokens", "decode_tokens").sum()
        return self._ledger.group_by("task", maintain_order=True).agg(sums).collect().to_dicts()

    def dearest_rows(self) -> list[dict[str, Any]]:
        """By their fair share of the prompt tokens, plus their decode tokens."""
        tokens = (pl.col("amortized_tokens") + pl.col("decode_tokens")).sum()
        rows = (
            self._ledger.filter(pl.col("stage") != "calibration")
            .group_by("row")
            .agg(pl.sum("prompt_tokens"), pl.any("is_sensitive"), tokens=tokens, text=pl.last("text").str.head(160))
        )
        dearest = rows.sort("tokens", "row", descending=[True, False]).head(_DEAREST).collect().to_dicts()
        job = self.summary["job"]
        kept = list(dict.fromkeys([*filter(None, [job.get("id")]), *job.get("keep", ())]))
        wanted = pc.field("row").isin(pa.array([row["row"] for row in dearest], pa.int64()))
        found = pq.read_table(self.folder.results, columns=["row", *kept], filters=wanted).combine_chunks()
        cells = chain.from_iterable(map(python_rows, found.to_batches()))
        about = {row: ", ".join(str(cell) for cell in own if cell is not None) for row, *own in cells}
        withheld = {"about": "", "text": WITHHELD}
        return [row | (withheld if row["is_sensitive"] else {"about": about[row["row"]][:160]}) for row in dearest]

    def label_counts(self) -> dict[str, list[dict[str, Any]]]:
        """For each classification, its commonest labels with their rows and mean probability."""
        tasks = [name for name, task in self.summary["job"].get("tasks", {}).items() if "labels" in task] or ["output"]
        columns = {field.name: field.type for field in pq.read_schema(self.folder.results)}
        # A job's labels are its own text. A request table's are the row's.
        withheld = self._ledger.filter(pl.col("is_sensitive") & ("tasks" not in self.summary["job"])).select("row")
        return {
            task: pl.LazyFrame(pq.read_table(self.folder.results, columns=[task, f"{task}_probability", "row"]))
            .join(withheld, on="row", how="anti", maintain_order="left")
            .select(label=pl.nth(0), probability=pl.nth(1))
            .drop_nulls("label")
            .group_by("label")
            .agg(rows=pl.len(), probability=pl.mean("probability"))
            .sort("rows", "label", descending=[True, False])
            .head(_LABELS)
            .collect()
            .to_dicts()
            for task in tasks
            if (columns.get(task), columns.get(f"{task}_probability")) == (pa.string(), pa.float64())
        }

    def _traffic(self) -> Iterator[tuple[Traffic, pl.DataFrame]]:
        """Each round's requests that the model answered, with their measured outputs, and the payers by order."""
        index, is_last = 0, False
        while not is_last:
            round_ = RoundFolder(self.folder.work, index).load()
            if not (round_ and all(map(is_whole_parquet, round_.answer_files))):
                raise JobError(f"pricing replays the requests in {self.folder.work}, which are missing or damaged")
            traffic = round_.traffic()
            columns = ["order", "choice", *_PAYER, "completion_tokens", "reasoning_tokens", "skipped_tokens"]
            # One by one, because a resumed run may have files of two format versions.
            files = [pl.read_parquet(file, columns=columns, glob=False) for file in round_.answer_files]
            answers = pl.concat(files).sort("order")
            all_choices = pl.sum("completion_tokens").over(pl.col("order") - pl.col("choice"))
            is_each_sent = answers[traffic.order]["choice"].max()  # To a server.
            own = (answers if is_each_sent else answers.with_columns(all_choices))[traffic.order]
            output, thinks = own["completion_tokens"].to_numpy(), own["reasoning_tokens"].sign().to_numpy()
            traffic = replace(traffic, output=output, thinks=thinks).only(own["skipped_tokens"].to_numpy() == 0)
            yield traffic, answers[_PAYER]
            index += 1
            # An older release tried no answer again.
            is_last = round_.plan.is_last and (round_.is_last or not RoundFolder(self.folder.work, index).path.exists())

    def _count(self, counted: pl.Expr, *conditions: pl.Expr) -> int:
        return int(self._ledger.filter(*conditions, choice=0).select(counted).collect().item())

    def _too_long_usd(self, price: Price) -> float:
        """What the provider would bill for the prompts that this run's model had no room for, and that it has."""
        found = pl.col("error").str.extract(_PROMPT_LENGTH).str.replace_all(",", "").cast(pl.Int64).drop_nulls()
        lengths = self._ledger.filter(error_code="too_long", choice=0).select(found).collect().to_series().to_numpy()
        traffic = as_billed(Traffic.of({"order": np.arange(len(lengths)), "length": lengths}), price)
        return float(bill(traffic.only(price.takes(traffic.length)), price)["uncached"].sum())

    def _add_price(self, price: Price, rounds: list[tuple[Traffic, pl.DataFrame]]) -> None:
        totals: Counter[str] = Counter()
        rounds = [(as_billed(traffic, price, measured=True), payers) for traffic, payers in rounds]
        for traffic, payers in rounds:
            for scenario, dollars in bill(traffic, price).items():
                totals[scenario] += dollars.sum().item()
                sums = payers[traffic.order].with_columns(usd=dollars).group_by(_PAYER).sum().sort(_PAYER)
                self._dollars.update({(task, tenant, price.name, scenario): usd for task, tenant, usd in sums.rows()})
        entry = describe(
            price,
            totals,
            exact_tokens=False,
            measured=True,
            failed_rows=self._count(pl.n_unique("row"), pl.col("status") == "error", pl.col("prompt_tokens") == 0),
            skipped_requests=self.skipped_requests,
            is_parted=any(traffic.is_parted for traffic, _ in rounds),
        )
        entry["usd_too_long"] = usd = self._too_long_usd(price)
        if usd:
            entry["notes"].append(f"Prompts that were too long for this run would add {money(usd)}, uncached.")
        self.prices.append(entry)
        self.warnings += price_warnings(rounds[0][0], price)
