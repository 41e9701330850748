"""Reports on finished runs, wherever they are kept."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Pricing
from prefixflow.pipeline.report.page import Costs, write_report
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.mirror import Mirror
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.urls import Url


def report_runs(
    runs: str | Path | Url | Sequence[str | Path | Url],
    output: str | Path | None = None,
    *,
    price: str | Sequence[str] = (),
    hourly_price: float | None = None,
) -> Path | Url:
    """Write `report.html` and `costs.parquet` for finished runs, and return the page's path.

    Args:
        runs: One run folder or URL, or several. The page is about the newest, with a trend over all.
        output: The folder to write to. By default the newest run's.
        price: `PROVIDER:MODEL` or a file of rates, or several.
        hourly_price: Dollars an hour for one worker, which is billed for the run's whole time.

    Raises:
        JobError: A folder is not a finished run, or a price is unknown.
    """
    listed = [runs] if isinstance(runs, str | Path | Url) else runs
    return report_anywhere(listed, output, Pricing.of(price=price, hourly_price=hourly_price))[0]


def report_anywhere(
    runs: Sequence[str | Path | Url], output: str | Path | None, pricing: Pricing
) -> tuple[Path | Url, dict[str, Any], Costs]:
    """`write_report`, for folders and URLs alike."""
    today = datetime.date.today()
    places = [locate(run, today) for run in runs]
    if not places:
        raise JobError("a report needs at least one run folder")
    target = locate(output, today) if output else None
    with TemporaryDirectory(prefix="prefixflow-report-") as scratch:
        urls = [place for place in [*places, target] if isinstance(place, Url)]
        copies = {url: Path(scratch, str(number)) for number, url in enumerate(urls)}
        folders = [_download(place, copies[place]) if isinstance(place, Url) else place for place in places]
        page, prices, costs = write_report(folders, copies[target] if isinstance(target, Url) else target, pricing)
        for url, copy in copies.items():
            if page.parent == copy:
                with url.reaching("write to"):
                    for file in (RunFolder(copy).costs, page):
                        (url / file.name).upload(file)
                return url / page.name, prices, costs
        return page, prices, costs


def _download(run: Url, copy: Path) -> Path:
    with run.reaching("read"):
        if not {"summary.json", "results.parquet", "ledger.parquet"} <= set(run.names()):
            raise JobError(f"{run} is not a finished run: it needs summary.json, results.parquet and ledger.parquet")
        Mirror(run, copy).download()
    return copy
