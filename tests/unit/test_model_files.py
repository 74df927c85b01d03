"""A model comes from a mirror of the hub through the real client."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

COMMIT = "1" * 40


def mirror_without_listing(model, names_errors):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = model / self.path.rpartition("/")[2]
            if "/resolve/" in self.path:
                body = file.read_bytes() if file.is_file() else None
            else:
                body = None if "/tree/" in self.path else json.dumps({"id": "some/model", "sha": COMMIT}).encode()
            self.send_response(404 if body is None else 200)
            if body is None and names_errors:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@pytest.mark.parametrize("names_errors", [True, False])
def test_a_mirror_that_lists_no_files_supplies_the_tokenizer_and_later_the_weights(tiny, tmp_path, names_errors):
    program = (
        "from agl_ray.model.files import has_weights, model_folder\n"
        "assert not has_weights(model_folder('some/model', weights=False))\n"
        "print(model_folder('some/model'))"
    )
    with mirror_without_listing(tiny(), names_errors) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        hub |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    fetched = {file.name: file.read_bytes() for file in Path(done.stdout.strip()).iterdir()}
    assert fetched == {file.name: file.read_bytes() for file in tiny().iterdir()}
