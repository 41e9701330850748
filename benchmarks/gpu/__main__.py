"""The GPU benchmark command: `python -m benchmarks.gpu --help`."""

import os
import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch

from benchmarks.gpu.isolation import Failure, Worker
from benchmarks.gpu.kernel import time_kernel
from benchmarks.gpu.labelling import time_labelling
from benchmarks.gpu.report import Report
from benchmarks.gpu.suite import FULL, TINY, Case, Suite
from benchmarks.gpu.trials import BASELINE, OURS, count_need, release, time_contender
from prefixflow.engine.measure.limits import measure_limits
from prefixflow.engine.measure.machine import library_versions

_KERNEL, _LABELLING = "attention alone", "labelling"
_NO_CARD = "a CPU, as a check: no figure is a speed"
_DEADLINES = {
    OURS: 0.36,
    BASELINE: 0.53,
    _LABELLING: 0.68,
    _KERNEL: 0.72,
    "portable": 0.8,
    "cache off": 0.87,
    "generate": 0.92,
    "generate_batch": 1.0,
}
"""As shares of the whole time. What the targets need comes first, and time that one leaves goes to the next."""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.gpu", description="Time the GPU path beside its alternatives.")
    parser.add_argument("--seconds", type=float, default=340, help="time for everything; raise it on a slower card")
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
    limits = worker.attempt(partial(measure_limits, torch.device(suite.device), suite.dtype), start + seconds)
    device = worker.attempt(torch.cuda.get_device_name, start + seconds) if suite.device == "cuda" else _NO_CARD
    if isinstance(limits, Failure):
        sys.exit(f"error: cannot measure the device: {limits.cause}")
    report = Report(
        str(device), limits, library_versions("torch", "transformers", "triton"), {c: count_need(c) for c in cases}
    )
    for name, share in _DEADLINES.items():
        deadline = start + share * seconds
        for case in [Case(suite, suite.models[0], suite.labelled)] if name == _LABELLING else cases:
            print(f"{time.monotonic() - start:3.0f} s: {name}, {case.model.name}, {case.shape}", file=sys.stderr)
            if name == _KERNEL:
                report.kernels[case] = worker.attempt(partial(time_kernel, case), deadline)
            elif name == _LABELLING:
                report.labelling[case] = worker.attempt(partial(time_labelling, case), deadline)
            else:
                report.times[case, name] = worker.attempt(partial(time_contender, name, case), deadline)
        worker.attempt(release, start + seconds)
    return report


if __name__ == "__main__":
    main()
