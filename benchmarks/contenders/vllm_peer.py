"""vLLM, loaded once in a process of its own that sleeps between runs."""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders.contender import Run
from benchmarks.errors import BenchmarkError
from benchmarks.workload import Row, Workload

MODES: dict[str, dict[str, object]] = {
    "vllm-eager": {"enforce_eager": True, "block_size": 32},
    "vllm-compiled": {},
}
"""On a CPU the first is vLLM's best where prompts are shared, and the second where they are not."""

_WORKER = Path(__file__).with_name("vllm_worker.py")


class ConstrainedRow(NamedTuple):
    prompt: list[int]
    max_tokens: int
    constraint: dict[str, Any]
    """The arguments of vLLM's `StructuredOutputsParams`: `choice` or `json`."""


class TextRun(NamedTuple):
    seconds: float
    computed_tokens: int
    answers: list[str | None]
    """In the rows' order. None where a row failed."""


class VllmPeer:
    shares_prefixes = True

    def __init__(
        self,
        mode: str,
        python: Path,
        model: str,
        window: int,
        kv_gib: int,
        *,
        dtype: str = "float32",
        tokenizer: bool = False,
    ) -> None:
        """Only `run_constrained` needs the model's tokenizer."""
        self.name = mode
        settings = {"model": model, "dtype": dtype, "max_model_len": window, "skip_tokenizer_init": not tokenizer}
        try:
            self._process = subprocess.Popen(
                [python, _WORKER, json.dumps(settings | MODES[mode])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_environment(kv_gib),
                text=True,
            )
        except OSError as error:
            raise BenchmarkError(f"cannot start {python}: {error.strerror}. --vllm takes a Python with vLLM") from error

    def version(self) -> str:
        """vLLM's version. Returns once the model is loaded."""
        return str(self._ask({"ask": "version"}))

    def run(self, workload: Workload) -> Run:
        return Run(**self._ask_sorted("run", workload.rows, end_tokens=sorted(workload.end_tokens)))

    def run_constrained(self, rows: Sequence[ConstrainedRow]) -> TextRun:
        """Compiled grammars outlast a run, though the prefix cache does not."""
        return TextRun(**self._ask_sorted("run_constrained", rows))

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask_sorted(self, ask: str, rows: Sequence[Row | ConstrainedRow], **rest: object) -> Any:
        # Sorted rows give its cache the most hits. The sorting is not charged to it.
        order = sorted(range(len(rows)), key=lambda index: (rows[index].prompt, rows[index].max_tokens))
        reply = self._ask({"ask": ask, "rows": [rows[index] for index in order], **rest})
        return reply | {"answers": [answer for _, answer in sorted(zip(order, reply["answers"], strict=True))]}

    def _ask(self, question: dict[str, object]) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # A worker that has died gives no reply, which is reported below.
            print(json.dumps(question), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise BenchmarkError(f"{self.name} ended with status {self._process.wait()}; its output above says why")
        return json.loads(reply)


def _environment(kv_gib: int) -> dict[str, str]:
    cores = sorted(os.sched_getaffinity(0))
    return os.environ | {
        # Nothing leaves the machine: the weights are already on disk.
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # One process with every core, as prefixflow has. By default vLLM keeps a core back for its front end.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in cores),
        "VLLM_CPU_KVCACHE_SPACE": str(kv_gib),
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
