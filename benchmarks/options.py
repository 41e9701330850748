"""The benchmark's command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contenders.vllm_peer import MODES

_USUAL_SHAPES = ("2082x1,22x128:8", "690x6,17x15:16", "24x1,188x32:32", "500x1,30x32:200")
"""Few-shot labelling, questions on documents, nothing shared, and long answers."""


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.throughput",
        description="Time prefixflow beside its peers on the same token ids, on the CPU. "
        "Without a table or a shape, it makes four workloads from a seed.",
    )
    add = parser.add_argument
    add("tables", nargs="*", type=Path, metavar="TABLE", help="Parquet with `messages` or `prompt`, and `max_tokens`")
    add(
        "--shape",
        action="append",
        default=[],
        help="make a workload: TOKENSxFANOUT for each level of its tree, as in 2000x1,300x8,20x4; may be repeated",
    )
    add(
        "--new-tokens",
        type=positive,
        default=16,
        metavar="N",
        help="the length of a shape's answers, and the limit for rows without `max_tokens` (default: %(default)s)",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder (default: %(default)s)")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="for all contenders (default: %(default)s)")
    add("--random-weights", action="store_true", help="read only the model's config; --model may be a config.json")
    add("--vllm", type=Path, metavar="PYTHON", help="a Python that has vLLM, to time it eager and compiled")
    add(
        "--skip",
        action="append",
        default=[],
        choices=["cache-off", "transformers", *MODES],
        help="leave a contender out; may be repeated",
    )
    add("--repeats", type=positive, default=1, metavar="N", help="rounds to take the median of (default: %(default)s)")
    add(
        "--sample-tokens",
        type=positive,
        default=16_384,
        metavar="N",
        help="cache-off and transformers run about this many prompt tokens, then extrapolate (default: %(default)s)",
    )
    add("--kv-gib", type=positive, default=4, metavar="N", help="KV memory for each engine (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args(arguments)
    if not options.tables and not options.shape:
        options.shape = list(_USUAL_SHAPES)
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
