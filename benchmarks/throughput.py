"""The benchmark command: `python -m benchmarks.throughput --help`."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.contenders.contender import Contender
from benchmarks.contenders.prefixflow_engine import PrefixflowEngine
from benchmarks.contenders.transformers_generate import TransformersGenerate
from benchmarks.contenders.vllm_peer import MODES, VllmPeer
from benchmarks.errors import BenchmarkError
from benchmarks.options import parse_options
from benchmarks.race import run_race
from benchmarks.report import Report
from benchmarks.shapes import make_workload
from benchmarks.tables import read_workload
from benchmarks.workload import Workload
from prefixflow.engine import EngineError
from prefixflow.engine.measure.ceiling import measure_ceiling
from prefixflow.engine.measure.machine import describe_hardware, library_versions
from prefixflow.engine.models.config import context_window, end_tokens
from prefixflow.engine.models.loading import load_config, load_model

_VLLM_WINDOW_STEP = 4096


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    try:
        report = _benchmark(options)
    except (BenchmarkError, EngineError) as error:
        sys.exit(f"error: {error}")
    print(report.as_text())
    if options.json:
        options.json.write_text(report.as_json() + "\n")


def _benchmark(options: Namespace) -> Report:
    model = _model(options)
    workloads = _workloads(options, model)
    versions = library_versions("prefixflow", "torch", "transformers")
    ours = PrefixflowEngine(model, options.kv_gib, share=True)
    versions["prefixflow"] += f" ({ours.attention} attention)"
    contenders: list[Contender] = [ours]
    if "cache-off" not in options.skip:
        contenders.append(PrefixflowEngine(model, options.kv_gib, share=False))
    if "transformers" not in options.skip:
        contenders.append(TransformersGenerate(model))
    with ExitStack() as stack:
        for mode in MODES:
            if options.vllm and mode not in options.skip:
                print(f"Loading {mode}", file=sys.stderr)
                peer = _start_vllm(mode, options, model, workloads, stack)
                versions["vLLM"] = peer.version()
                contenders.append(peer)
        # Measured around every race, so that one slow spell of the machine cannot lower it.
        ceiling, races = measure_ceiling(model.dtype), []
        for workload in workloads:
            races.append(run_race(model, workload, contenders, options.repeats, options.sample_tokens))
            ceiling = max(ceiling, measure_ceiling(model.dtype))
    name = f"{options.model} with random weights" if options.random_weights else options.model
    return Report(f"{name}, {options.dtype}", describe_hardware(), versions, options.repeats, ceiling, races)


def _model(options: Namespace) -> PreTrainedModel:
    if not options.random_weights:
        return load_model(options.model, None, torch.device("cpu"), options.dtype)
    torch.manual_seed(0)
    config = load_config(options.model, None)
    stored = config.dtype or torch.float32
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
    for weight in model.parameters():  # The numbers that a checkpoint with this config could hold.
        weight.data.copy_(weight.data.to(stored))
    model.eval()
    return model


def _workloads(options: Namespace, model: PreTrainedModel) -> list[Workload]:
    vocabulary, window = model.config.get_text_config().vocab_size, context_window(model.config)
    workloads = [read_workload(path, options.model, options.new_tokens, end_tokens(model)) for path in options.tables]
    workloads += [make_workload(shape, options.new_tokens, vocabulary) for shape in options.shape]
    for workload in workloads:
        if window and workload.window > window:
            raise BenchmarkError(f"{workload.name} has a row of {workload.window:,} tokens; the window is {window:,}")
    return workloads


def _start_vllm(
    mode: str, options: Namespace, model: PreTrainedModel, workloads: list[Workload], stack: ExitStack
) -> VllmPeer:
    weights = options.model
    if options.random_weights:
        weights = stack.enter_context(tempfile.TemporaryDirectory())
        model.save_pretrained(weights)
    # The window is part of the key of vLLM's compile cache, so it goes up in steps.
    window = -(-max(workload.window for workload in workloads) // _VLLM_WINDOW_STEP) * _VLLM_WINDOW_STEP
    window = min(window, context_window(model.config) or window)
    return stack.enter_context(
        closing(VllmPeer(mode, options.vllm, weights, window, options.kv_gib, dtype=options.dtype))
    )


if __name__ == "__main__":
    main()
