import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from prefixflow.cli.app import app

COMMANDS_PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
HELP_BLOCK = re.compile(r"```text\n\$ prefixflow ((?:\w+ )*)--help\n.*?```", re.DOTALL)


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "prefixflow.cli", "run", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "--kv-memory" in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "prefect", "pyarrow", "torch", "transformers"}


def test_version_is_the_installed_one(prefixflow):
    assert prefixflow("--version") == (0, f"prefixflow {metadata.version('prefixflow')}\n", "")


def test_the_commands_page_shows_the_current_help_of_every_command(prefixflow):
    def current(block: re.Match[str]) -> str:
        return f"```text\n$ prefixflow {block[1]}--help\n{prefixflow(*block[1].split(), '--help').out}```"

    page = HELP_BLOCK.sub(current, COMMANDS_PAGE.read_text())
    if os.environ.get("UPDATE_DOCS"):
        COMMANDS_PAGE.write_text(page)
    assert COMMANDS_PAGE.read_text() == page, "UPDATE_DOCS=1 pytest tests/cli/test_help.py rewrites the page"
    documented = {name.strip() for name in HELP_BLOCK.findall(page)}
    assert documented >= {command.callback.__name__ for command in app.registered_commands}
