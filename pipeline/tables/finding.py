"""The files behind a path, a folder, a glob or a URL."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from prefixflow.pipeline.errors import JobError, MissingFileError
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.tables.choosing import choose
from prefixflow.pipeline.tables.formats import READERS, ending
from prefixflow.pipeline.tables.own_runs import Fetch, without_runs
from prefixflow.pipeline.urls import Url


def find_files(name: Path, folder: Path, shown: object, fetch: Fetch = lambda _: None) -> dict[Path, Path]:
    """Each file that `choose` gives, with its path below the part of `name` that has no wildcard.

    That path is empty for a file that is named itself. `name` is relative to `folder`. Messages call it `shown`.
    """
    path = folder / name
    if path.is_file():
        return {path: Path()}
    try:
        if path.is_dir():
            top, matches = path, list(_walk(path))
        else:
            top = folder.joinpath(*_fixed(name.parts))
            matches = [folder / file for file in glob.glob(str(name), root_dir=folder, recursive=True)]  # noqa: PTH207
        # A broken link stays, to be refused by name.
        files = sorted(file for file in matches if file.is_file() or not file.exists())
        for whole in sorted(set(matches).difference(files)):
            # Spark writes one table as a folder with a file's ending.
            if ending(whole) in READERS and not any(whole in file.parents for file in files):
                raise JobError(f"{whole.name} is a folder; name it, the folder above it, or {whole.name}/*")
        if top == path or glob.has_magic(path.name):  # A run's files are input only to a glob that names them.
            files = without_runs(files, top, fetch)
        chosen = choose(files, top, top == path)
    except (JobError, OSError) as error:
        raise JobError(f"cannot read {shown}: {error}") from None
    if not chosen:
        fault = "holds no table" if matches or path.exists() else "does not exist"
        raise MissingFileError(f"cannot read the table: {shown} {fault}")
    return {file: file.relative_to(top) for file in chosen}


def fetch_files(url: Url, copies: Path) -> dict[Path, tuple[Path, Url]]:
    """Downloads the files into `copies`, and returns what `find_files` does, with where each came from.

    The listing is first laid out as empty files, so that the rules for local files pick from it.
    """
    bucket, *parts = url.location.split("/")
    if ".." in parts:
        raise JobError(f"cannot read {url}: write the URL without '..'")
    fixed = _fixed(parts)
    top, base = replace(url, location=bucket), replace(url, location="/".join([bucket, *fixed]))
    name, pattern = Path(*parts), parts[len(fixed) :]
    with url.reaching("read"):
        if url.is_file():
            listed = [name]
        else:
            names = base.names(recursive=len(pattern) != 1 or "**" in pattern)
            listed = [Path(*fixed, each) for each in names if not each.endswith("/")]
        for file in listed:
            (copies / file).parent.mkdir(parents=True, exist_ok=True)
        for file in listed:
            (copies / file).touch()

        def origin(file: Path) -> Url:
            return top / file.relative_to(copies).as_posix()

        fetch = cache(lambda file: origin(file).download(file))
        found = {file: (inside, origin(file)) for file, inside in find_files(name, copies, url, fetch).items()}
        for file in counting(iter(found), "Downloading", "files"):
            fetch(file)
    return found


def _walk(top: Path) -> Iterator[Path]:
    """All but hidden files. `rglob` would pass over a linked folder, and one that may not be listed."""
    seen, waiting = set(), [top]
    while waiting:
        if (real := (folder := waiting.pop()).resolve()) not in seen:
            seen.add(real)
            for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
                if path.is_dir():
                    waiting.append(path)
                else:
                    yield path


def _fixed(parts: Sequence[str]) -> list[str]:
    return list(takewhile(lambda part: not glob.has_magic(part), parts))
