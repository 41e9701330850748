"""What `top_p` and penalties add to a greedy pick: `python -m benchmarks.sampling --help`."""

import statistics
import time
from argparse import ArgumentParser
from collections.abc import Sequence

import numpy as np
import torch

from prefixflow.engine import Sampling
from prefixflow.engine.decoding.native import pick_natively
from prefixflow.engine.decoding.picking import pick
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.decoding.text import first_pick
from prefixflow.engine.measure.machine import describe_hardware

_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.1}
_SETTINGS = {
    "greedy": Sampling(),
    "top_p": Sampling(temperature=1, top_p=0.9),
    "penalties": Sampling(**_PENALTIES),  # type: ignore[arg-type]
    "both": Sampling(temperature=1, top_p=0.9, **_PENALTIES),  # type: ignore[arg-type]
}
_SPREADS = {"peaked": 4.0, "flat": 1.0}
"""Of normal logits. Nine tenths of the probability lie in about 500 tokens, and in three fifths of all."""
_ANSWER_LENGTHS = (16, 4096)
_TARGET = 3


def seconds_by_setting(logits: torch.Tensor, answered: int, sampler: Sampler, steps: int) -> dict[str, float]:
    """The median step, from the reads to the picks on the host. The settings take turns, on a copy of the logits."""
    (rows, vocabulary), draws = logits.shape, np.random.default_rng(0)
    prompts, copy = draws.integers(vocabulary, size=(rows, 500), dtype=np.int32), logits.clone()
    answers = {name: draws.integers(vocabulary, size=(rows, answered)).tolist() for name in _SETTINGS}
    reads = {name: list(map(first_pick, [own] * rows, prompts, answers[name])) for name, own in _SETTINGS.items()}
    times: dict[str, list[float]] = {name: [] for name in _SETTINGS}
    for _ in range(1 + steps):
        for name in _SETTINGS:
            copy.copy_(logits)[0, 0].item()  # The copy has ended once a number of it has arrived.
            start = time.perf_counter()
            readings, _ = sampler.read(copy, reads[name]).wait()
            times[name].append(time.perf_counter() - start)
            reads[name] = [read.following() for read in reads[name]]
            for answer, reading in zip(answers[name], readings, strict=True):
                answer.append(reading.token)
    # The first step counts the made-up answers whole, where a run would have counted them a token a step.
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__.partition(":")[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--portable", action="store_true", help="plain PyTorch on a CPU too, in place of the C kernel")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--words", type=int, default=150_000)
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args(arguments)
    picker = pick_natively if options.device == "cpu" and not options.portable else pick
    print(torch.cuda.get_device_name(options.device) if "cuda" in options.device else describe_hardware())
    print(f"{options.rows} rows of {options.words:,} logits. What each setting adds, in greedy picks:")
    print(f"{'logits':<8}{'answered':>9}{'greedy, ms':>12}", *(f"{name:>10}" for name in list(_SETTINGS)[1:]))
    worst = 0.0
    for kind, spread in _SPREADS.items():
        logits = spread * torch.randn(options.rows, options.words, generator=torch.Generator().manual_seed(0))
        for answered in _ANSWER_LENGTHS:
            greedy, *others = seconds_by_setting(
                logits.to(options.device), answered, Sampler(picker), options.steps
            ).values()
            added = [seconds / greedy - 1 for seconds in others]
            print(f"{kind:<8}{answered:>9,}{1000 * greedy:>12.1f}", *(f"{ratio:>10.2f}" for ratio in added))
            worst = max(worst, *added)
    print(f"Less than {_TARGET}: {'met' if worst < _TARGET else 'missed'}")


if __name__ == "__main__":
    main()
