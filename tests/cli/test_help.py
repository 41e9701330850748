import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from typer import Context
from typer.main import get_command

from prefixflow.cli.app import app

COMMANDS_PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
GENERATED = re.compile(r"(?<=<!-- From the command's help. -->\n).*?(?=\n<!-- End. -->)", re.DOTALL)


def commands_of(group, above=""):
    for name, command in group.commands.items():
        yield from commands_of(command, f"{name} ") if hasattr(command, "commands") else [(above + name, command)]


def help_tables():
    """Each command, and then each option once, with the commands that have it."""
    commands, options = ["| Command | What it does |", "| --- | --- |"], {}
    for name, command in commands_of(get_command(app)):
        context = Context(command)
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        commands.append(f"| `{' '.join([name, *arguments])}` | {' '.join(command.help.split())} |")
        for each in command.params:
            if each.param_type_name == "option" and (record := each.get_help_record(context)):
                options.setdefault(record, []).append(name)
    rows = [
        (f"`{option}`", " ".join(text.split()).replace("<", "&lt;"), ", ".join(names))
        for (option, text), names in options.items()
    ]
    rows = [f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in rows]
    return "\n".join([*commands, "", "| Option | Meaning | Commands |", "| --- | --- | --- |", *rows])


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "prefixflow.cli", "run", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "--kv-memory" in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "prefect", "pyarrow", "torch", "transformers"}


def test_version_is_the_installed_one(prefixflow):
    assert prefixflow("--version") == (0, f"prefixflow {metadata.version('prefixflow')}\n", "")


def test_the_commands_page_has_the_current_help():
    page, replaced = GENERATED.subn(lambda _: help_tables(), COMMANDS_PAGE.read_text())
    if os.environ.get("UPDATE_DOCS"):
        COMMANDS_PAGE.write_text(page)
    assert replaced == 1
    assert COMMANDS_PAGE.read_text() == page, "UPDATE_DOCS=1 pytest tests/cli/test_help.py rewrites the page"
