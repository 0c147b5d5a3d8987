"""Checkpoints that come from a hub, which is played by a server on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from commands import samebits

ADVICE = "Access to model maker/model is restricted. You must have access to it and be authenticated. Please log in."


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves the repository maker/model. `server.revisions` maps each branch to its files' contents by name."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").removeprefix("/maker/model")
        _, kind, revision, name = (path or "/revision/main").split("/", 3) + [""] * (3 - (path or "//").count("/"))
        known = {key: branch for branch in self.server.revisions for key in (branch, commit_of(branch))}
        if revision not in known:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, commit = self.server.revisions[known[revision]], commit_of(known[revision])
        if kind == "revision":
            listing = {"id": "maker/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode())
        if kind == "tree":
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            return self.reply(200, json.dumps(listing).encode())
        if self.server.gated:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE})
        self.server.asked_for.add(name)
        return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.gated, server.asked_for = {}, False, set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_gated_repository_comes_with_the_advice_to_log_in(hub, tmp_path):
    hub.revisions["main"], hub.gated = {"config.json": b"{}"}, True
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    run = samebits(tmp_path, "verify", "maker/model", **variables, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", no_proxy="*")
    run.assert_refused("gated", "Please log in")
