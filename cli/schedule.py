"""`prefixflow schedule`."""

from typing import Annotated

import typer

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal


def schedule(
    job: options.JobPath,
    cron: Annotated[str, typer.Option(metavar="EXPR", help="When to run: '0 2 * * *' is every night at 2.")],
    timezone: Annotated[
        str, typer.Option(metavar="TZ", help="The time zone of --cron and of each run's date, such as Europe/Berlin.")
    ] = "UTC",
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The deployment's name. Default: the job's.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="DIR", help="Where the dated run folders go. Default: runs/<job name>."),
    ] = None,
    model: options.Model = None,
    server: options.Server = None,
    max_cost: options.MaxCost = None,
    input: options.Input = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    limit: options.Limit = None,
    max_tokens: options.MaxTokens = None,
    raw: options.Raw = False,
    cache: options.Cache = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    attention: options.Attention = None,
    kv_memory: options.KvMemory = None,
    shard_rows: options.ShardRows = None,
    isolate: options.Isolate = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    max_failed: options.MaxFailed = None,
    export: options.Export = None,
    flat: options.Flat = False,
) -> None:
    """Serve a job as a Prefect deployment. Each run writes its own dated folder."""
    given = options.given(output=output, model=model, input=input, limit=limit, max_tokens=max_tokens, raw=raw)
    given |= options.given(server=server, max_cost=max_cost, flat=flat)
    given |= options.given(encoding=encoding, separator=separator, sheet=sheet, export=export, max_failed=max_failed)
    given |= options.given(cache=cache, cache_dir=cache_dir, cache_size=cache_size)
    given |= options.given(device=device, dtype=dtype, attention=attention, kv_memory=kv_memory)
    given |= options.given(shard_rows=shard_rows, isolate=isolate, workers=workers, ray_address=ray_address)
    with exit_on_signal("Runs that fall due will wait until the job is served again."), exit_on_error():
        from prefixflow.flows.schedule import deployment_of, serve

        serve(deployment_of(job, cron, timezone, name, given))
