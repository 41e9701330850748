"""`prefixflow doctor`, for a host that has only the engine's libraries."""

import signal
import sys
from argparse import ArgumentParser

from prefixflow.engine.doctor.findings import Subject
from prefixflow.engine.doctor.report import print_report

if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m prefixflow.engine.doctor", description="Check this machine.")
    parser.add_argument("--model", metavar="NAME", help="a hub name or a folder; by default random weights")
    parser.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    try:
        sys.exit(0 if print_report(Subject(options.model, options.device), options.json) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
