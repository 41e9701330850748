"""The GPU benchmark command: `python -m benchmarks.gpu --help`."""

import os
import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch

from benchmarks.gpu.card import measure_card
from benchmarks.gpu.isolation import Failure, Worker
from benchmarks.gpu.kernel import time_kernel
from benchmarks.gpu.report import Report
from benchmarks.gpu.suite import FULL, TINY, Case, Suite
from benchmarks.gpu.trials import BASELINE, OURS, count_need, release, time_contender
from benchmarks.machine import library_versions

_KERNEL = "attention alone"
_DEADLINES = {
    OURS: 0.42,
    BASELINE: 0.62,
    _KERNEL: 0.66,
    "portable": 0.76,
    "cache off": 0.84,
    "generate": 0.9,
    "generate_batch": 1.0,
}
"""As shares of the whole time. What the targets need comes first, and time that one leaves goes to the next."""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.gpu", description="Time the GPU path beside its alternatives.")
    parser.add_argument("--seconds", type=float, default=285, help="time for everything; raise it on a slower card")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself on a CPU; measures nothing")
    options = parser.parse_args(arguments)
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"  # For the worker, which runs the kernels.
    elif not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no CUDA device. --tiny checks the benchmark itself on a CPU.")
    with closing(Worker()) as worker:
        print(_benchmark(TINY if options.tiny else FULL, worker, options.seconds).as_text())


def _benchmark(suite: Suite, worker: Worker, seconds: float) -> Report:
    start = time.monotonic()
    cases = [Case(suite, model, shape) for model in suite.models for shape in suite.shapes]
    card = worker.attempt(partial(measure_card, suite), start + seconds)
    if isinstance(card, Failure):
        sys.exit(f"error: cannot measure the device: {card.cause}")
    report = Report(card, library_versions("torch", "transformers", "triton"), {c: count_need(c) for c in cases})
    for name, share in _DEADLINES.items():
        deadline = start + share * seconds
        for case in cases:
            print(f"{time.monotonic() - start:3.0f} s: {name}, {case.model.name}, {case.shape}", file=sys.stderr)
            if name == _KERNEL:
                report.kernels[case] = worker.attempt(partial(time_kernel, case), deadline)
            else:
                report.times[case, name] = worker.attempt(partial(time_contender, name, case), deadline)
        worker.attempt(release, start + seconds)
    return report


if __name__ == "__main__":
    main()
