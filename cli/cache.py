"""`prefixflow cache`."""

import datetime
import json
from typing import Annotated

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.calibrate import calibrate
from prefixflow.cli.exits import exit_on_error
from prefixflow.cli.terminal import print_table, print_text, shorten

cache = typer.Typer(help="Look after the caches.", no_args_is_help=True)

SHOWN_LINES = 40


@cache.command()
def stats(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    cache_dir: options.CacheDir = None,
) -> None:
    """Show what is stored, by layer, model and tenant."""
    with exit_on_error():
        from prefixflow.pipeline.commands.cache import cache_stats

        found = cache_stats(cache_dir)
    if as_json:
        print(json.dumps(found))
        return
    groups = sorted(found["contents"], key=lambda group: -group["bytes"])
    rows = [
        (
            group["layer"],
            group["model"],
            shorten(group["tenant"] or "", 30),
            f"{group['entries']:,}",
            _megabytes(group["bytes"]),
            str(datetime.date.fromtimestamp(group["last_used"])),
        )
        for group in groups[:SHOWN_LINES]
    ]
    if rows:
        texts = [Column(name, overflow="fold") for name in ("layer", "model", "tenant")]
        print_table("Stored", rows, [*texts, *(Column(n, justify="right") for n in ("entries", "size", "last used"))])
    if len(groups) > SHOWN_LINES:
        print_text(f"--json lists the {len(groups) - SHOWN_LINES:,} smaller groups too.")
    print_text(f"{found['folder']}: {_megabytes(found['bytes']) if rows else 'empty'}")


@cache.command()
def prune(
    unused_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also remove what has not been used for this long, such as 30d.")
    ] = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
) -> None:
    """Remove what has expired, and then the least recently used until the cache fits its size."""
    with exit_on_error():
        from prefixflow.pipeline.commands.cache import prune_cache

        _print_removed(prune_cache(cache_dir, cache_size, unused_for))


@cache.command()
def clear(
    tenant: Annotated[str | None, typer.Option(metavar="VALUE", help="Only this tenant's.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this model's: a hub name or a folder.")
    ] = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Remove everything, or all of one tenant or model."""
    with exit_on_error():
        from prefixflow.pipeline.commands.cache import clear_cache

        _print_removed(clear_cache(cache_dir, tenant, model))


cache.command()(calibrate)


def _print_removed(count: int | None) -> None:
    print_text(
        "Removed the damaged cache." if count is None else f"Removed {count:,} entr{'y' if count == 1 else 'ies'}."
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
