"""Times the engine beside its peers: `python -m benchmarks.throughput`, `.gpu` and `.step_preparation`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

# GPU hosts often have a bare clone and no way to install. There a link to the clone's root stands in for the package,
# in this process and in those that it starts.
if find_spec("prefixflow") is None:
    _links = TemporaryDirectory(prefix="prefixflow-clone-")
    Path(_links.name, "prefixflow").symlink_to(Path(__file__).resolve().parents[1])
    sys.path.append(_links.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _links.name]))
