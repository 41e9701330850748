"""The `prefixflow` command: options in, exit status out.

Nothing here imports the other packages until a command runs, which keeps `--help` fast.
"""

import signal
import sys


def main() -> None:
    try:
        from prefixflow.cli.app import start  # Here, so that Ctrl-C during the imports prints no traceback.

        start()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
