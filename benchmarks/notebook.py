"""What a second `Session.run` of ten rows with a changed prompt takes beyond its engine time, in a Jupyter kernel."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from jupyter_client.manager import run_kernel

_CELL = """
import time
from prefixflow.pipeline import Job, Session

session = globals().get("session") or Session()
job = Job.from_file({job!r})
for name, task in job.tasks.items():
    job.tasks[name] = task.model_copy(update={{"prompt": task.prompt + {ending!r}}})
started = time.perf_counter()
result = session.run(job, limit=10, cache_dir="cache")
seconds, engine = time.perf_counter() - started, result.summary["seconds"]["engine"]
print(f"{{seconds:.2f}} s, of which {{seconds - engine:.2f}} s outside the engine")
result
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    job = str(parser.parse_args().job.absolute())
    with TemporaryDirectory() as folder, run_kernel(cwd=folder) as kernel:
        for ending in ("", " Which is it?"):
            kernel.execute_interactive(_CELL.format(job=job, ending=ending))  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
