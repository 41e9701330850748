"""The script that vLLM's own Python runs: one JSON question a line in, one JSON reply a line out.

That Python need not have prefixflow, and prefixflow's has no vLLM, so this file imports nothing of the project and
takes vLLM by name.
"""

import json
import os
import sys
import time
from importlib import import_module
from typing import Any


def serve(settings: dict[str, Any]) -> None:
    # vLLM and its compilers print to standard output, so the replies get a copy of it that they cannot reach.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    vllm = import_module("vllm")
    llm = vllm.LLM(
        dtype="float32",
        enable_prefix_caching=True,
        skip_tokenizer_init=True,
        generation_config="vllm",
        use_tqdm_on_load=False,
        **settings,
    )
    for line in sys.stdin:
        question = json.loads(line)
        reply = vllm.__version__ if question["ask"] == "version" else _run(vllm, llm, question)
        print(json.dumps(reply), file=replies, flush=True)


def _run(vllm: Any, llm: Any, question: dict[str, Any]) -> dict[str, object]:
    greedy = {"temperature": 0, "detokenize": False, "ignore_eos": True, "stop_token_ids": question["end_tokens"]}
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in question["rows"]]
    sampling = [vllm.SamplingParams(max_tokens=limit, **greedy) for _, limit in question["rows"]]
    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache")
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    return {
        "seconds": time.perf_counter() - start,
        "computed_tokens": sum(len(result.prompt_token_ids) - result.num_cached_tokens for result in results),
        "answers": [list(result.outputs[0].token_ids) for result in results],
    }


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
