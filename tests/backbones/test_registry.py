import hashlib
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from veduta.backbones.registry import PRETRAINED_SPECS, download_weights
from veduta.runtime.errors import BackboneError


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the tiny network, which fails the registered checksums."""

    def do_HEAD(self):
        content = (self.server.directory / self.path.rpartition("/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", PRETRAINED_SPECS["siglip"].revision)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def run_sort_with_mock_hub(port, stripes, tmp_path):
    hub_variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": tmp_path,
        "VEDUTA_CACHE": tmp_path,
    }
    # The library would wait 23 seconds in all between its retries.
    program = "import time; time.sleep = id; from veduta.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", program, "sort", stripes, "--classes", "red,blue"],
        env={key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        | hub_variables | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        capture_output=True, text=True,
    )  # fmt: skip
    assert process.returncode == 1 and not process.stdout
    return process.stderr.splitlines()


def test_connection_failure_prints_a_one_line_error(stripes, tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        notice, error = run_sort_with_mock_hub(bound_socket.getsockname()[1], stripes, tmp_path)
    assert "(815 MB)" in notice and "check the connection" in error


def test_corrupt_download_is_deleted(stripes, siglip_directory, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.directory = siglip_directory
        threading.Thread(target=server.serve_forever, daemon=True).start()
        _, error = run_sort_with_mock_hub(server.server_port, stripes, tmp_path)
        server.shutdown()
    assert "was damaged, and is deleted: run it again" in error
    assert not list(tmp_path.rglob("model.safetensors"))


def test_offline_error_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BackboneError, match="HF_HUB_OFFLINE forbids"):
        download_weights(PRETRAINED_SPECS["mobilenet"])
