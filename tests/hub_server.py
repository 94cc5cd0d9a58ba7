"""A stand-in for the Hugging Face hub on 127.0.0.1, for tests that go through the real client.

    with serve_hub(monkeypatch, tmp_path) as server:
        server.publish_weights("movi_a", path.read_bytes(), monkeypatch)

Programs that a test starts inherit the endpoint through the environment. `offline` gives a closed port instead.
"""

import contextlib
import hashlib
import http.server
import socket
import threading
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from rigidformer_jax.data.sources import hub


class HubServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}  # URL path: (revision, content)
        self.downloads = []  # the names of the files that were asked for with GET
        self.cut_off = set()  # names of files whose transfer breaks halfway
        self.heads = []  # the names of the files that were asked for with HEAD
        self.troubles = {}  # name: how the next HEAD requests for it end, as statuses, or None for no answer

    def publish(self, repository, filename, content):
        prefix = "/datasets" if repository.repo_type == "dataset" else ""
        path = f"{prefix}/{repository.repo_id}/resolve/{repository.revision}/{filename}"
        self.files[path] = (repository.revision, content)

    def publish_dataset(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.publish(hub.DATASET, path.relative_to(folder).as_posix(), path.read_bytes())

    def publish_weights(self, name, content, monkeypatch):
        """Serves `content` as the official weights, and pins its checksum in this process."""
        pinned = hub.WEIGHTS[name]._replace(sha256=hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(hub.WEIGHTS, name, pinned)
        self.publish(hub.MODEL, pinned.filename, content)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/resolve/")[2].partition("/")[2]
        self.server.heads.append(name)
        if not self.server.troubles.get(name):
            self._send_headers()
        elif status := self.server.troubles[name].pop(0):
            self.send_error(status)
        else:
            self.rfile.read()  # until the client gives up

    def do_GET(self):
        if found := self._send_headers():
            name, content = found
            self.server.downloads.append(name)
            if name in self.server.cut_off:
                # Attempts to resume get nothing, or else the client would go on for ever.
                content = content[: len(content) // 2] if self.server.downloads.count(name) == 1 else b""
            self.wfile.write(content)

    def _send_headers(self):
        path = unquote(urlsplit(self.path).path)
        if path not in self.server.files:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None
        revision, content = self.server.files[path]
        self.send_response(200)
        self.send_header("X-Repo-Commit", revision)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return path.partition(f"{revision}/")[2], content

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve_hub(monkeypatch, folder):
    """Runs an empty hub, and points the client at it with its cache in `folder`."""
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        _point_client_at(server.server_port, monkeypatch, folder)
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def offline(monkeypatch, folder):
    """Points the client at a port that refuses connections. It stays bound, so that nothing else can take it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _point_client_at(closed.getsockname()[1], monkeypatch, folder)
        yield


def _point_client_at(port, monkeypatch, folder):
    endpoint, home = f"http://127.0.0.1:{port}", folder / "huggingface"
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "NO_PROXY": "127.0.0.1"}
    switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in (variables | switches).items():
        monkeypatch.setenv(name, str(value))
    # The client read the environment when it was imported.
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
    }
    for name, value in (settings | switches).items():
        monkeypatch.setattr(constants, name, value)
