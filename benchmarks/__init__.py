"""Times the engine beside its peers: `python -m benchmarks.throughput`, `.gpu` and `.step_preparation`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

# GPU hosts often have a bare clone and no way to install. There the clone's root stands in for the package.
if find_spec("prefixflow") is None:
    _spec = ModuleSpec("prefixflow", None)
    _spec.submodule_search_locations = [str(Path(__file__).resolve().parents[1])]
    sys.modules["prefixflow"] = module_from_spec(_spec)
