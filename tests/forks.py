"""Real processes that start at once, forked from one that has done the slow imports."""

import multiprocessing

# Python has one fork server, which reads this list when the first process starts. So all tests share the list.
_SLOW_IMPORTS = [
    "pandas",
    "prefixflow.cli.app",
    "prefixflow.cli.outcome",
    "prefixflow.pipeline.commands.run",
    "prefixflow.engine.engine",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
]


def fork(target, *arguments, **keywords):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=target, args=arguments, kwargs=keywords)
    process.start()
    return process
