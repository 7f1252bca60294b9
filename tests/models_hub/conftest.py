"""A server on loopback that plays a file host, the Hugging Face Hub and ModelScope."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from huggingface_hub import constants

from wenxin_appzoo.models_hub import catalog, failures


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # Path -> its bytes, the status to refuse it with, or a URL to go to.
        self.cuts = {}  # Path -> for each coming GET, the bytes to send before hanging up.
        self.limits = {}  # Path -> for each coming request, the headers of a 429.
        self.honours_ranges = True
        self.sizes = {}  # Path -> the size to claim for it.
        self.commits = []
        self.requests = []
        self.agents = set()
        self.tokens = {}  # Path -> the Authorization header of its last GET.
        self.sent = []  # (path, offset) of each body.

    def publish(self, repo, files, branch=None):
        """A commit on both hubs, under other ids. Returns them, by hub."""
        commit, ms_commit = (
            hashlib.sha1(f"{hub}{len(self.commits)}".encode()).hexdigest() for hub in ("hf", "ms")
        )
        self.commits.append(commit)
        known = {name: body for name, body in files.items() if isinstance(body, bytes)}
        siblings = [{"rfilename": n, "size": len(known[n]) if n in known else None} for n in files]
        tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in known.items()]
        info = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        if not branch:
            self.files[f"/api/models/{repo}"] = info
        for revision in (commit, branch or "main"):
            self.files[f"/api/models/{repo}/revision/{revision}"] = info
            self.files[f"/api/models/{repo}/tree/{revision}"] = json.dumps(tree).encode()
        self.files |= {f"/{repo}/resolve/{commit}/{name}": body for name, body in files.items()}

        # Each entry has the commit that last changed it, so only some have the newest.
        old = {"Type": "blob", "Revision": "0" * 40, "CommittedDate": 0}
        entries = [old | {"Path": "onnx", "Type": "tree", "Size": 0, "Sha256": ""}] + [
            old | {"Path": name, "Size": len(body), "Sha256": hashlib.sha256(body).hexdigest()}
            for name, body in known.items()
        ]
        entries[len(entries) // 2] |= {"Revision": ms_commit, "CommittedDate": len(self.commits)}
        for revision in (ms_commit, branch or "master"):
            root, listing = f"/api/v1/models/{repo}/repo", {"Code": 200, "Data": {"Files": entries}}
            self.files[f"{root}/files/{revision}"] = json.dumps(listing).encode()
            self.files |= {f"{root}/{revision}/{name}": body for name, body in files.items()}
        return {"huggingface": commit, "modelscope": ms_commit}

    def offsets(self, path):
        return [offset for sent, offset in self.sent if sent.endswith(path)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))  # ModelScope's keys, folded into the path.
        keys = [query[key] for key in ("Revision", "FilePath") if key in query]
        path = "/".join([unquote(url.path), *keys])
        server.requests.append(path)
        server.agents.add(self.headers["User-Agent"])
        commit = {"X-Repo-Commit": next((it for it in server.commits if it in path), "")}
        body = server.files.get(path, 404)
        if query.get("Recursive", "").lower() == "false" and isinstance(body, bytes):
            entries = [it for it in json.loads(body)["Data"]["Files"] if "/" not in it["Path"]]
            body = json.dumps({"Code": 200, "Data": {"Files": entries}}).encode()
        if server.limits.get(path):
            return self.begin(429, server.limits[path].pop(0) | {"Content-Length": 0})
        if self.command == "GET":
            server.tokens[path] = self.headers["Authorization"]
        if isinstance(body, str):  # As the Hub sends a large file's readers to its file host.
            etag = hashlib.sha256(body.encode()).hexdigest()
            linked = {"X-Linked-Etag": etag, "X-Linked-Size": server.sizes[path]}
            return self.begin(302, linked | {"Location": body} | commit)
        if isinstance(body, int):
            repo, _, revision = path.partition("/revision/")
            absent = "RevisionNotFound" if revision and repo in server.files else "RepoNotFound"
            code = {403: "GatedRepo", 404: absent}.get(body, "")
            return self.begin(body, {"X-Error-Code": code, "Content-Length": 0})

        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        headers = {"ETag": etag} | commit
        start = 0
        if server.honours_ranges and self.headers.get("If-Range", etag) == etag:
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if start and start >= len(body):
            return self.begin(416, {"Content-Length": 0})
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        if body.startswith(b"<html"):
            headers["Content-Type"] = "text/html"
        self.begin(206 if start else 200, headers | {"Content-Length": len(body) - start})
        if self.command == "GET":
            server.sent.append((path, start))
            cut = server.cuts[path].pop(0) if server.cuts.get(path) else None
            self.wfile.write(body[start:][:cut])
        return None

    do_HEAD = do_GET

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def file_host():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Point every address and cache at the test's own, in this process and in its children."""
    for name in list(os.environ):
        if re.search("^HF_|^HUGGING|MODELSCOPE|_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WENXIN_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "ms"))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "ms-home"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    # This process's library read the environment long ago.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that we would have waited. The clients do not wait either."""
    pauses = []
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=pauses.append))
    return pauses


@pytest.fixture
def tiny(server):
    """The catalog's models move to loopback, where `tiny` and `packed` join them."""
    real = list(catalog.CATALOG)
    server.files |= {"/tiny.pdparams": b"weights" * 100, "/tiny.txt": b"[PAD]\n[UNK]\n"}
    files = catalog.Files(f"{server.url}/tiny.pdparams", f"{server.url}/tiny.txt", {"heads": 2})
    catalog.CATALOG[:] = [
        *(catalog.Entry(e.name, e.about, e.source and files, e.aliases) for e in real),
        catalog.Entry("tiny", "A tiny model", files, ("tiny-zh",)),
        catalog.Entry("packed", "A packed model", catalog.Archive(f"{server.url}/packed.tgz")),
    ]
    yield
    catalog.CATALOG[:] = real
