"""Which of a folder's files are input. Each is read, is an error row or refuses the job, unless it holds no data."""

import re
from collections import defaultdict
from pathlib import Path

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.formats import READERS, ROW_ENDINGS, ending

_LITTER = re.compile(r"(?i)~\$.*|thumbs\.db|desktop\.ini|_success|readme|licen[sc]e|dataset_(dict|infos?)\.json")
_NOTE = re.compile(r"(?i)(readme|licen[sc]e)\.(txt|md|rst)")
_BESIDE_DATASET = re.compile(r"state\.json|cache-\w+\.arrow")
_JOB_KEY = re.compile(rb"^(tasks|model|input):", re.MULTILINE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")


def choose(files: list[Path], top: Path, is_folder: bool) -> list[Path]:
    """All tables, or texts and files that will be error rows among them. Raises `JobError`."""
    inside = {file: file.relative_to(top) for file in files if not holds_no_data(file)}
    if any("_delta_log" in path.parts for path in inside.values()):
        raise JobError("it is a Delta table, whose files also hold its deleted rows; export it as Parquet")
    tables = [file for file, path in inside.items() if ending(file) in READERS and not (is_folder and _is_marked(path))]
    others = [file for file in inside if not _NOTE.fullmatch(file.name)]
    if tables:
        if others := [file for file in others if ending(file) not in READERS and not _is_marked(inside[file])]:
            raise JobError(
                f"it holds both tables, such as {inside[tables[0]]}, and other files, such as {inside[others[0]]}. "
                f"Pick one kind with a glob such as **/*{tables[0].suffix}, or list the files in 'input'"
            )
        _check_one_split([inside[file] for file in tables])
        return tables
    if any(ending(file) in ROW_ENDINGS for file in others):
        _check_one_split([path.parent for path in inside.values()])
        return list(inside)
    if others := [file for file in others if not _is_marked(inside[file])]:
        known = ", ".join([*READERS, *ROW_ENDINGS])
        raise JobError(
            f"it holds no table or text, only files such as {inside[others[0]]}; the known endings are {known}"
        )
    return []


def holds_no_data(file: Path) -> bool:
    """What a system, a library or a job keeps beside the data."""
    if _BESIDE_DATASET.fullmatch(file.name):
        return file.with_name("dataset_info.json").exists()
    if file.suffix in (".yaml", ".yml"):
        return file.is_file() and bool(_JOB_KEY.search(file.read_bytes()))
    return bool(_LITTER.fullmatch(file.name))


def _is_marked(inside: Path) -> bool:
    """Writers leave markers and unfinished parts under names that start with _. A partition, `_day=1`, is not one."""
    return any(part.startswith("_") and not re.fullmatch(r"_\w*=.*", part) for part in inside.parts)


def _check_one_split(paths: list[Path]) -> None:
    """Splits of one data set have the same path up to the split's name. A partition keeps its split as a column."""
    sets: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for path in dict.fromkeys(paths):
        name = "/".join(part for part in path.parts if "=" not in part).lower()
        for split in _SPLIT.finditer(name):
            sets[name[: split.start()]].setdefault(split[1], path)
    if splits := next((found for found in sets.values() if len(found) > 1), None):
        raise JobError(
            f"it holds several splits: {', '.join(map(str, splits.values()))}. Name one split's file or folder, "
            "or a glob of its files. To merge splits, list each in 'input'"
        )
