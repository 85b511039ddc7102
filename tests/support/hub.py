"""A small local server that the real hub client takes for the hub. It has one repository."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPO, COMMIT = "owner/model", "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        hub.awake.wait()
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        files = {p.relative_to(hub.folder).as_posix(): p for p in hub.folder.rglob("*.*")}
        if hub.failure:
            self.reply(*hub.failure)
        elif path == f"/api/models/{REPO}":
            siblings = [{"rfilename": n, "size": p.stat().st_size} for n, p in files.items()]
            self.reply(200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode())
        elif name not in files:
            self.reply(404, b"", "RepoNotFound")
        elif name in hub.refusals:
            self.reply(403, b"", hub.refusals[name])
        elif self.headers["Range"] and hub.has_ranges is None:  # False ignores them instead
            self.reply(416, b"")
        elif span := self.headers["Range"]:
            data = files[name].read_bytes()
            start, last = map(int, span.removeprefix("bytes=").split("-"))
            part = data[start : last + 1] if hub.has_ranges else data
            hub.ranged[name] += len(part)
            span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            self.reply(*(206, part, "", "", span) if hub.has_ranges else (200, part))
        else:
            if self.command == "GET":
                hub.sent.append(name)
            self.reply(200, files[name].read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body, error_code="", message="", content_range=None):
        self.send_response(status)
        if content_range:
            self.send_header("Content-Range", content_range)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Error-Message", message)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.cache = tmp_path / "repo", tmp_path / "cache"
    server.folder.mkdir()
    server.requests, server.sent, server.refusals, server.awake = 0, [], {}, threading.Event()
    server.has_ranges, server.ranged = True, Counter()  # bytes sent of each file, in ranges
    server.failure = None  # the reply to every request
    server.awake.set()
    server.handle_error = lambda *_: None  # clients that gave up
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.awake.set()
    server.shutdown()
    server.server_close()
