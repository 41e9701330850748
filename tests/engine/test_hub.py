"""The hub gets requests for files, and nothing more."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from tests.tiny import build_model

_PROGRAM = """
import huggingface_hub.constants, torch, transformers.modeling_utils
from prefixflow.engine.models.loading import load_model

transformers.modeling_utils.auto_conversion = lambda *_, **__: print("conversion")
load_model("owner/old", None, torch.device("cpu"), None)
"""


def test_a_model_of_bin_weights_loads_without_telemetry_or_a_conversion(tmp_path):
    model, requests = build_model(), []
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, self.headers["User-Agent"]))
            file = tmp_path / self.path.rpartition("/")[2]
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        plain = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "DISABLE_", "DO_NOT_TRACK"))}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment = plain | own | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", _PROGRAM], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert all("owner/old" in path and "agent/" not in agent for path, agent in requests), requests
    assert any("telemetry/off" in agent for _, agent in requests)
