"""Checkpoints that come from a hub, which is played by a server on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub.constants
import pytest

from commands import samebits
from samebits import InputError, read_checkpoint
from verifying import llama, verified

ADVICE = "Access to model maker/model is restricted. You must have access to it and be authenticated. Please log in."


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves the repository maker/model. `server.revisions` maps each branch to its files' contents by name."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").removeprefix("/maker/model")
        kind, revision, name = re.fullmatch(r"/(\w+)/(\w+)/?(.*)", path or "/revision/main").groups()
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


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    """Points this process at the hub. publish(model, branch) puts a model there."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():  # fmt: skip
        monkeypatch.setattr(huggingface_hub.constants, name, value)

    def put(model, branch):
        hub.revisions[branch] = {path.name: path.read_bytes() for path in model.write(tmp_path / branch).iterdir()}

    return put


def test_each_side_takes_a_revision(publish):
    publish(llama("W4A16").without("lm_head"), "main")
    publish(llama("W4A16"), "repaired")
    publish(llama(), "dense")
    assert verified("maker/model").failures
    result = verified("maker/model", "maker/model", revision="repaired", against_revision="dense")
    assert result
    assert result.facts["checkpoint"]["revision"] == commit_of("repaired")
    assert result.facts["checkpoint"]["files_hashed"] == 1
    with pytest.raises(InputError, match="Revision Not Found"):
        verified("maker/model", revision="typo")
    with pytest.raises(InputError, match="only a Hugging Face name takes a revision"):
        verified(llama("W4A16"), revision="main")


def test_no_weights_are_downloaded_for_what_the_configs_rule_out(hub, publish):
    unsupported = llama().copy()
    unsupported.config["quantization_config"] = {"quant_method": "hqq"}
    for branch, model in (("main", unsupported), ("dense", llama()), ("int4", llama("W4A16"))):
        publish(model, branch)
    for attempt, words in (
        (lambda: read_checkpoint("maker/model"), "unsupported format: hqq"),
        (lambda: verified("maker/model", "maker/model", against_revision="dense"), "unsupported format: hqq"),
        (lambda: verified("maker/model", revision="dense"), "is it quantized"),
        (lambda: verified("maker/model", "maker/model", revision="int4", against_revision="int4"), "itself quantized"),
    ):
        with pytest.raises(InputError, match=words):
            attempt()
    assert hub.asked_for == {"config.json"}
