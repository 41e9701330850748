import sys

import grimp


def test_the_engine_needs_only_what_a_gpu_host_has():
    graph = grimp.build_graph("prefixflow.engine", include_external_packages=True, cache_dir=None)
    libraries = {module.partition(".")[0] for module in graph.modules} - sys.stdlib_module_names - {"prefixflow"}
    assert graph.find_modules_that_directly_import("psutil") == {"prefixflow.engine.memory"}  # Never on Linux.
    assert libraries == {"numpy", "peft", "psutil", "torch", "transformers", "triton"}
