"""The `prefixflow` command: options in, exit status out.

Nothing here imports the other packages until a command runs, which keeps `--help` fast.
"""

from prefixflow.cli.app import main

__all__ = ["main"]
