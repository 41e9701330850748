"""vLLM, loaded once in a process of its own that sleeps between runs."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.contenders.contender import Run
from benchmarks.errors import BenchmarkError
from benchmarks.workload import Workload

MODES: dict[str, dict[str, object]] = {
    "vllm-eager": {"enforce_eager": True, "block_size": 32},
    "vllm-compiled": {},
}
"""On a CPU the first is vLLM's best where prompts are shared, and the second where they are not."""

_WORKER = Path(__file__).with_name("vllm_worker.py")


class VllmPeer:
    shares_prefixes = True

    def __init__(self, mode: str, python: Path, model: str, window: int, kv_gib: int) -> None:
        self.name = mode
        settings = {"model": model, "max_model_len": window, **MODES[mode]}
        try:
            self._process = subprocess.Popen(
                [python, _WORKER, json.dumps(settings)],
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
        # Sorted rows give its cache the most hits. The sorting is not charged to it.
        order = sorted(range(len(workload.rows)), key=workload.rows.__getitem__)
        rows = workload.take(order).rows
        run = Run(**self._ask({"ask": "run", "rows": rows, "end_tokens": sorted(workload.end_tokens)}))
        return run._replace(answers=[answer for _, answer in sorted(zip(order, run.answers, strict=True))])

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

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
