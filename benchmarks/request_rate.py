"""How many requests a second one core sends to a server that answers at once: `python -m benchmarks.request_rate`."""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import psutil

_USAGE = {"prompt_tokens": 200, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 190}}
_REPLY = json.dumps({"choices": [{"message": {"content": "late"}, "finish_reason": "stop"}], "usage": _USAGE}).encode()
_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(_REPLY), _REPLY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000])
    sizes, (first, *others) = parser.parse_args().rows, sorted(os.sched_getaffinity(0))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        os.sched_setaffinity(0, others or [first])
        Process(target=_serve, args=(listener,), daemon=True).start()
        os.sched_setaffinity(0, [first])
        for rows in sizes:
            with TemporaryDirectory() as folder:
                _run(Path(folder), rows, listener.getsockname()[1])


def _serve(listener: socket.socket) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
            elif line == b"\r\n":
                await reader.readexactly(length)
                writer.write(_RESPONSE)

    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(serve())


def _run(folder: Path, rows: int, port: int) -> None:
    texts = [f"Parcel {row} has not come." for row in range(rows)]
    pl.DataFrame({"text": texts}).write_parquet(folder / "rows.parquet")
    job = {"model": "any", "server": f"http://127.0.0.1:{port}/v1", "input": "rows.parquet"}
    tasks = {"topic": {"prompt": "{{ text }}", "labels": ["late", "lost"]}}
    (folder / "job.yaml").write_text(json.dumps(job | {"system": "Sort each ticket with care. " * 30, "tasks": tasks}))
    command = ["-m", "prefixflow.cli", "run", "job.yaml", "-o", "run", "--no-prefect", "--cache-dir", "cache"]
    child = subprocess.Popen([sys.executable, *command], cwd=folder, stdout=subprocess.DEVNULL)
    sizes = []
    while child.poll() is None:
        if any(folder.glob("run/work/round-0/answers-*")) and not any(folder.glob("run/*results*")):
            sizes.append(psutil.Process(child.pid).memory_info().rss / 1e6)
        time.sleep(0.5)
    if child.returncode:
        sys.exit("the run failed")
    seconds = json.loads((folder / "run" / "summary.json").read_text())["seconds"]
    rates = f"{rows / seconds['engine']:,.0f} a second while sending, {rows / seconds['total']:,.0f} over the run"
    memory = f"{max(sizes[: len(sizes) // 2]):,.0f} MB in the first half of sending, {max(sizes):,.0f} MB in all"
    print(f"{rows:,} requests: {rates}; {memory}")


if __name__ == "__main__":
    main()
