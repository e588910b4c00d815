"""A Hugging Face hub on loopback. Large files redirect to a second server, as on the real one."""

import hashlib
import http.server
import json
import os
import threading
import urllib.parse

LARGE = (".safetensors", ".bin", ".gguf")


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub = self.server.hub
        path = urllib.parse.urlsplit(self.path).path
        hub.requests.append((self.server, self.command, path, self.headers))
        trouble = hub.troubles.get(hub.kind_of(self.server, self.command, path))
        status, headers, body = (
            (*trouble.pop(0), b"") if trouble else hub.answer(self.server, self.path, self.headers)
        )
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            cut = hub.cuts.pop(0) if hub.cuts and self.server is hub.storage else None
            self.wfile.write(body[:cut])

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def handle_error(self, request, address):
        pass  # clients hang up on purpose


class Hub:
    """Serves `files` as the repository owner/tiny, which was once called tiny."""

    def __init__(self, files):
        self.files, self.commit, self.requests = files, "a" * 40, []
        self.token = None  # makes the repository gated
        self.cuts = []  # the storage breaks off its next answers after this many bytes
        self.ranges = self.lists_sizes = True
        self.troubles = {}  # for a kind of request, the status and headers of its next answers
        self.served = {}  # what is sent in place of these files
        self.overrides = {}  # of the headers that describe a file
        self.front, self.storage = Server(self), Server(self)

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def environment(self, home):
        """The changes that send a program here."""
        ours = ("HF_", "HUGGING", "TRANSFORMERS_")
        unset = {name: None for name in os.environ if name.startswith(ours)}
        return unset | {"HF_ENDPOINT": self.front.url, "HF_HOME": home, "no_proxy": "127.0.0.1"}

    def downloads(self):
        """The name and the Range header of each request for a file's content."""
        return [
            (path.rsplit("/", 1)[-1], headers["Range"])
            for server, method, path, headers in self.requests
            if method == "GET" and (server is self.storage or path.startswith("/content/"))
        ]

    def kind_of(self, server, method, path):
        return "storage" if server is self.storage else "api" if "/api/" in path else method

    def answer(self, server, url, headers):
        path, _, query = url.partition("?")
        parts = [urllib.parse.unquote(part) for part in path.split("/")[1:]]
        if server is self.storage:
            return self.content((self.files | self.served)["/".join(parts)], headers)
        if "tiny" in parts and "owner" not in parts:
            return 307, {"Location": path.replace("/tiny/", "/owner/tiny/")}, b""
        match parts:
            case ["api", "models", "owner", "tiny", "revision", revision]:
                if revision not in ("main", "refs/pr/1", self.commit):
                    return 404, {"X-Error-Code": "RevisionNotFound"}, b""
                siblings = [{"rfilename": name} for name in self.files]
                for each in siblings if self.lists_sizes and query == "blobs=true" else []:
                    each["size"] = len(self.files[each["rfilename"]])
                return 200, {}, json.dumps({"sha": self.commit, "siblings": siblings}).encode()
            case ["owner", "tiny", "resolve", _, *name_parts]:
                return self.describe("/".join(name_parts), headers)
            case ["content", *name_parts]:
                name = "/".join(name_parts)
                return 200, self.identity(name), (self.files | self.served)[name]
        return 401, {}, b""

    def identity(self, name):
        data = self.files[name]
        blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data)
        etag = f'"{(hashlib.sha256(data) if name.endswith(LARGE) else blob_id).hexdigest()}"'
        return {"X-Repo-Commit": self.commit, "X-Linked-ETag": etag} | self.overrides

    def describe(self, name, headers):
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit}, b""
        if not name.endswith(LARGE):
            return 307, {"Location": f"/content/{name}"} | self.identity(name), b"Redirect"
        link = {"Location": f"{self.storage.url}/{name}", "X-Linked-Size": len(self.files[name])}
        return 302, link | self.identity(name), b"Found"

    def content(self, data, headers):
        if not (self.ranges and headers["Range"]):
            return 200, {}, data
        start, last = headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(start), min(int(last) + 1 if last else len(data), len(data))
        return 206, {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]


class DatasetHub(Hub):
    """Serves the files of each of `repositories` as the dataset owner/ITS_KEY."""

    def __init__(self, repositories):
        super().__init__({})
        self.repositories = repositories

    def environment(self, home):
        return super().environment(home) | {"HF_HUB_DISABLE_TELEMETRY": 1}

    def answer(self, server, url, headers):
        path, _, query = url.partition("?")
        match urllib.parse.unquote(path).removeprefix("/api").split("/")[1:]:
            case ["datasets", "owner", name, *rest] if name in self.repositories:
                files = self.repositories[name]
            case _:
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
        match rest:
            case [] | ["revision", _]:
                return 200, {}, json.dumps({"id": f"owner/{name}", "sha": self.commit}).encode()
            case ["tree", _, *folder]:
                if entries := self.entries(files, folder, "recursive=true" in query.lower()):
                    return 200, {}, json.dumps(entries).encode()
            case ["resolve", _, *parts] if data := files.get("/".join(parts)):
                status, fields, body = self.content(data, headers)
                etag = f'"{hashlib.sha256(data).hexdigest()}"'
                return status, fields | {"X-Repo-Commit": self.commit, "ETag": etag}, body
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit}, b""

    def entries(self, files, folder, recursive):
        found = {}
        for name, data in files.items():
            parts = name.split("/")
            deepest = len(parts) if recursive else min(len(parts), len(folder) + 1)
            for depth in range(len(folder) + 1, deepest + 1):
                if parts[: len(folder)] == folder:
                    kind = "file" if depth == len(parts) else "directory"
                    found["/".join(parts[:depth])] = {"type": kind, "size": len(data), "oid": "b"}
        return [entry | {"path": path} for path, entry in found.items()]
