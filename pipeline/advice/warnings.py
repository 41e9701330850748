"""All warnings about a job. None of them changes a prompt."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from prefixflow.pipeline.advice.near_duplicates import near_duplicate_findings
from prefixflow.pipeline.advice.ordering import ordering_findings
from prefixflow.pipeline.advice.sample import Finding, Sample, warning
from prefixflow.pipeline.job.spec import Job, Layout
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.catalog import Price

_LITTLE_REUSE = 0.2
_WORTH_CACHING = 0.25
_STRAYS = 0.02
"""The share of the lost tokens, in the shortest prefixes, that the advice to lengthen them leaves out."""


def job_warnings(job: Job, builder: RequestBuilder, traffic: Traffic, rows: int) -> list[dict[str, Any]]:
    sample = Sample(job, builder)
    twins = list(near_duplicate_findings(sample))
    # A line that differs only by accident looks like a variable too. Moving it is the worse fix for the same waste.
    tidying_saves = max((finding.wasted_tokens or 0 for finding in twins), default=0)
    moves = [finding for finding in ordering_findings(sample) if (finding.wasted_tokens or 0) > tidying_saves]
    findings = [*moves, *twins, *_other_layout(sample)]
    reuse = traffic.shared.sum() / max(1, traffic.length.sum())
    if sample.rows < rows:
        # The twins of the first rows may come later. A fix must then beat what the whole job already shares.
        findings = [f for f in findings if sample.tokens - (f.wasted_tokens or 0) < (1 - reuse) * sample.prompt_tokens]
    warnings = [sample.warning(finding, rows) for finding in findings]
    # What dependent tasks reuse is not in the first round's traffic.
    if not warnings and not builder.drafter.tasks.needed and len(traffic.length) > 1 and reuse < _LITTLE_REUSE:
        cause = f"only {reuse:.0%} of the prompt tokens are shared, so caching will save no more than that."
        fix = "It pays where rows share instructions, examples or a document."
        warnings.append(warning(Finding("little_reuse", "the job", cause, fix)))
    return warnings


def price_warnings(traffic: Traffic, price: Price) -> Iterator[dict[str, Any]]:
    if price.rules is None:
        return
    minimum = price.rules.minimum_tokens
    short = np.sort(traffic.shared[traffic.shared < minimum])
    if (lost := int(short.sum())) and lost >= _WORTH_CACHING * traffic.length.sum():
        usual = int(short[short.cumsum().searchsorted(_STRAYS * lost)])
        cause = f"requests share as few as {usual:,} tokens, but it caches nothing shorter than {minimum:,}."
        fix = "Pick a model with a lower minimum"
        if minimum * price.tiers[0].cache_read < usual * price.tiers[0].input:
            fix += f", or share {minimum - usual:,} tokens more, such as examples."
        else:
            fix += ": lengthening the shared text that far would cost more than it saves."
        finding = Finding("below_provider_minimum", price.name, cause, fix, lost)
        yield warning(finding, f" {lost:,} shared tokens are billed in full.")


def _other_layout(sample: Sample) -> Iterator[Finding]:
    job, drafter = sample.job, sample.builder.drafter
    if job.document:
        other: Layout = "task_first" if job.chosen_layout == "document_first" else "document_first"
        relaid = replace(sample.builder, drafter=replace(drafter, tasks=drafter.tasks.with_layout(other)))
        texts = Sample(job, relaid, len(sample.texts)).texts
        if len(texts) == len(sample.texts) and (saved := sample.saving(texts, 1)):
            cause, fix = f"{job.chosen_layout} shares less here than {other} would.", f"Set layout: {other}."
            yield Finding("other_layout_cheaper", "layout", cause, fix, saved)
