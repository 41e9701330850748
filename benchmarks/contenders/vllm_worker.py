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
        enable_prefix_caching=True,
        generation_config="vllm",
        use_tqdm_on_load=False,
        **settings,
    )
    for line in sys.stdin:
        question = json.loads(line)
        reply = vllm.__version__ if question["ask"] == "version" else _ASKS[question["ask"]](vllm, llm, question)
        print(json.dumps(reply), file=replies, flush=True)


def _run(vllm: Any, llm: Any, question: dict[str, Any]) -> dict[str, Any]:
    greedy = {"temperature": 0, "detokenize": False, "ignore_eos": True, "stop_token_ids": question["end_tokens"]}
    sampling = [vllm.SamplingParams(max_tokens=limit, **greedy) for _, limit in question["rows"]]
    return _generate(llm, question["rows"], sampling)


def _run_constrained(vllm: Any, llm: Any, question: dict[str, Any]) -> dict[str, Any]:
    # Its default leaves JSON's spacing free. `disable_any_whitespace` would forbid the spaces that the examples have.
    outputs = vllm.sampling_params.StructuredOutputsParams
    sampling = [
        vllm.SamplingParams(max_tokens=limit, temperature=0, detokenize=False, structured_outputs=outputs(**constraint))
        for _, limit, constraint in question["rows"]
    ]
    run, tokenizer = _generate(llm, question["rows"], sampling), llm.get_tokenizer()
    return run | {"answers": [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in run["answers"]]}


def _generate(llm: Any, rows: list[list[Any]], sampling: list[Any]) -> dict[str, Any]:
    prompts = [{"prompt_token_ids": prompt} for prompt, *_ in rows]
    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache")
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    return {
        "seconds": time.perf_counter() - start,
        "computed_tokens": sum(len(result.prompt_token_ids) - result.num_cached_tokens for result in results),
        "answers": [list(result.outputs[0].token_ids) for result in results],
    }


_ASKS = {"run": _run, "run_constrained": _run_constrained}

if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
