"""The arguments that commands share. The pipeline checks their values, for the command and for Python alike."""

from typing import Annotated, Any

from typer import Argument, Option

JobPath = Annotated[str, Argument(metavar="JOB", help="A YAML job file, or a table with a prompt or messages column.")]
RunPath = Annotated[str, Argument(metavar="RUN", help="A run folder or URL, finished or not.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Output = Annotated[
    str | None,
    Option("-o", "--output", metavar="DIR", help="The run folder or URL. Default: runs/<job name>-<fingerprint>."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that is in the run folder.")]
Model = Annotated[str | None, Option(metavar="NAME", help="A hub name or a folder, in place of the job's model.")]
Server = Annotated[
    str | None, Option(metavar="URL", help="A URL, openai or anthropic, in place of the job's server; or local.")
]
MaxCost = Annotated[
    float | None, Option(metavar="USD", help="Stop, with exit status 4, before a server could have billed more in all.")
]
Input = Annotated[str | None, Option(metavar="PATH", help="A file, folder, glob or URL, in place of the job's input.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The input's encoding, such as cp1252. Default: UTF-8.")]
Separator = Annotated[
    str | None, Option(metavar="CHAR", help="What separates a CSV file's cells, such as ';' or tab. Default: detected.")
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet to read, if the workbook has several.")]
Limit = Annotated[int | None, Option(metavar="N", help="Use only the first N rows.")]
Sample = Annotated[int | None, Option(metavar="N", help="Use only N rows, picked by a fixed seed.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="The most tokens in an answer.")]
Raw = Annotated[bool, Option("--raw", help="Send a table's prompt column as written, with no chat template.")]
Date = Annotated[
    str | None, Option(metavar="DAY", help="The date that templates and paths see, such as 2026-01-31. Default: today.")
]
Cache = Annotated[
    str | None,
    Option(
        metavar="off|prefix|all",
        help="off reuses nothing; prefix computes each shared token once; all adds duplicates, and results and "
        "prefixes from earlier runs. Default: all.",
    ),
]
CacheDir = Annotated[str | None, Option(metavar="DIR", help="Where the caches are. Default: the user's cache folder.")]
CacheSize = Annotated[str | None, Option(metavar="SIZE", help="The most that the caches may hold. Default: 10GB.")]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. Default: cuda if there is a card, else cpu.")
]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="float32, bfloat16 or float16. Default: float32 on a CPU, and 16 bits on a GPU."),
]
Attention = Annotated[
    str | None,
    Option(metavar="NAME", help="auto, portable, native (CPU) or triton (GPU). Default: auto, the fastest that works."),
]
KvMemory = Annotated[
    str | None, Option(metavar="SIZE", help="The KV pool's size, such as 512MB. Default: sized from free memory.")
]
ShardRows = Annotated[int | None, Option(metavar="N", help="Requests in a shard. Default: sized from the work.")]
Isolate = Annotated[
    str | None,
    Option(
        metavar="auto|on|off",
        help="Run the engine in a child process, so that a crash costs only a retry. Default: auto, on for a GPU.",
    ),
]
Workers = Annotated[
    int | None, Option(metavar="N", help="Engines, one for each GPU or share of the CPU cores, on Ray. Default: 1.")
]
RayAddress = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Ray cluster to join, as auto or HOST:PORT. Default: a local Ray.")
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Run the failed rows again, and keep the others.")]
MaxFailed = Annotated[
    str | None, Option(metavar="N|P%", help="How many rows may fail before the exit status is 3. Default: 0.")
]
Export = Annotated[
    list[str] | None, Option(metavar="jsonl|csv|xlsx", help="Also write the results in this format. May be repeated.")
]
Flat = Annotated[
    bool, Option("--flat", help="In csv and xlsx, give each field a column, with its page and quote beside it.")
]
Price = Annotated[
    list[str] | None,
    Option(metavar="PROVIDER:MODEL", help="Price the job there, or by a YAML file of rates. May be repeated."),
]
HourlyPrice = Annotated[float | None, Option(metavar="USD", help="What an hour of this machine costs.")]


def given(**options: object) -> dict[str, Any]:
    """The options that the user gave, so that defaults live in the pipeline alone."""
    return {name: value for name, value in options.items() if value is not None and value is not False}
